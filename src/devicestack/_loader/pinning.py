"""On a worker, ready one device's share of a batch for the copy that the consumer will start."""

from __future__ import annotations

import datetime
import functools
import importlib.util
from dataclasses import dataclass, field
from typing import Any

from .. import _backends
from .._arrays.kind import Kind, native
from .._arrays.kinds import FOREIGN, GPU, HOST, MASKED, kind_of
from .._arrays.move import move, moves_itself, must_move
from .._arrays.transfer import check_movable
from .._core.carry import finish
from .._core.device import Device, DummyDevice
from .._core.thread import on_gpu
from .._data import tree as trees
from .._data.holders import is_holder
from . import split, tables
from .collate import Leaves, has_numbers, pageable
from .plan import Plan

_HOST_VALUES = (str, bytes, set, frozenset, datetime.date, datetime.time, datetime.timedelta)


@dataclass(slots=True)
class Share:
    """One device's part of a batch."""

    device: Device
    leaves: list[Any]
    shape: trees.Shape
    to_copy: list[int] = field(default_factory=list)  # the leaves that have yet to reach the GPU
    # Those that a library must then adopt, and the dtype's name if NumPy lacks it.
    to_adopt: list[tuple[int, Kind, str | None]] = field(default_factory=list)
    ready: Any = None  # a mark after the GPU work that made some of them

    def path(self, at: int) -> str:
        return trees.path_of(self.shape, at, "batch")


class PinnedArrays:
    """Allocates for one batch, and knows its own arrays and their views again."""

    def __init__(self) -> None:
        self._made: dict[int, Any] = {}

    def allocate(self, shape: tuple[int, ...], dtype: Any) -> Any:
        memory = _backends.active.memory()
        if not memory.holds(dtype):
            return pageable(shape, dtype)
        array = memory.pinned(shape, dtype)
        self._made[id(_owner(array))] = array
        return array

    def pin(self, array: Any) -> Any:
        if id(_owner(array)) in self._made and array.flags.c_contiguous:
            return array
        copy = _backends.active.memory().pinned(array.shape, native(array.dtype))
        copy[...] = array
        return copy


def _owner(array: Any) -> Any:
    return array if array.base is None else array.base


def pin(plan: Plan, device: Device, batch: Leaves, pinned: PinnedArrays | None) -> Share:
    """`pinned` is None for a loader that has no GPU."""
    share = Share(device, list(batch[0]), batch[1])
    as_given = device is DummyDevice and plan.library is None  # the host takes any array as it is
    kinds = {at: kind_of(leaf) for at, leaf in enumerate(share.leaves) if not split.is_plain(leaf)}
    for at, kind in kinds.items():
        if kind in (None, FOREIGN) and _must_open(share.leaves[at], as_given):
            opened = [x if as_given else _table_as_arrays(x) for x in share.leaves]
            return pin(plan, device, split.flatten(trees.rebuild(share.shape, opened)), pinned)
    for at, kind in kinds.items():
        if as_given and kind is HOST:
            continue
        if kind is None or moves_itself(share.leaves[at]):
            share.leaves[at] = _moved(share, at)
        else:
            share.leaves[at] = _pin_array(plan, share, at, kind, pinned)
    return share


def _must_open(leaf: Any, as_given: bool) -> bool:
    return type(leaf) in (list, tuple) or (not as_given and tables.is_table(leaf))


def _table_as_arrays(leaf: Any) -> Any:
    return tables.as_arrays(leaf) if tables.is_table(leaf) else leaf


def _pin_array(plan: Plan, share: Share, at: int, kind: Kind, pinned: PinnedArrays | None) -> Any:
    """Dense arrays go by way of NumPy or CuPy, and the library in `arrays=` then adopts them."""
    leaf, device, library = share.leaves[at], share.device, plan.library
    if kind is GPU and device is not DummyDevice:
        leaf = leaf if kind.locate(leaf) == device else move(leaf, device)
        with on_gpu(device.id) as memory:
            leaf, share.ready = memory.pack(leaf), memory.mark()
        share.to_copy.append(at)
        share.to_adopt += [(at, library, None)] if library else []
        return leaf
    if kind.locate(leaf) is not DummyDevice:
        if kind is not GPU and (kind.library is None or library in (None, kind)):
            return _moved(share, at)
        leaf = move(leaf, DummyDevice)  # for the CPU, or on the way to another library
        kind = kind_of(leaf) or kind
    if device is DummyDevice and (library is kind or (library is None and plan.convert is None)):
        return leaf
    if not hasattr(leaf, "__array__") or "sparse" in str(getattr(leaf, "layout", "")):
        return _moved(share, at)

    array, name = (leaf, None) if kind is MASKED else kind.host_view(leaf)
    if not has_numbers(array.dtype):
        return leaf if kind in (HOST, MASKED) else array
    if name is not None and library is None:
        # NumPy itself has no bfloat16, so such a tensor stays a tensor wherever it can.
        has_ml_dtypes = importlib.util.find_spec("ml_dtypes") is not None
        if kind.library == "PyTorch" and not (has_ml_dtypes and kind.lacks(device)):
            library = kind
        else:
            array, name = array.view(getattr(importlib.import_module("ml_dtypes"), name)), None
    if library is not None and kind is MASKED:
        raise TypeError(
            f"{share.path(at)} has missing values, and {library.library} has no mask."
            " Fill those in, as array.filled() does."
        )
    if device is DummyDevice or pinned is None:
        return array if library is None else library.adopt(array, name)
    must_move(array, device, functools.partial(share.path, at))  # raises for what a GPU cannot hold
    share.to_copy.append(at)
    if library is not None:
        share.to_adopt.append((at, library, name))
        array = library.conform(array)
    return array if plan.source.fresh and _is_pinned(leaf, array) else pinned.pin(array)


def _moved(share: Share, at: int) -> Any:
    """A leaf that its own library or its own method moves, or that stays as it is."""
    leaf, device = share.leaves[at], share.device
    if share.shape is None and device is not DummyDevice and not isinstance(leaf, _HOST_VALUES):
        check_movable(leaf)
    if must_move(leaf, device, functools.partial(share.path, at)):
        leaf = move(leaf, device)
    elif kind_of(leaf) is None and not is_holder(leaf):
        return leaf
    if device is not DummyDevice:  # the consumer cannot see this worker's streams
        finish(device.id)
        for each in trees.look_inside(leaf)[0]:
            (kind_of(each) or FOREIGN).finish(each)
    return leaf


def _is_pinned(tensor: Any, view: Any) -> bool:
    return hasattr(tensor, "is_pinned") and tensor.is_pinned() and view.flags.c_contiguous
