"""Move the arrays in a tree."""

from __future__ import annotations

import traceback
from numbers import Number
from typing import Any

from .. import _backends
from .._core.choice import as_device, existing
from .._core.device import Device, DummyDevice
from .._core.entry import run_under
from .._core.stack import detached, variable
from .._core.thread import on_gpu
from .._data import tree as trees
from .._data.location import HOST, array_types, is_numpy_scalar, locate
from .._errors import InvalidDeviceError, quote, type_name
from . import move


def to_device(tree: Any, device: object = None, *, copy: bool = False) -> Any:
    """`tree` with every array on `device`, which defaults to `get_device()`.

    An array that is already there comes back as the same object, unless `copy`. The copy follows
    the work queued on the source's current stream, and precedes later work on the target's.
    Anything that would stay behind is a `TypeError`, raised before the first copy.

    >>> to_device({"x": numpy.arange(2), "name": "a"}, "cpu")
    {'x': array([0, 1]), 'name': 'a'}
    """
    target = existing(as_device(device))
    leaves, shape = trees.flatten(tree, moves_itself)
    if shape is None and not _is_movable(tree):
        raise TypeError(
            f"Cannot move {type_name(tree)} {quote(tree)}: it is no array, tree or number."
            " Give its class a __to_device__(device) method that returns it moved."
        )
    plan = _plan(leaves, shape, target.id, copy)
    if not plan and not copy:
        _release()
        return tree
    moved: dict[int, Any] = {}
    try:
        for position, source in plan:
            key = id(leaves[position])
            if key not in moved:
                moved[key] = _move(leaves[position], source, target)
        _release()
        return trees.rebuild(shape, [moved.get(id(leaf), leaf) for leaf in leaves])
    except BaseException as error:
        # A handler that retries after running out of memory still holds this traceback.
        moved.clear()
        traceback.clear_frames(error.__traceback__)
        if isinstance(error, MemoryError) and target.id >= 0:
            with on_gpu(target.id) as memory:
                memory.release(wait=True)
        raise


def to_gpu(tree: Any, device: object = None, *, copy: bool = False) -> Any:
    """`to_device` for a GPU. With no device it means `"cuda"`: the nearest GPU."""
    target = as_device("cuda" if device is None else device)
    if target.id < 0:
        raise InvalidDeviceError(
            f"to_gpu() needs a GPU, but {quote(device)} is the CPU. Call to_device() to allow both."
        )
    return to_device(tree, target, copy=copy)


def to_cpu(tree: Any, *, copy: bool = False) -> Any:
    """`to_device` for the CPU. The result is ready to read."""
    return to_device(tree, DummyDevice, copy=copy)


def moves_itself(value: object) -> bool:
    return hasattr(type(value), "__to_device__")


def _is_movable(value: object) -> bool:
    simple = value is None or isinstance(value, Number)
    return simple or moves_itself(value) or locate(value) is not None


def _plan(
    leaves: list[Any], shape: trees.Shape, target: int, copy: bool
) -> list[tuple[int, int | None]]:
    """Each leaf that must move, and from where. None stands for its own `__to_device__`."""
    plan: list[tuple[int, int | None]] = []
    for position, leaf in enumerate(leaves):
        if type(leaf) not in array_types and moves_itself(leaf):
            plan.append((position, None))
            continue
        source = locate(leaf)
        if source is None or (source == target and not copy):
            continue
        if source == HOST and is_numpy_scalar(leaf):
            continue
        if (reason := move.obstacle(leaf, source, target)) is not None:
            raise move.refusal(trees.path_of(shape, position, "tree"), target, reason)
        plan.append((position, source))
    return plan


def _move(leaf: Any, source: int | None, target: Device) -> Any:
    if source is not None:
        return move.copy_to(leaf, source, target.id)
    top = detached(variable.get())
    where = top.target if target.id < 0 else (target.id, top.target[1])
    result = run_under(top, where, leaf.__to_device__, (target,), {})
    if result is None:
        raise TypeError(f"{type_name(leaf)}.__to_device__ returned None. Return the moved object.")
    return result


def _release() -> None:
    # Polling an event on a thread with no context would create one.
    backend = _backends.active
    if not backend.virtual and backend.peek() is not None:
        backend.memory().release()
