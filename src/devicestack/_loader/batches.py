"""A worker's job: load the samples of one batch, collate them, and share them among the devices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._errors import type_name
from . import parts, sample, split
from .collate import Leaves, collate
from .plan import Plan
from .rows import Rows, Sampled, open_rows

_LISTED = frozenset((range, list, Sampled))  # the others are arrays


class StoppedError(Exception):
    """The pass ended while this batch was being loaded."""


class Maker:
    def __init__(self, plan: Plan, epoch: int, stopped: list[bool]) -> None:
        self._plan = plan
        self._epoch = epoch
        self._stopped = stopped
        self._rows = open_rows(plan.source.data) if plan.source.indexable else Rows(None)
        self._for_gpu = bool(plan.gpus)
        self._in_bulk = plan.batched and type(self._rows) is not Rows
        self._whole = self._in_bulk and plan.transform is None and plan.collate is None

    def make(self, samples: Any, items: list[Any] | None) -> list[parts.Part]:
        """`items` is None where they are still to be taken from an indexable source."""
        plan = self._plan
        cursor = sample.Cursor(plan.order.seed, self._epoch, sample.LOAD)
        token = sample.cursor.set(cursor)
        pinned: dict[int, Any] = {}
        allocate = parts.pinned_allocator(pinned) if self._for_gpu else None
        doing: str | None = "loading"
        try:
            batch = self._rows.batch(samples, allocate) if self._whole else None
            if batch is None:
                listed = samples if type(samples) in _LISTED else samples.tolist()
                cursor.sample = listed[0]
                items = self._rows.items(listed) if self._in_bulk else items
                doing = None  # `_load` names the one sample that failed
                items = self._load(listed, items, cursor)
                cursor.purpose, cursor.sample = sample.COLLATE, listed[0]
            doing, devices, convert = "collating", plan.devices, plan.convert is not None
            if batch is None and plan.batched and plan.collate is None:
                batch = collate(items or [], samples, allocate)
            alone = batch is not None and len(devices) == 1
            shares: Any = [batch] if alone else self._shares(len(samples), batch, items)
            if len(devices) == 1:
                return [parts.prepare(devices[0], shares[0], pinned, convert)]
            pairs = zip(devices, shares, strict=True)
            return [parts.prepare(device, share, pinned, convert) for device, share in pairs]
        except Exception as error:
            if doing is not None:
                shown = ", ".join(map(str, samples[:32])) + (", ..." if len(samples) > 32 else "")
                noun = "samples" if len(samples) > 1 else "sample"
                error.add_note(f"DeviceLoader was {doing} {noun} {shown} of epoch {self._epoch}")
            raise
        finally:
            sample.cursor.reset(token)

    def _load(self, samples: Sequence[Any], items: Any, cursor: sample.Cursor) -> Any:
        source, transform, stopped = self._rows.data, self._plan.transform, self._stopped
        if items is not None:
            # PyTorch lets `__getitems__` return anything that a custom collate understands.
            raw = transform is None and self._plan.collate and not self._plan.splits
            if not raw and not (isinstance(items, (list, tuple)) and len(items) == len(samples)):
                items = _as_samples(items, len(samples))
            if transform is None:
                return items
        # Looping over `cursor.sample` tells `sample_rng`, and the note below, where we are.
        try:
            if transform is None:
                loaded = [source[cursor.sample] for cursor.sample in samples if not stopped]
            elif items is None:
                loaded = [
                    transform(source[cursor.sample]) for cursor.sample in samples if not stopped
                ]
            else:
                pairs = zip(samples, items, strict=True)
                loaded = [transform(item) for cursor.sample, item in pairs if not stopped]
        except BaseException as error:
            error.add_note(
                f"DeviceLoader was loading sample {cursor.sample} of epoch {cursor.epoch}"
            )
            raise
        if stopped:
            raise StoppedError
        return loaded

    def _shares(self, size: int, batch: Leaves | None, items: Any) -> list[Leaves]:
        custom, count = self._plan.collate, len(self._plan.devices)
        if batch is not None:
            return split.cut(batch, size, count)
        if custom is not None and self._plan.batched:
            if count == 1:
                return [split.flatten(custom(items))]
            return split.cut_collated(custom, list(items), count)
        given = items[0] if custom is None else custom(items[0])
        return [split.flatten(given)] if count == 1 else split.cut_given(given, count)


def _as_samples(found: Any, count: int) -> list[Any]:
    if getattr(found, "shape", ())[:1] != (count,):
        size = f" of length {len(found)}" if hasattr(found, "__len__") else ""
        raise TypeError(
            f"__getitems__ must return a list of the {count} samples that it is asked for,"
            f" not a {type_name(found)}{size}."
        )
    return list(found)
