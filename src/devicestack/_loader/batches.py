"""A worker's job: load the samples of one batch, collate them, and ready them for their devices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .. import _backends
from .._arrays import move
from .._arrays.transfer import moves_itself, to_device
from .._checks import import_numpy
from .._core.device import Device
from .._core.thread import on_gpu
from .._data import tree as trees
from .._data.location import HOST, host_types, is_numpy_scalar, locate
from .._parallel import split_points
from . import sample
from .collate import collate


@dataclass(slots=True)
class Part:
    """What one device gets of a batch."""

    device: Device
    leaves: list[Any]
    shape: trees.Shape
    to_copy: list[int]  # the leaves that still have to reach the GPU
    ready: Any  # a mark after the GPU work that made some of them, or None


class StoppedError(Exception):
    """The pass ended while this batch was being loaded."""


class Maker:
    def __init__(
        self,
        source: Any,
        transform: Callable[[Any], Any] | None,
        collate: Callable[[list[Any]], Any] | None,
        batched: bool,
        devices: list[Device],
        seed: int,
    ) -> None:
        self._source = source
        self._transform = transform
        self._collate = collate
        self._batched = batched
        self._devices = devices
        self._seed = seed
        self._allocate = _pinned_if_possible if any(d.id >= 0 for d in devices) else None
        self._by_rows = batched and transform is None and collate is None and _is_table(source)

    def make(
        self, samples: Sequence[int], items: list[Any] | None, epoch: int, stopped: list[bool]
    ) -> list[Part]:
        """`items` is None where they are still to be taken from an indexable source."""
        cursor = sample.Cursor(self._seed, epoch, sample.LOAD)
        token = sample.cursor.set(cursor)
        try:
            if not self._by_rows:
                items = self._load(samples, items, cursor, stopped)
            cursor.purpose, cursor.sample = sample.COLLATE, samples[0]
            try:
                return self._assemble(samples, items or [])
            except Exception as error:
                shown = ", ".join(map(str, samples[:32])) + (", ..." if len(samples) > 32 else "")
                noun = "samples" if len(samples) > 1 else "sample"
                error.add_note(f"DeviceLoader was collating {noun} {shown} of epoch {epoch}")
                raise
        finally:
            sample.cursor.reset(token)

    def _load(
        self,
        samples: Sequence[int],
        items: list[Any] | None,
        cursor: sample.Cursor,
        stopped: list[bool],
    ) -> list[Any]:
        source, transform = self._source, self._transform
        if items is not None and transform is None:
            return items
        # Looping over `cursor.sample` tells `sample_rng`, and the note below, where we are.
        try:
            if items is not None and transform is not None:
                pairs = zip(samples, items, strict=True)
                loaded = [transform(item) for cursor.sample, item in pairs if not stopped]
            elif transform is not None:
                loaded = [
                    transform(source[cursor.sample]) for cursor.sample in samples if not stopped
                ]
            else:
                loaded = [source[cursor.sample] for cursor.sample in samples if not stopped]
        except BaseException as error:
            error.add_note(
                f"DeviceLoader was loading sample {cursor.sample} of epoch {cursor.epoch}"
            )
            raise
        if stopped:
            raise StoppedError
        return loaded

    def _assemble(self, samples: Sequence[int], items: list[Any]) -> list[Part]:
        own = self._batched and self._collate is None  # made here, so pinned where that helps
        shape: trees.Shape
        if self._by_rows:
            leaves, shape = [self._rows(samples)], None
        elif own:
            leaves, shape = collate(items, samples, self._allocate)
        else:
            batch = items if self._batched else items[0]
            batch = batch if self._collate is None else self._collate(batch)
            leaves, shape = trees.flatten(batch, _is_one_leaf)
        if len(self._devices) == 1:
            return [_part(self._devices[0], leaves, shape, own)]
        size = len(samples) if own else _rows_in(leaves, shape)
        cuts = split_points(size, len(self._devices))
        return [
            _part(
                device, [leaf[cut] if _splits(leaf, size) else leaf for leaf in leaves], shape, own
            )
            for device, cut in zip(self._devices, cuts, strict=True)
        ]

    def _rows(self, samples: Sequence[int]) -> Any:
        numpy = import_numpy()
        table = numpy.asarray(self._source)
        shape = (len(samples), *table.shape[1:])
        out = self._allocate(shape, table.dtype) if self._allocate else None
        # The indices are in range, and the default mode would copy through a buffer.
        return numpy.take(table, samples, axis=0, out=out, mode="clip")


def _is_table(source: Any) -> bool:
    """Whether one NumPy call can gather a batch. `take` would copy a strided source whole."""
    if not move.is_host_array(source):
        return False
    numpy = import_numpy()
    plain = type(source) in (numpy.ndarray, numpy.memmap) and source.dtype.kind in "biufc"
    return bool(
        plain and source.flags.c_contiguous and source.flags.aligned and source.dtype.isnative
    )


def _pinned_if_possible(shape: tuple[int, ...], dtype: Any) -> Any:
    memory = _backends.active.memory()
    return memory.pinned(shape, dtype) if memory.holds(dtype) else None


def _is_one_leaf(node: Any) -> bool:
    """A list of labels stays whole, so that it can be split as an array is."""
    if type(node) is list and node:
        return all(isinstance(each, (str, bytes, int, float)) or each is None for each in node)
    return moves_itself(node)


def _splits(leaf: Any, size: int) -> bool:
    if type(leaf) is list:
        return len(leaf) == size
    return locate(leaf) is not None and bool(getattr(leaf, "shape", ()))


def _rows_in(leaves: list[Any], shape: trees.Shape) -> int:
    """The length that all arrays of a batch share along their first axis."""
    sizes = {leaf.shape[0]: at for at, leaf in enumerate(leaves) if _splits(leaf, -1)}
    sizes = sizes or {len(leaf): at for at, leaf in enumerate(leaves) if type(leaf) is list}
    if len(sizes) != 1:
        found = ", ".join(f"{trees.path_of(shape, at, 'batch')} has {n}" for n, at in sizes.items())
        raise ValueError(
            f"devices= splits a batch by rows, but {found or 'this one has no array'}."
            " Give every array one row for each sample, or set batch_size."
        )
    return int(next(iter(sizes)))


def _part(device: Device, leaves: list[Any], shape: trees.Shape, own: bool) -> Part:
    target = device.id
    to_copy = []
    ready = None
    for at, leaf in enumerate(leaves):
        if target == HOST and type(leaf) in host_types:
            continue
        if moves_itself(leaf) or type(leaf) is list:
            leaves[at] = to_device(leaf, device)
            if target != HOST and (leaves[at] is not leaf or moves_itself(leaf)):
                # It moved on this worker's stream, which the consumer can't see.
                with on_gpu(target) as memory:
                    memory.finish(memory.mark())
            continue
        source = locate(leaf)
        if source is None or source == target == HOST or is_numpy_scalar(leaf):
            continue
        if source == HOST and not move.is_host_array(leaf) and hasattr(leaf, "__array__"):
            leaf = import_numpy().asarray(leaf)  # a PyTorch tensor, say
        if (reason := move.obstacle(leaf, source, target)) is not None:
            raise move.refusal(trees.path_of(shape, at, "batch"), target, reason)
        if target == HOST:
            leaves[at] = move.copy_to(leaf, source, HOST)
            continue
        to_copy.append(at)
        memory = _backends.active.memory()
        if source != HOST:
            leaf = leaf if source == target else move.copy_to(leaf, source, target)
            with on_gpu(target):
                leaves[at] = memory.pack(leaf)
                ready = memory.mark()
        elif not own:
            leaves[at] = memory.pinned(leaf.shape, move.native(leaf.dtype))
            leaves[at][...] = leaf
    return Part(device, leaves, shape, to_copy, ready)
