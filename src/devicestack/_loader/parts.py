"""Ready one device's share of a batch, on a worker, for the copy that the consumer will start."""

from __future__ import annotations

import datetime
import functools
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from .. import _backends
from .._arrays import move
from .._arrays.transfer import check_movable
from .._checks import import_numpy
from .._core.carry import finish
from .._core.device import Device, DummyDevice
from .._core.resolve import device_of
from .._core.thread import on_gpu
from .._data import tree as trees
from .._data.location import host_types
from . import split
from .collate import Allocate, Leaves
from .rows import open_rows
from .tables import Table

_HOST_VALUES = (str, bytes, set, frozenset, datetime.date, datetime.time, datetime.timedelta)


@dataclass(slots=True)
class Part:
    device: Device
    leaves: list[Any]
    shape: trees.Shape
    to_copy: list[int]  # the leaves that still have to reach the GPU
    ready: Any  # a mark after the GPU work that made some of them, or None


def prepare(device: Device, batch: Leaves, pinned: Container[int], as_numpy: bool) -> Part:
    """`pinned` is what `pinned_allocator` has noted. `as_numpy` converts tensors on the CPU too."""
    leaves, shape = batch
    if device is DummyDevice and not as_numpy:
        if host_types.issuperset(map(type, leaves)) or all(map(_is_ready_on_host, leaves)):
            return Part(device, leaves, shape, [], None)
    if any(_is_container(leaf, device) for leaf in leaves):
        opened = [
            _as_columns(x) if _is_container(x, device) and Table.fits(x) else x for x in leaves
        ]
        leaves, shape = split.flatten(trees.rebuild(shape, opened))
        return prepare(device, (leaves, shape), pinned, as_numpy)
    if shape is None and device is not DummyDevice:
        if not (split.is_plain(leaves[0]) or isinstance(leaves[0], _HOST_VALUES)):
            check_movable(leaves[0])
    part = Part(device, leaves, shape, [], None)
    for at, leaf in enumerate(leaves):
        if (device is not DummyDevice or as_numpy) and not move.moves_itself(leaf):
            leaves[at] = leaf = move.as_numpy(leaf)
        if stays_on_host(leaf):
            continue
        if move.is_gpu_array(leaf) and device is not DummyDevice:
            leaf = leaf if device_of(leaf) == device else move.move(leaf, device)
            with on_gpu(device.id) as memory:
                leaves[at], part.ready = memory.pack(leaf), memory.mark()
            part.to_copy.append(at)
        elif not move.must_move(leaf, device, functools.partial(trees.path_of, shape, at, "batch")):
            continue
        elif move.is_host_array(leaf) and not move.moves_itself(leaf):
            if not (_owner(leaf) in pinned and leaf.flags.c_contiguous):
                leaves[at] = _backends.active.memory().pinned(leaf.shape, move.native(leaf.dtype))
                leaves[at][...] = leaf
            part.to_copy.append(at)
        else:
            leaves[at] = move.move(leaf, device)
            if device is not DummyDevice:  # the consumer cannot see this worker's stream
                finish(device.id)
    return part


def _is_ready_on_host(leaf: Any) -> bool:
    return type(leaf) in host_types or split.is_plain(leaf)


def _owner(array: Any) -> int:
    return id(array if array.base is None else array.base)


def pinned_allocator(pinned: dict[int, Any]) -> Allocate:
    """Notes its arrays in `pinned`, so that they and their views are not copied again."""

    def allocate(shape: tuple[int, ...], dtype: Any) -> Any:
        memory = _backends.active.memory()
        if not memory.holds(dtype):
            return None
        array = memory.pinned(shape, dtype)
        pinned[_owner(array)] = array
        return array

    return allocate


def stays_on_host(leaf: Any) -> bool:
    """Whether it is an array of text, dates or objects."""
    return move.is_host_array(leaf) and _has_no_numbers(leaf.dtype)


def _has_no_numbers(dtype: Any) -> bool:
    if dtype.names:
        return any(_has_no_numbers(dtype[name].base) for name in dtype.names)
    return dtype.kind in "OSUTMm"


def _is_container(leaf: Any, device: Device) -> bool:
    """Whether it must be opened: a list that holds more than plain values, or a mixed table."""
    if type(leaf) in (list, tuple):
        return not split.is_plain(leaf)
    if device is DummyDevice or move.is_host_array(leaf) or not Table.fits(leaf):
        return False
    # As one array, columns of several dtypes would be rounded, or become objects.
    columns = Table(leaf).columns(import_numpy().arange(min(len(leaf), 1)))
    return len({(each.dtype, type(each)) for each in columns}) > 1 or hasattr(columns[0], "_mask")


def _as_columns(table: Any) -> Any:
    leaves, shape = open_rows(table).batch(range(len(table)), None) or ([], None)
    return trees.rebuild(shape, leaves)
