"""Where a pass spent its time."""

from __future__ import annotations

import threading


class Stats:
    """Seconds of the latest pass, and its batches so far.

    `waiting` is the consumer's time blocked on the workers, `loading` the workers' time added
    up, and `copying` the consumer's time spent issuing copies to GPUs or held back by them.
    """

    def __init__(self) -> None:
        self.batches = 0
        self.waiting = 0.0
        self.copying = 0.0
        self._loading: dict[int, float] = {}  # each thread adds to its own entry, without a lock

    @property
    def loading(self) -> float:
        return sum(self._loading.copy().values(), 0.0)

    def _add_loading(self, seconds: float) -> None:
        thread = threading.get_ident()
        self._loading[thread] = self._loading.get(thread, 0.0) + seconds

    def __repr__(self) -> str:
        return (
            f"{self.batches} batches: waiting {self.waiting:.3f} s, loading {self.loading:.3f} s,"
            f" copying {self.copying:.3f} s"
        )
