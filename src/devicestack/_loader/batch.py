"""The way of one batch on a worker: read, transform, collate, split and pin."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from .._core.carry import finish
from .._errors import type_name
from . import isolation, sample, split
from .collate import Allocate, Leaves, collate
from .failures import Failed, add_note
from .iterables import Reader
from .job import Job
from .latch import Latch
from .per_worker import all_settings, own, per_worker, up_to_date
from .pinning import PinnedArrays, Share, pin
from .plan import Plan
from .sources import Rows, open_rows
from .state import Progress
from .turns import Turns

Step = Callable[[Any], Any]


class StoppedError(BaseException):
    """The pass ended while this batch was being loaded."""


class Work:
    """What one pass's workers share. They never hold the pass, so that dropping it stops them."""

    def __init__(self, plan: Plan, at: Progress, cursor: sample.Cursor) -> None:
        self.plan, self.epoch, self.first = plan, at.epoch, at.batch
        # `isolate_random` is in force while this cursor lives, and so until the last worker ends.
        self.cursor = cursor
        cursor.settings = settings = all_settings()  # they include this pass's `set_epoch`
        self.stopped = Latch()
        self.turns = turns = Turns(plan, cursor.passes)
        self.reader: Reader | None = None
        self.rows: Any = None
        data = plan.source.data
        if not plan.source.indexable:
            self.reader = Reader(plan, at, cursor, turns, self.stopped)
        elif own(data) is data:
            self.rows = open_rows(data)
        else:
            self.rows = per_worker(lambda: open_rows(turns.in_turn(up_to_date, data, settings)))

    def stop(self) -> None:
        self.stopped.set()
        self.turns.first_done.set()


def read(work: Work, job: Job) -> bool:
    """Give the job its items from an iterable. False at the end. Call it for jobs in order."""
    assert work.reader is not None
    began = perf_counter()
    group = isolation.call_at(work.reader.cursor, work.reader.batch, job.number)
    job.bookmark = work.reader.bookmark
    if group is not None:
        job.samples = [position for position, _ in group]
        job.items = [item for _, item in group]
    job.reading = perf_counter() - began
    return group is not None


def load(work: Work, job: Job) -> None:
    """Give the job its shares."""
    turns = work.turns
    if turns.on_trial and job.number != work.first:
        turns.first_done.block(None)
    cursor = work.cursor.sibling(sample.LOAD)
    try:
        job.shares = isolation.call_at(cursor, _make, work, job, cursor)
    finally:
        if job.number == work.first:
            turns.first_done.set()
        # Dropping the items frees their memory for the reader's stream, not for this one.
        if work.reader is not None:
            for gpu in work.reader.gpus.copy():
                finish(gpu)
            job.items = None


def _make(work: Work, job: Job, cursor: sample.Cursor) -> list[Share]:
    plan, rows, began = work.plan, own(work.rows), perf_counter()
    pinned = PinnedArrays() if plan.gpus else None
    allocate = pinned.allocate if pinned else None

    # Read and transform. An array or a table can give its rows collated already.
    samples, batch = job.samples, None
    if plan.only_collates and rows is not None and rows.batch is not None:
        batch = _in_bulk(work, rows.batch, samples, allocate)
    if batch is None:
        samples, items = _read_and_transform(work, job, rows, cursor)
    loaded = perf_counter()
    job.reading += loaded - began - job.transforming
    if not len(samples):
        return []

    # Collate, split and pin.
    shares = []
    try:
        if batch is None:
            cursor.purpose, cursor.sample = sample.COLLATE, samples[0]
            parts = _collate_and_split(work, samples, items, allocate)
        else:
            parts = split.cut(batch, len(samples), len(plan.devices))
        for at, part in enumerate(parts):
            shares.append(pin(plan, plan.devices[at], part, pinned))
    except Exception as error:
        add_note(error, "collating", samples, work.epoch)
        raise
    job.collating = perf_counter() - loaded
    return shares


def _read_items(work: Work, rows: Rows, samples: Any) -> Any:
    """The items in one read, or None if they must be read one by one after all."""
    plan = work.plan
    items = _in_bulk(work, rows.samples, samples)
    # PyTorch lets `__getitems__` return anything that a custom collate understands.
    if items is None or (plan.collate is not None and plan.transform is None and not plan.splits):
        return items
    return _as_list(items, len(samples))


def _in_bulk(work: Work, read: Callable[..., Any], samples: Any, *args: Any) -> Any:
    """None if it fails and bad samples are skipped, because then they must be told apart."""
    try:
        return work.turns.guard("source", read)(samples, *args)
    except Exception as error:
        if work.plan.skips(error):
            return None
        add_note(error, "loading", samples, work.epoch)
        raise


def _read_and_transform(
    work: Work, job: Job, rows: Rows | None, cursor: sample.Cursor
) -> tuple[Sequence[Any], Any]:
    """The samples that were loaded, and their items."""
    plan, stopped = work.plan, work.stopped
    samples = job.samples.tolist() if hasattr(job.samples, "tolist") else job.samples
    ready, repeats = job.items, getattr(samples, "repeats", ())
    if rows is not None and rows.samples is not None and plan.batched:
        cursor.sample, cursor.repeat = samples[0], repeats[0] if repeats else 0
        ready = _read_items(work, rows, samples)
    may_hold_failures = rows is None and plan.on_error is not None
    if ready is not None and plan.transform is None and not may_hold_failures:
        return samples, ready

    load = work.turns.guard("source", rows.sample) if rows and ready is None else _replay(ready)
    if plan.transform is not None:
        load = _transformed(load, work.turns.guard("transform", plan.transform), job)
    items: list[Any] = []
    for index in samples:
        if stopped.finished:
            raise StoppedError
        cursor.sample = index
        if repeats:
            cursor.repeat = repeats[len(items) + len(job.failures)]
        try:
            items.append(load(index))
        except BaseException as error:
            add_note(error, "loading", [index], work.epoch)
            if not plan.skips(error):
                raise
            job.failures += ((len(items) + len(job.failures), index, error),)
    if repeats:
        cursor.repeat = repeats[0]  # `collate` is keyed as the first sample is
    if job.failures:
        failed = {row for row, _, _ in job.failures}
        samples = [index for row, index in enumerate(samples) if row not in failed]
    return samples, items


def _transformed(read: Step, transform: Step, job: Job) -> Step:
    """Each item is transformed as soon as it is read, so the two share its random generators."""

    def load(index: Any) -> Any:
        item = read(index)
        began = perf_counter()
        item = transform(item)
        job.transforming += perf_counter() - began
        return item

    return load


def _replay(items: Any) -> Step:
    """Reads items that have been read already, in their order."""
    remaining = iter(items)

    def read(_: Any) -> Any:
        if type(item := next(remaining)) is Failed:
            raise item.error
        return item

    return read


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


def _collate_and_split(work: Work, samples: Any, items: Any, allocate: Allocate) -> list[Leaves]:
    plan, count = work.plan, len(work.plan.devices)
    if plan.batched and plan.collate is None:
        # On the way to a GPU, every array is stacked straight into pinned memory.
        batch = collate(items, samples, allocate, None if plan.gpus else plan.library)
        return split.cut(batch, len(samples), count)
    custom = work.turns.guard("collate", plan.collate)
    if not plan.batched:
        return split.cut_given(items[0] if custom is None else custom(items[0]), count)
    return split.cut_collated(custom, items, count)
