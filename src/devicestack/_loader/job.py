"""One batch's place in the order, and the ways to wait for it."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from typing import Any

# A Ctrl-C that comes just as a wait begins does not interrupt it, so no single wait is long.
_SLICE = 0.1


class Job:
    """It ends as a batch (`result`), as a failure (`error`), or with neither, as the end."""

    __slots__ = (
        *("number", "samples", "checksum", "items"),
        *("result", "error", "finished", "signal", "_waiters"),
    )

    def __init__(self, number: int, samples: Any = None, checksum: int | None = None) -> None:
        self.number = number
        self.samples = samples
        self.checksum = checksum
        self.items: list[Any] | None = None
        self.result: Any = None
        self.error: BaseException | None = None
        self.finished = False
        self._waiters: list[Callable[[], None]] = []
        self.signal = threading.Lock()  # a bare lock is cheaper than an Event
        self.signal.acquire()

    def finish(self, error: BaseException | None = None) -> None:
        if error is not None:
            self.error = error
        self.finished = True
        try:
            self.signal.release()
        except RuntimeError:  # a worker and `close` both finished it
            pass
        for wake in self._waiters:
            wake()

    def block(self, timeout: float | None) -> None:
        """Return when it has finished, or the time is up. Several threads may wait."""
        left = math.inf if timeout is None else timeout
        while left > 0 and not self.finished:
            if self.signal.acquire(timeout=_SLICE if left > _SLICE else left):
                try:
                    self.signal.release()  # for the next waiter
                except RuntimeError:  # `close` has, meanwhile
                    pass
            left -= _SLICE

    def subscribe(self, wake: Callable[[], None]) -> bool:
        self._waiters.append(wake)
        return self.finished
