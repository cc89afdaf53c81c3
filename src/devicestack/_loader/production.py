"""The work behind one pass: turn a job into a batch, on whichever thread is asked to."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from time import perf_counter

from . import sample
from .batches import Maker
from .order import Numbered, Order
from .source import Source
from .stats import Stats
from .workers import Job


class Production:
    """Workers hold this, and never the consumer's iterator, so that dropping that stops them."""

    def __init__(
        self, source: Source, order: Order, maker: Maker, epoch: int, start: int, stats: Stats
    ) -> None:
        self.stopped: list[bool] = []  # a flag that the per-sample loop can test cheaply
        self.epoch = epoch
        self._maker = maker
        self._stats = stats
        self._start = start
        self._groups: Iterator[list[Numbered]] | None = None
        self._cursor = sample.Cursor(order.seed, epoch, sample.READ)
        self.jobs: Iterator[Job]
        self.end: int | None = None  # the number after the last batch's, where that is known
        if source.indexable:
            total = len(source)
            self.end = order.batches(total)
            batches = order.indices(total, epoch, start)
            self.jobs = itertools.starmap(Job, enumerate(batches, start))
        else:
            self._groups = order.groups(source.read(self._cursor, self.stopped), epoch)
            self.jobs = map(Job, itertools.count(start))

    @property
    def reads(self) -> bool:
        return self._groups is not None

    def read(self, job: Job) -> bool:
        """Give the job its items from an iterable. False at the end. Call it for jobs in order."""
        assert self._groups is not None
        began = perf_counter()
        token = sample.cursor.set(self._cursor)
        try:
            if job.number == self._start:
                skipped = sum(1 for _ in itertools.islice(self._groups, self._start))
                if skipped < self._start and not self.stopped:
                    raise ValueError(f"start={self._start}, but this epoch has {skipped} batches.")
            group = next(self._groups, None)
        finally:
            sample.cursor.reset(token)
            self._stats._add_loading(perf_counter() - began)
        if group is not None:
            job.samples = [position for position, _ in group]
            job.items = [item for _, item in group]
        return group is not None

    def load(self, job: Job) -> bool:
        began = perf_counter()
        items, job.items = job.items, None
        try:
            job.result = self._maker.make(job.samples, items, self.epoch, self.stopped)
        finally:
            self._stats._add_loading(perf_counter() - began)
        return False
