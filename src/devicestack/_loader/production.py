"""The work behind one pass: turn a job into a batch, on whichever thread is asked to."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterator
from time import perf_counter
from typing import Any

from .._core.carry import finish
from .._core.device import Device
from . import sample
from .batches import Maker
from .job import Job
from .plan import Plan
from .progress import Progress
from .snapshot import snapshot
from .source import Numbered
from .stats import Stats


class Production:
    """Workers hold this, and never the consumer's iterator, so that dropping that stops them."""

    def __init__(self, plan: Plan, at: Progress, stats: Stats) -> None:
        self.stopped: list[bool] = []  # a flag that the per-sample loop can test cheaply
        self._maker = Maker(plan, at.epoch, self.stopped)
        self._stats = stats
        self._start = at.batch
        self._cursor = sample.Cursor(plan.order.seed, at.epoch, sample.READ)
        self._items: Generator[Numbered, None, None] | None = None
        self._groups: Iterator[list[Numbered]] = iter(())
        self._gpus: set[Device] = set()  # those that an iterable's items have been on
        self.jobs: Iterator[Job]
        self.end: int | None = None  # the number after the last batch's, where that is known
        if plan.sampling is not None:
            sampled = enumerate(plan.sampling.batches(at.batch, at.checksum), at.batch)
            self.jobs = (Job(number, *batch) for number, batch in sampled)
        elif plan.source.indexable:
            total = plan.source.length() or 0
            self.end = plan.order.batches(total)
            batches = plan.order.indices(total, at.epoch, at.batch)
            self.jobs = itertools.starmap(Job, enumerate(batches, at.batch))
        else:
            gpus = self._gpus
            self._items = plan.source.read(self._cursor, self.stopped, plan.workers > 0)
            self._groups = plan.order.groups(self._items, at.epoch, lambda x: _keep(x, gpus))
            self.jobs = map(Job, itertools.count(at.batch))

    @property
    def reads(self) -> bool:
        return self._items is not None

    @property
    def is_reading(self) -> bool:
        return bool(getattr(self._items, "gi_suspended", False))

    def read(self, job: Job) -> bool:
        """Give the job its items from an iterable. False at the end. Call it for jobs in order."""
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

    def stop_reading(self) -> None:
        """Call it on the thread that has read."""
        self._groups = iter(())
        if self._items is not None and self.is_reading:
            self._items.close()

    def load(self, job: Job) -> None:
        began = perf_counter()
        items, job.items = job.items, None
        try:
            job.result = self._maker.make(job.samples, items)
        finally:
            # Dropping the items frees their memory for the reader's stream, not for this one.
            for device in self._gpus.copy() if self._gpus else ():
                finish(device.id)
            self._stats._add_loading(perf_counter() - began)


def _keep(item: Any, all_gpus: set[Device]) -> Any:
    """The iterable is suspended, so the stream on which it made the item is still current."""
    gpus: set[Device] = set()
    kept = snapshot(item, gpus)
    for device in gpus:
        finish(device.id)
    all_gpus |= gpus
    return kept
