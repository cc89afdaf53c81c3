"""Learn when queued GPU work has ended, with a bounded number of threads.

A stream finishes its work in order, so one thread serves every wait on it: it sleeps until the
oldest is over, then the next. If more streams are busy than there are such threads, one more
thread polls the rest, so a slow stream never delays another's wait.
"""

from __future__ import annotations

import functools
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from .. import _backends
from .._backends.cuda.capture import relaxed
from . import background
from .thread import local, on_gpu

MAX_SLEEPERS = 32
_POLL_SECONDS = 0.001
_THREAD = "devicestack-wait"


class QueuedWork:
    """The work that was queued on one stream before `event`. With no event, there was none."""

    def __init__(self, gpu: int, stream_key: object = None, event: Any = None) -> None:
        self.gpu = gpu
        self.stream_key = stream_key  # the same for all the work on one stream
        self.event = event
        self.ended = event is None  # as far as anyone has seen
        self.error: BaseException | None = None  # if CUDA failed while a thread waited for it

    def block(self) -> None:
        """Block this thread until the work has ended."""
        if not self.ended:
            with relaxed():
                self.event.synchronize()
            self.ended = True

    def poll(self) -> bool:
        """Whether the work has ended. The thread must have a CUDA context."""
        if not self.ended:
            with relaxed():
                self.ended = self.event.done
        return self.ended

    async def wait(self) -> None:
        from .._waiting import until

        try:
            await until(self.subscribe, None)
        finally:
            _watcher.remove(self)
        if self.error is not None:
            raise self.error

    def subscribe(self, callback: Callable[[], None]) -> bool:
        """Have another thread call `callback` when the work ends. If it has ended, return True."""
        if self.ended:
            return True
        _watcher.add(self, callback)
        return False


def queued_work(gpu: int, stream: Any = None) -> QueuedWork:
    """What is queued now on `stream`, by default the GPU's current one."""
    if gpu < 0:
        return QueuedWork(gpu)
    with on_gpu(gpu):
        work = QueuedWork(gpu, *_backends.active.record(gpu, stream) or ())
        work.poll()
        return work


class _Watcher:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._by_stream: dict[object, OrderedDict[QueuedWork, Callable[[], None]]] = {}
        self._unserved: dict[object, None] = {}  # streams with no sleeping thread, oldest first
        self._sleepers = 0
        self._polling = False

    def add(self, work: QueuedWork, callback: Callable[[], None]) -> None:
        with self._lock:
            if work.stream_key not in self._by_stream:
                if self._sleepers < MAX_SLEEPERS:
                    background.run(_THREAD, functools.partial(self._sleep, work.stream_key))
                    self._sleepers += 1
                else:
                    if not self._polling:
                        background.run(_THREAD, self._poll)
                        self._polling = True
                    self._unserved[work.stream_key] = None
                self._by_stream[work.stream_key] = OrderedDict()
            self._by_stream[work.stream_key][work] = callback

    def remove(self, work: QueuedWork) -> Callable[[], None] | None:
        with self._lock:
            waiting = self._by_stream.get(work.stream_key)
            return waiting.pop(work, None) if waiting else None

    def _sleep(self, stream_key: object) -> None:
        while True:
            with self._lock:
                while not self._by_stream.get(stream_key):
                    self._by_stream.pop(stream_key, None)
                    if not self._unserved:
                        self._sleepers -= 1
                        return
                    stream_key = next(iter(self._unserved))
                    del self._unserved[stream_key]
                work = next(iter(self._by_stream[stream_key]))
            self._report(work, block=True)

    def _poll(self) -> None:
        while True:
            with self._lock:
                for key in [key for key in self._unserved if not self._by_stream[key]]:
                    del self._unserved[key], self._by_stream[key]
                oldest = [next(iter(self._by_stream[key])) for key in self._unserved]
                if not oldest:
                    self._polling = False
                    return
            ended = [self._report(work, block=False) for work in oldest]
            if not any(ended):
                time.sleep(_POLL_SECONDS)

    def _report(self, work: QueuedWork, block: bool) -> bool:
        """Call the work's callback if it has ended, and say whether it has."""
        try:
            local.thread.move(work.gpu)  # asking with no CUDA context would create one on GPU 0
            if block:
                work.block()
            elif not work.poll():
                return False
        except Exception as error:
            work.error = error
        work.ended = True
        callback = self.remove(work)
        if callback is not None:
            callback()
        return True


_watcher = _Watcher()
if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=_watcher.__init__)  # type: ignore[misc]
