"""How `numpy_fallback` calls a function on the host, and passes back what that function writes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from .._core.device import Device, DummyDevice
from .._core.thread import on_gpu
from .._trees import holders
from .._trees import tree as trees
from . import move_leaf
from .find_kind import FOREIGN, SPARSE, is_gpu_array, is_host_array, kind_of
from .kind import Kind
from .transfer import to_device, with_own_copies

T = TypeVar("T")


def call_on_host(
    function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any], device: Device
) -> T:
    """Call it on host copies of arguments that are on `device`, and send its result there."""
    inputs, shape = trees.flatten((args, kwargs), trees.moves_whole)
    given = args, kwargs
    if device is not DummyDevice and any(map(_may_move_in_place, inputs)):
        given = trees.rebuild(shape, with_own_copies(inputs, _may_move_in_place, is_gpu_array))
    host_args, host_kwargs = moved = to_device(given, DummyDevice)
    pairs = _arrays_and_copies(inputs, trees.flatten(moved, trees.moves_whole)[0])
    copies = {id(c): (x, c, _bytes_of(c)) for x, c in pairs if c is not x}
    with DummyDevice:
        result = function(*host_args, **host_kwargs)
    for original, copy, before in copies.values():
        if _bytes_of(copy) != before:
            _overwrite(original, copy, device)
    leaves, shape = trees.flatten([result], trees.moves_whole)
    if any(id(leaf) in copies for leaf in leaves):  # as NumPy returns `out` itself
        own = [copies[id(leaf)][0] if id(leaf) in copies else leaf for leaf in leaves]
        result = trees.rebuild(shape, own)[0]
    return to_device([result], device)[0]


def _may_move_in_place(leaf: Any) -> bool:
    return isinstance(move_leaf.classify(leaf), move_leaf.SelfMover)


def _arrays_and_copies(leaves: list[Any], moved: list[Any]) -> Iterator[tuple[Any, Any]]:
    """Each array that the function may write to, with the host copy that it is given instead."""
    for leaf, copy in zip(leaves, moved, strict=False):
        if isinstance(move_leaf.classify(leaf), Kind):
            yield leaf, copy
        elif holders.moves_itself(leaf):
            inside = dict(holders.contents(copy))
            for path, array in holders.contents(leaf):
                host: Any = inside.get(path)
                if is_gpu_array(array) and is_host_array(host):
                    if (array.shape, array.dtype) == (host.shape, host.dtype):
                        yield array, host


def _bytes_of(array: Any) -> Any:
    if kind_of(array) is SPARSE:
        return array.shape, [part.tobytes() for part in SPARSE.parts(array)]
    return (kind_of(array) or FOREIGN).host_view(array)[0].tobytes()


def _overwrite(array: Any, values: Any, device: Device) -> None:
    if is_gpu_array(array) and array.flags.c_contiguous:
        move_leaf.move(values, device, array)
        return
    with on_gpu(device.id):
        if kind_of(array) is SPARSE:  # its number of entries may have changed, so it is refilled
            attributes = vars(to_device(values, device)).copy()
            vars(array).clear()
            vars(array).update(attributes)
        else:
            array[...] = move_leaf.move(values, device)
