"""One batch's place in the order, which a worker fills and a consumer waits for."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from typing import Any

from .pinning import Share
from .state import Bookmark

# A Ctrl-C that comes just as a wait begins does not interrupt it, so no single wait is long.
_SLICE = 0.1


class Job:
    """It ends with `shares`, an `error`, or neither: the end."""

    items: Any = None  # an iterable's, once they are read
    bookmark: Bookmark | None = None
    shares: list[Share] | None = None  # empty if every sample was skipped
    failures: tuple[tuple[int, Any, Any], ...] = ()  # the row, the sample and its error
    error: BaseException | None = None
    finished = False
    reading = transforming = collating = cpu = 0.0

    def __init__(self, number: int, samples: Any = None, checksum: int | None = None) -> None:
        self.number = number
        self.samples = samples
        self.checksum = checksum
        self._waiters: list[Callable[[], None]] = []
        self.signal = threading.Lock()  # a bare lock is cheaper than an Event
        self.signal.acquire()

    def finish(self, error: BaseException | None = None) -> None:
        if error is not None:
            self.error = error
        self.finished = True
        self._release()
        for wake in self._waiters:
            wake()

    def block(self, timeout: float | None) -> None:
        """Return when it has finished, or the time is up. Several threads may wait."""
        left = math.inf if timeout is None else timeout
        while left > 0 and not self.finished:
            if self.signal.acquire(timeout=_SLICE if left > _SLICE else left):
                self._release()  # for the next waiter
            left -= _SLICE

    def subscribe(self, wake: Callable[[], None]) -> bool:
        self._waiters.append(wake)
        return self.finished

    def _release(self) -> None:
        try:
            self.signal.release()
        except RuntimeError:  # a worker and `close` have both finished it
            pass
