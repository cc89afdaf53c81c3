"""On a worker, ready one device's share of a batch for the copy that the consumer will start."""

from __future__ import annotations

import datetime
import functools
import importlib.util
import sys
from dataclasses import dataclass
from typing import Any

from ... import _backends
from ..._arrays.find_kind import FOREIGN, GPU, HOST, MASKED, kind_of
from ..._arrays.kind import Kind, native
from ..._arrays.move_leaf import move, moves_itself, must_move, warn_of_links
from ..._arrays.transfer import check_movable
from ..._checks import import_numpy
from ..._core.device import Device, DummyDevice
from ..._core.handoff import finish
from ..._core.thread import on_gpu
from ..._trees import tree as trees
from ..._trees.holders import is_holder
from ..._trees.location import host_types
from ..batch import split
from ..batch.collate import Leaves, has_numbers
from ..plan import Plan, Where
from ..sources import tables
from .own_copy import copy_around_arrays

_HOST_VALUES = (str, bytes, set, frozenset, datetime.date, datetime.time, datetime.timedelta)


@dataclass(slots=True, eq=False)
class DeviceShare:
    """One device's part of a batch."""

    device: Device
    leaves: list[Any]
    shape: trees.Shape
    to_copy: tuple[int, ...] = ()  # the leaves that the backend has yet to copy to the GPU
    # Those that a library must then adopt, and the dtype's name if NumPy lacks it.
    to_adopt: tuple[tuple[int, Kind, str | None], ...] = ()
    ready: Any = None  # an event after the GPU work that made some of them
    to_tensors: tuple[int, ...] = ()  # the leaves that PyTorch has yet to copy
    gpu_tensors: tuple[Any, ...] = ()  # tensors that the worker has put on the GPU itself

    def queue(self, at: int, library: Kind | None, dtype: str | None) -> None:
        self.to_copy += (at,)
        if library is not None:
            self.to_adopt += ((at, library, dtype),)

    def replace(self, positions: tuple[int, ...], copies: list[Any]) -> None:
        for at, copy in zip(positions, copies, strict=True):
            self.leaves[at] = copy

    def path(self, at: int) -> str:
        return trees.path_of(self.shape, at, "batch")


class PinnedArrays:
    """Allocates for one batch, and knows its own arrays and their views again."""

    def __init__(self, block: range = range(0)) -> None:
        """`block` has the addresses that a worker process has filled, if those are pinned."""
        self._made: dict[int, Any] = {}
        self._block = block

    def allocate(self, shape: tuple[int, ...], dtype: Any) -> Any:
        memory = _backends.active.memory()
        if not memory.holds(dtype):
            return import_numpy().empty(shape, dtype)
        array = memory.pinned(shape, dtype)
        self._made[id(_owner(array))] = array
        return array

    def pin(self, array: Any) -> Any:
        is_pinned = id(_owner(array)) in self._made
        is_pinned = is_pinned or (bool(self._block) and array.ctypes.data in self._block)
        if is_pinned and array.flags.c_contiguous and array.dtype.isnative:
            return array
        copy = _backends.active.memory().pinned(array.shape, native(array.dtype))
        copy[...] = array
        return copy

    def pin_tensor(self, tensor: Any) -> Any:
        """The copy keeps the tensor's memory format."""
        from ..._transport.tensors import copy_into

        if not tensor.numel() or tensor.data_ptr() in self._block:
            return tensor
        return copy_into(self.allocate((tensor.nbytes,), import_numpy().dtype("u1")), tensor)


def _owner(array: Any) -> Any:
    return array if array.base is None else array.base


def pin(plan: Plan, device: Device, batch: Leaves, pinned: PinnedArrays | None) -> DeviceShare:
    """The share takes over the batch's list of leaves. `pinned` is None if no device is a GPU."""
    leaves, shape = batch
    as_given = device is DummyDevice and plan.library is None  # the host takes NumPy's as they are
    unready = []
    for at, leaf in enumerate(leaves):
        if (as_given and type(leaf) in host_types) or split.is_plain(leaf):
            continue
        kind = kind_of(leaf)
        if kind in (None, FOREIGN) and _must_open(leaf, as_given):
            opened = [x if as_given else _table_as_arrays(x) for x in leaves]
            return pin(plan, device, split.leaves_of(trees.rebuild(shape, opened)), pinned)
        unready.append((at, leaf, kind))
    warn_of_links(shape, device.id)
    share = DeviceShare(device, leaves, shape)
    for at, leaf, kind in unready:
        if kind is None or moves_itself(leaf):
            leaves[at] = _moved(plan, share, at)
        elif kind is GPU and device is not DummyDevice:
            leaves[at] = _packed(plan, share, at)
        else:
            leaves[at] = _through_host(plan, share, at, kind, pinned)
    return share


def _must_open(leaf: Any, as_given: bool) -> bool:
    return type(leaf) in (list, tuple) or (not as_given and tables.is_table(leaf))


def _table_as_arrays(leaf: Any) -> Any:
    return tables.as_arrays(leaf) if tables.is_table(leaf) else leaf


