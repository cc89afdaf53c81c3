"""One batch's place in the order, which a worker fills and a consumer waits for."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .pinning import Share
from .state import Bookmark

# A Ctrl-C that comes just as a wait begins does not interrupt it, so no single wait is long.
_SLICE = 0.1


@dataclass(slots=True, eq=False)
class Job:
    """It ends with `shares`, an `error`, or neither: the end."""

    number: int
    samples: Any = None
    checksum: int | None = None  # of a sampler's indices so far
    items: Any = None  # an iterable's, once they are read
    bookmark: Bookmark | None = None
    shares: list[Share] | None = None  # empty if every sample was skipped
    failures: tuple[tuple[int, Any, Any], ...] = ()  # the row, the sample and its error
    error: BaseException | None = None
    finished: bool = False
    reading: float = 0.0
    transforming: float = 0.0
    collating: float = 0.0
    cpu: float = 0.0
    _waiters: list[Callable[[], None]] = field(default_factory=list)
    signal: threading.Lock = field(default_factory=threading.Lock)  # cheaper than an Event

    def __post_init__(self) -> None:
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
