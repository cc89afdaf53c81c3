"""On a worker, ready one device's share of a batch for the copy that the consumer will start."""

from __future__ import annotations

import datetime
import functools
import importlib.util
from dataclasses import dataclass, field
from typing import Any

from .. import _backends
from .._arrays.kind import Kind, native
from .._arrays.kinds import FOREIGN, GPU, HOST, MASKED, SPARSE, kind_of
from .._arrays.move import move, moves_itself, must_move
from .._arrays.transfer import check_movable
from .._core.carry import finish
from .._core.device import Device, DummyDevice
from .._core.thread import on_gpu
from .._data import tree as trees
from . import split, tables
from .collate import Leaves, has_numbers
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


class PinnedArrays:
    """Allocates for one batch, and knows its own arrays and their views again."""

    def __init__(self) -> None:
        self._made: dict[int, Any] = {}

    def allocate(self, shape: tuple[int, ...], dtype: Any) -> Any:
        memory = _backends.active.memory()
        if not memory.holds(dtype):
            return None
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
    leaves, shape = batch
    as_given = device is DummyDevice and plan.library is None  # the host takes any array as it is
    if as_given and all(kind_of(leaf) is HOST or split.is_plain(leaf) for leaf in leaves):
        return Share(device, leaves, shape)
    if any(_must_open(leaf, as_given) for leaf in leaves):
        opened = [tables.as_arrays(x) if _is_table(x) and not as_given else x for x in leaves]
        return pin(plan, device, split.flatten(trees.rebuild(shape, opened)), pinned)
    if shape is None and device is not DummyDevice:
        if not (split.is_plain(leaves[0]) or isinstance(leaves[0], _HOST_VALUES)):
            check_movable(leaves[0])
    share = Share(device, leaves, shape)
    for at, leaf in enumerate(leaves):
        if not split.is_plain(leaf):
            leaves[at] = _pin_leaf(plan, share, at, pinned)
    return share


def _must_open(leaf: Any, as_given: bool) -> bool:
    if type(leaf) in (list, tuple):
        return not split.is_plain(leaf)
    return not as_given and _is_table(leaf)


def _is_table(leaf: Any) -> bool:
    return kind_of(leaf) in (FOREIGN, None) and not split.is_plain(leaf) and tables.is_table(leaf)


def _pin_leaf(plan: Plan, share: Share, at: int, pinned: PinnedArrays | None) -> Any:
    leaf, device, library = share.leaves[at], share.device, plan.library
    path = functools.partial(trees.path_of, share.shape, at, "batch")
    kind = None if moves_itself(leaf) else kind_of(leaf)
    if kind is GPU and device is not DummyDevice:
        leaf = leaf if kind.locate(leaf) == device else move(leaf, device)
        with on_gpu(device.id) as memory:
            leaf, share.ready = memory.pack(leaf), memory.mark()
        share.to_copy.append(at)
        share.to_adopt += [(at, library, None)] if library else []
        return leaf
    if kind is not None and kind.locate(leaf) is not DummyDevice:
        if kind is GPU or (kind.library and library not in (None, kind)):
            leaf = move(leaf, DummyDevice)  # for the CPU, or on the way to another library
            kind = kind_of(leaf)
    if kind is None or not _goes_by_numpy(leaf, kind, plan, device):
        return _moved(leaf, device, path)

    array, name = (leaf, None) if kind is MASKED else kind.host_view(leaf)
    if not has_numbers(array.dtype):
        return leaf if kind in (HOST, MASKED) else array
    if name is not None and library is None:
        if kind.library == "PyTorch" and not (kind.lacks(device) and _has_ml_dtypes()):
            library = kind  # NumPy has no bfloat16, so such a tensor stays a tensor
            library.check(device)
        else:
            array, name = array.view(getattr(importlib.import_module("ml_dtypes"), name)), None
    if library is not None and kind is MASKED:
        raise TypeError(
            f"{path()} has missing values, and {library.library} has no mask. Fill them."
        )
    if device is DummyDevice:
        return array if library is None else library.adopt(array, name)
    must_move(array, device, path)  # it raises for a mask, or a dtype that a GPU lacks
    share.to_copy.append(at)
    if library is not None:
        share.to_adopt.append((at, library, name))
        array = library.conform(array)
    assert pinned is not None
    return array if plan.source.fresh and _is_pinned(leaf, array) else pinned.pin(array)


def _goes_by_numpy(leaf: Any, kind: Kind, plan: Plan, device: Device) -> bool:
    """Whether it is a dense host array that must be copied, or must change its library."""
    if kind is SPARSE or not hasattr(leaf, "__array__") or kind.locate(leaf) is not DummyDevice:
        return False
    if device is DummyDevice:
        return plan.convert is not None if plan.library is None else plan.library is not kind
    return "sparse" not in str(getattr(leaf, "layout", ""))


def _moved(leaf: Any, device: Device, path: Any) -> Any:
    """A leaf that its own library, or its own method, moves."""
    if must_move(leaf, device, path):
        leaf = move(leaf, device)
    elif kind_of(leaf) is None:
        return leaf
    if device is not DummyDevice:  # the consumer cannot see this worker's streams
        finish(device.id)
        for each in trees.look_inside(leaf)[0]:
            (kind_of(each) or FOREIGN).finish(each)
    return leaf


def _is_pinned(tensor: Any, view: Any) -> bool:
    return hasattr(tensor, "is_pinned") and tensor.is_pinned() and view.flags.c_contiguous


def _has_ml_dtypes() -> bool:
    return importlib.util.find_spec("ml_dtypes") is not None