def _packed(plan: Plan, share: DeviceShare, at: int) -> Any:
    """A CuPy array is copied again, because it must be allocated on the consumer's stream."""
    leaf, device = share.leaves[at], share.device
    if GPU.locate(leaf) != device:
        leaf = move(leaf, device)
    with on_gpu(device.id) as memory:
        leaf, share.ready = memory.pack(leaf, plan.library is not None), memory.record_event()
        if plan.library is not None and _is_pytorch(plan.library):
            # On a real GPU `adopt` makes a finished copy, in PyTorch's own memory.
            leaf = plan.library.adopt(leaf.copy() if _backends.active.virtual else leaf)
            share.gpu_tensors += (leaf,)
            return leaf
    share.queue(at, plan.library, None)
    return leaf


def _is_pytorch(kind: Kind | None) -> bool:
    return kind is not None and kind.library == "PyTorch"


def _through_host(plan: Plan, share: DeviceShare, at: int, kind: Kind, pinned: Any) -> Any:
    """A dense array goes by way of NumPy, and the library in `arrays=` then adopts it."""
    leaf, device, library = share.leaves[at], share.device, plan.library
    if kind.locate(leaf) is not DummyDevice:
        if kind is not GPU and (kind.library is None or library in (None, kind)):
            return _moved(plan, share, at)
        leaf = move(leaf, DummyDevice)  # for the CPU, or on the way to another library
        kind = kind_of(leaf) or kind
    if device is DummyDevice and (library is kind or (library is None and plan.convert is None)):
        return leaf
    if not hasattr(leaf, "__array__") or "sparse" in str(getattr(leaf, "layout", "")):
        return _moved(plan, share, at)
    if _is_pytorch(kind) and _keeps_its_class(plan, leaf, kind, device):
        return _moved(plan, share, at)

    # netCDF4 gives every array a mask. A table's column has one only if some batch will need it.
    if kind is MASKED and not (import_numpy().ma.is_masked(leaf) or plan.source.is_table):
        leaf, kind = leaf.data, HOST
    array, dtype = (leaf, None) if kind is MASKED else kind.host_view(leaf)
    if not has_numbers(array.dtype):
        return leaf if kind in (HOST, MASKED) else array
    if dtype is not None and library is None:
        array, dtype, library = _beyond_numpy(array, dtype, kind, device)
    if library is not None and kind is MASKED:
        raise TypeError(
            f"{share.path(at)} has missing values, and {library.library} has no mask."
            " Fill those in, as array.filled() does."
        )
    if device is DummyDevice:
        return array if library is None else library.adopt(array, dtype)

    must_move(array, device, functools.partial(share.path, at))  # raises for what a GPU cannot hold
    is_pinned = plan.source.fresh and _is_pinned(leaf, array)
    if library is not None and _is_pytorch(library):
        share.to_tensors += (at,)
        if kind is not library:
            return library.adopt(pinned.pin(array), dtype)
        return leaf.detach() if is_pinned else pinned.pin_tensor(leaf.detach())
    share.queue(at, library, dtype)
    if library is not None:
        array = library.conform(array)
    return array if is_pinned else pinned.pin(array)


def _keeps_its_class(plan: Plan, tensor: Any, kind: Kind, device: Device) -> bool:
    """A subclass of `Tensor` knows more than its elements, so only its own `.to` can move it."""
    torch = sys.modules["torch"]
    if type(tensor) in (torch.Tensor, torch.nn.Parameter):
        return False
    return plan.library is kind or not (plan.library or plan.convert or kind.lacks(device))


def _beyond_numpy(bits: Any, dtype: str, kind: Kind, device: Device) -> tuple[Any, Any, Any]:
    """NumPy itself has no bfloat16, so such a tensor stays a tensor wherever it can."""
    has_ml_dtypes = importlib.util.find_spec("ml_dtypes") is not None
    if kind.library == "PyTorch" and not (has_ml_dtypes and kind.lacks(device)):
        return bits, dtype, kind
    return bits.view(getattr(importlib.import_module("ml_dtypes"), dtype)), None, None


def _moved(plan: Plan, share: DeviceShare, at: int) -> Any:
    """A leaf that its own library or its own method moves, or that stays as it is."""
    leaf, device = share.leaves[at], share.device
    if share.shape is None and device is not DummyDevice and not isinstance(leaf, _HOST_VALUES):
        check_movable(leaf)
    if must_move(leaf, device, functools.partial(share.path, at)):
        # An object's own method may work in place, and the dataset may still hold that object.
        is_shared = plan.where is not Where.PROCESSES and (moves_itself(leaf) or is_holder(leaf))
        leaf = move(copy_around_arrays(leaf) if is_shared else leaf, device)
    elif kind_of(leaf) is None and not is_holder(leaf):
        return leaf
    if device is not DummyDevice:  # the consumer cannot see this worker's streams
        finish(device.id)
        for each in trees.look_inside(leaf)[0]:
            (kind := kind_of(each) or FOREIGN).finish(each)
            share.gpu_tensors += (each,) if _is_pytorch(kind) else ()
    return leaf


def _is_pinned(tensor: Any, view: Any) -> bool:
    return hasattr(tensor, "is_pinned") and tensor.is_pinned() and view.flags.c_contiguous
