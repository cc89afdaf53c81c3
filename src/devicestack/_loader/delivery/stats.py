"""Where an epoch spent its time, and what limits it."""

from __future__ import annotations

import os
import sys
import threading
import time
from dataclasses import dataclass, field
from typing import Any

from ..plan import Where

_LARGE = 0.2  # of the elapsed time


class CpuClock(threading.local):
    """Each worker's CPU time. It is slow to read, so quick batches leave theirs to a later one."""

    _counted = _due = 0.0

    def lap(self) -> float:
        """The calling thread's seconds that have not been counted yet."""
        if (now := time.perf_counter()) < self._due:
            return 0.0
        before, self._counted, self._due = self._counted, time.thread_time(), now + 0.001
        return self._counted - before


@dataclass(repr=False)
class Stats:
    """The latest epoch, up to its latest batch. Times are in seconds. Print it for advice."""

    batches: int = 0
    skipped: list[Any] = field(default_factory=list)  # the positions that `on_error` left out
    elapsed: float = 0.0  # since the first `next()`
    waiting: float = 0.0  # the consumer's, for batches to be loaded
    copying: float = 0.0  # the consumer's, issuing copies to GPUs or held back by them
    reading: float = 0.0  # this and the next three are the workers', added up
    transforming: float = 0.0
    collating: float = 0.0
    cpu: float = 0.0
    _workers: int = 0
    _one_reader: bool = False  # the source is an iterable
    _where: Where = Where.INLINE

    @property
    def loading(self) -> float:
        return self.reading + self.transforming + self.collating

    def __repr__(self) -> str:
        skipped = f", {len(self.skipped)} samples skipped" if self.skipped else ""
        return (
            f"{self.batches} batches: waiting {self.waiting:.3f} s and copying {self.copying:.3f} s"
            f" of {self.elapsed:.3f} s{skipped}.\nLoading took {self.loading:.3f} s (reading"
            f" {self.reading:.3f}, transforming {self.transforming:.3f}, collating"
            f" {self.collating:.3f}), with {self.cpu:.3f} s of CPU time.\n{self._limit()}"
        )

    def _limit(self) -> str:
        if not self.batches:
            return "No batch has been delivered yet."
        if max(self.waiting, self.copying) < _LARGE * self.elapsed:
            return "Loading keeps up: your own loop limits this epoch."
        if self.copying > self.waiting:
            return (
                "The GPU or the copy to it limits this epoch. Send smaller dtypes, such as uint8."
            )
        steps = {"source": self.reading, "transform": self.transforming, "collate": self.collating}
        slowest = max(steps, key=steps.__getitem__)
        return f"Loading limits this epoch, above all the {slowest}. {self._fix(slowest)}"

    def _fix(self, slowest: str) -> str:
        if self._workers and self._one_reader and slowest == "source":
            return "One thread reads an iterable: move work into transform=, or add workers to it."
        if self._where in (Where.INLINE, Where.ONE_THREAD):
            return (
                "Your code runs on one thread. For several workers, pass processes=True, or"
                " thread_safe=True if threads may share that code."
            )
        if self._workers < 2:
            return "Add workers."
        cores_used = self.cpu / self.elapsed
        affinity = getattr(os, "sched_getaffinity", None)
        cores = len(affinity(0)) if affinity else os.cpu_count() or 1
        if cores_used > 0.8 * cores:
            return f"The workers keep all {cores} cores busy: do less work for each sample."
        # Under the GIL the workers use one core between them, and the rest of their time they wait.
        has_gil = getattr(sys, "_is_gil_enabled", lambda: True)() and self._where is Where.THREADS
        if has_gil and 0.4 < cores_used < 1.3 and self.cpu < 0.7 * self.loading:
            return "The GIL holds the workers to one core, so pass processes=True."
        return "Add workers."
