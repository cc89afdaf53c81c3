"""Get back the slot of a generator that its reader has abandoned in a reference cycle.

When a client disconnects, FastAPI drops a streamed `def` generator in that way. Only the garbage
collector can then close it, and a server whose slots are all lost is too idle for that to run.
So a request that finds no slot runs the collector, if some generator has long been unread.
"""

from __future__ import annotations

import gc
import time
from collections.abc import Sized

from .._core import background

IDLE_SECONDS = 1.0
# A collection stops every thread, and a generator may only have a slow reader. So the pause before
# the next collection is this many times as long as the last one took.
_REST = 50


class IdleGenerators:
    """Knows since when each generator that holds a slot of one pool has been suspended."""

    def __init__(self, waiting: Sized) -> None:
        self._waiting = waiting  # the pool's requests that have no slot yet
        self._since: dict[object, float] = {}
        self._rest_until = 0.0
        self._has_timer = False

    def suspended(self, key: object) -> None:
        """`key` stands for a generator, and must not keep that generator alive."""
        self._since[key] = time.monotonic()
        self._look_again_later()

    def forget(self, key: object) -> None:
        """The generator is running again, or has ended."""
        self._since.pop(key, None)

    def collect(self) -> None:
        """Run the collector if that may free a slot, now and for as long as requests wait."""
        now = time.monotonic()
        oldest = min(self._since.copy().values(), default=now)
        if now - oldest > IDLE_SECONDS and now >= self._rest_until and self._waiting:
            gc.collect()
            self._rest_until = now + _REST * (time.monotonic() - now)
        self._look_again_later()

    def _look_again_later(self) -> None:
        if self._waiting and self._since and not self._has_timer:
            self._has_timer = True
            background.run("devicestack-collect", self._wait_and_collect)

    def _wait_and_collect(self) -> None:
        if not background.exiting.wait(IDLE_SECONDS):
            self._has_timer = False
            self.collect()
