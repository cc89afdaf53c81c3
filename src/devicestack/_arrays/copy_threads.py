"""Copy GPU arrays to the host on a few background threads, through a fixed amount of pinned memory.

A thread owns its pinned buffer from the start of a copy to its end, and no task ever holds one. So
a cancelled task cannot give a buffer back too early, and a result that is kept pins nothing.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from .._backends.cuda.capture import relaxed
from .._checks import import_numpy
from .._core import background
from .._core.thread import local
from .._trees.location import order_of
from .._waiting import until

# One thread cannot fill new host memory as fast as a GPU sends it.
MAX_THREADS = 4
BUFFER_BYTES = 4 << 20


class _Load(NamedTuple):
    """As much data as one buffer holds. `Channel.copy` describes the pieces."""

    gpu: int
    pieces: list[tuple[Any, Any, int, int]]


class Download:
    """The arrays that one task is waiting for."""

    def __init__(self) -> None:
        self.loads: deque[_Load] = deque()  # those that no thread has taken yet
        self.running = 0  # how many others are being copied
        self.error: Exception | None = None
        self.wake: Callable[[], None] = lambda: None
        self._room = 0  # the bytes that the last load can still take

    def add(self, array: Any) -> Any:
        """Give the host array that `run` will fill from a contiguous GPU array."""
        host = import_numpy().empty(array.shape, array.dtype, order_of(array))
        gpu, offset = array.device.id, 0
        while offset < array.nbytes:
            if not self._room or self.loads[-1].gpu != gpu:
                self.loads.append(_Load(gpu, []))
                self._room = BUFFER_BYTES
            size = min(self._room, array.nbytes - offset)
            self.loads[-1].pieces.append((array, host, offset, size))
            offset, self._room = offset + size, self._room - size
        return host

    async def run(self) -> None:
        """Copy them all. The GPUs must have finished writing them."""
        try:
            await until(self._start, None)
        finally:
            if self.loads:  # the task was cancelled
                _copiers.withdraw(self)
        if self.error is not None:
            raise self.error

    def _start(self, wake: Callable[[], None]) -> bool:
        if not self.loads:
            return True
        self.wake = wake
        _copiers.submit(self)
        return False


class _Copiers:
    """The threads. They serve downloads in turn, so a large one does not hold up a small one.

    A fork needs no care. Only CUDA's arrays come here, and a child has lost those.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # the collector may close a waiting task at any moment
        self._downloads: deque[Download] = deque()
        self._threads = 0  # those that are copying
        self._idle_channels: list[Any] = []

    def submit(self, download: Download) -> None:
        with self._lock:
            self._downloads.append(download)
            for _ in range(min(len(download.loads), MAX_THREADS - self._threads)):
                background.run("devicestack-download", self._serve)
                self._threads += 1

    def withdraw(self, download: Download) -> None:
        with self._lock:
            download.loads.clear()

    def _serve(self) -> None:
        while self._copy_next():
            pass

    def _copy_next(self) -> bool:
        with self._lock:
            if (taken := self._take()) is None:
                self._threads -= 1
                return False
        download, load = taken
        try:
            # The thread stays on this GPU, because going back would make a context on GPU 0.
            local.thread.move(load.gpu)
            with relaxed():
                self._copy(load)
                load.pieces.clear()  # the task should find their GPU memory free when it wakes
        except Exception as error:
            download.error = error
            self.withdraw(download)
        with self._lock:
            download.running -= 1
            has_ended = not download.running and not download.loads
        if has_ended:
            download.wake()
        return True

    def _take(self) -> tuple[Download, _Load] | None:
        while self._downloads:
            download = self._downloads.popleft()
            if download.loads:
                load = download.loads.popleft()
                download.running += 1
                self._downloads.append(download)
                return download, load
        return None

    def _copy(self, load: _Load) -> None:
        from .._backends.cuda.channel import Channel

        try:
            channel = self._idle_channels.pop()
        except IndexError:
            channel = Channel(BUFFER_BYTES)
        try:
            channel.copy(load.gpu, load.pieces)
        finally:
            self._idle_channels.append(channel)


_copiers = _Copiers()
