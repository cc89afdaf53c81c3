"""A flag that is set once, and that threads and tasks can wait for."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

# A Ctrl-C that comes just as a wait begins does not interrupt it, so no single wait is long.
_SLICE = 0.1


@dataclass(slots=True, eq=False, kw_only=True)
class Latch:
    """Unlike an `Event`'s, its `set` takes no lock, so the collector may call it on any thread."""

    finished: bool = False
    signal: threading.Lock = field(default_factory=threading.Lock)  # held until it is set
    _waiters: list[Callable[[], None]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.signal.acquire()

    def set(self) -> None:
        self.finished = True
        self._release()
        for wake in self._waiters:
            wake()

    def block(self, timeout: float | None) -> None:
        """Return when it is set, or the time is up. Several threads may wait."""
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
        except RuntimeError:  # it was set twice
            pass
