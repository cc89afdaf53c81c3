"""Make one batch: read, transform, collate and split. A thread and a process do it alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from ..._arrays.kind import Kind
from ..._errors import type_name
from .. import randomness, sample
from ..latch import Latch
from ..per_worker import PerWorker, own, per_worker
from ..sources.indexable import Rows, open_rows
from ..workers import forks
from . import split
from .collate import Allocate, Leaves, collate
from .failures import add_note, blames_the_sample
from .job import BatchJob

ItemStep = Callable[[Any], Any]


class StoppedError(BaseException):
    """The epoch ended while this batch was being loaded."""


class Recipe(NamedTuple):
    """The user's code, and how to apply it. It is all that a worker process needs."""

    data: Any  # None for an iterable, whose items come with each job
    transform: ItemStep | None
    collate: ItemStep | None
    batched: bool
    shares: int  # one for each device
    skips: bool  # whether a bad sample is left to `on_error`


class BatchMaker:
    """Makes the batches of one epoch. Any number of threads may call `make`."""

    def __init__(self, recipe: Recipe, cursor: sample.Cursor, stopped: Latch) -> None:
        self._recipe, self._cursor, self._stopped = recipe, cursor, stopped
        self._only_collates = recipe.batched and recipe.transform is None and recipe.collate is None
        self._rows: Any = None
        if type(data := recipe.data) is PerWorker:
            self._rows = per_worker(lambda: open_rows(own(data)))
        elif data is not None:
            self._rows = open_rows(data)

    def make(self, job: BatchJob, allocate: Allocate, keep: Kind | None) -> list[Leaves]:
        """Each device's share, or none if every sample was skipped. `collate` explains the rest."""
        cursor = self._cursor.sibling(sample.LOAD)
        return randomness.call_at(cursor, self._make, job, cursor, allocate, keep)  # type: ignore[no-any-return]

    def _make(
        self, job: BatchJob, cursor: sample.Cursor, allocate: Allocate, keep: Kind | None
    ) -> list[Leaves]:
        began, rows = perf_counter(), own(self._rows)
        if self._only_collates and rows is not None and rows.batch is not None:
            # An array or a table can give its rows collated already.
            if (batch := self._in_bulk(rows.batch, job.samples, allocate)) is not None:
                job.reading += perf_counter() - began
                return split.cut_collated(batch, len(job.samples), self._recipe.shares)
        samples, items = self._read_and_transform(job, rows, cursor)
        loaded = perf_counter()
        job.reading += loaded - began - job.transforming
        if not len(samples):
            return []
        try:
            shares = self._collate(samples, items, cursor, allocate, keep)
        except Exception as error:
            add_note(error, "collating", samples, cursor.epoch)
            raise
        job.collating = perf_counter() - loaded
        return shares

    def _in_bulk(self, read: Callable[..., Any], samples: Any, *args: Any) -> Any:
        """Read a whole batch. If that fails under `on_error`, return None, to retry each sample."""
        try:
            return read(samples, *args)
        except Exception as error:
            if self._recipe.skips and blames_the_sample(error):
                return None
            add_note(error, "loading", samples, self._cursor.epoch)
            raise

    def _read_and_transform(
        self, job: BatchJob, rows: Rows | None, cursor: sample.Cursor
    ) -> tuple[Sequence[Any], Any]:
        """The samples that were loaded, and their items."""
        recipe, ready = self._recipe, job.items
        samples = job.samples.tolist() if hasattr(job.samples, "tolist") else job.samples
        repeats = getattr(samples, "repeats", ())
        if rows is not None and rows.samples is not None and recipe.batched:
            randomness.go_to(cursor, samples[0], repeats[0] if repeats else 0)
            ready = self._in_bulk(rows.samples, samples)
            # PyTorch lets `__getitems__` return anything that a custom collate understands.
            goes_whole = recipe.collate is not None and recipe.transform is None
            goes_whole = goes_whole and recipe.shares == 1
            ready = ready if ready is None or goes_whole else _as_list(ready, len(samples))
        if ready is not None and recipe.transform is None:
            return samples, ready
        load = rows.sample if rows and ready is None else _replay(ready)
        if recipe.transform is not None:
            load = _transformed(load, recipe.transform, job)
        items = self._one_by_one(job, load, samples, repeats, cursor)
        if job.failures:
            failed = {row for row, _, _ in job.failures}
            samples = [index for row, index in enumerate(samples) if row not in failed]
        return samples, items

    def _one_by_one(
        self,
        job: BatchJob,
        load: ItemStep,
        samples: Any,
        repeats: Sequence[int],
        cursor: sample.Cursor,
    ) -> list[Any]:
        items: list[Any] = []
        stopped, pending, overdue = self._stopped, forks.pending, forks.overdue
        has_more_to_do = bool(repeats) or cursor.isolated  # trivial samples notice each test
        for index in samples:
            if pending or overdue:
                forks.between_samples()
            if stopped.finished:
                raise StoppedError
            cursor.sample = index
            if has_more_to_do:
                row = len(items) + len(job.failures)
                randomness.go_to(cursor, index, repeats[row] if repeats else 0)
            try:
                items.append(load(index))
            except BaseException as error:
                add_note(error, "loading", [index], cursor.epoch)
                if not (self._recipe.skips and blames_the_sample(error)):
                    raise
                job.failures += ((len(items) + len(job.failures), index, error),)
        cursor.repeat = repeats[0] if repeats else 0  # `collate` is keyed as the first sample is
        return items

    def _collate(
        self, samples: Any, items: Any, cursor: sample.Cursor, allocate: Allocate, keep: Kind | None
    ) -> list[Leaves]:
        custom, count = self._recipe.collate, self._recipe.shares
        if custom is None and self._recipe.batched:
            return split.cut_collated(collate(items, samples, allocate, keep), len(samples), count)
        if custom is None:
            return split.cut_given(items[0], count)
        cursor.purpose = sample.COLLATE
        randomness.go_to(cursor, samples[0], cursor.repeat)
        if self._recipe.batched:
            return split.collate_each(custom, items, count)
        return split.cut_given(custom(items[0]), count)


def _transformed(read: ItemStep, transform: ItemStep, job: BatchJob) -> ItemStep:
    """Each item is transformed as soon as it is read, so the two share its random generators."""

    def load(index: Any) -> Any:
        item = read(index)
        began = perf_counter()
        item = transform(item)
        job.transforming += perf_counter() - began
        return item

    return load


def _replay(items: Any) -> ItemStep:
    """Reads items that have been read already, in their order."""
    remaining = iter(items)
    return lambda _: next(remaining)


def _as_list(found: Any, count: int) -> Sequence[Any]:
    if isinstance(found, (list, tuple)) and len(found) == count:
        return found
    if getattr(found, "shape", ())[:1] != (count,):
        size = f" of length {len(found)}" if hasattr(found, "__len__") else ""
        raise TypeError(
            f"__getitems__ must return a list of the {count} samples that it is asked for,"
            f" not a {type_name(found)}{size}."
        )
    return list(found)
