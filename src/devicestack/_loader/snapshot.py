"""Copy an iterable's item as it is yielded, because the iterable may refill its buffers."""

from __future__ import annotations

import array
import copy
from collections import deque
from typing import Any

from .._arrays import move
from .._checks import import_numpy
from .._core.device import Device, DummyDevice
from .._core.resolve import device_of
from .._data import tree as trees
from .split import PLAIN


def snapshot(item: Any, gpus: set[Device]) -> Any:
    """Adds to `gpus` each one on whose current stream it has queued a copy."""
    if type(item) in PLAIN:
        return item
    try:
        leaves, shape = trees.flatten(item)
    except ValueError:  # it has a cycle, and only a transform can make a batch of it
        return item
    copies = [_copy(leaf, gpus) for leaf in leaves]
    try:
        return trees.rebuild(shape, copies)
    except TypeError:  # a container that cannot be built again, such as an open file's
        return item


def _copy(leaf: Any, gpus: set[Device], look_inside: bool = True) -> Any:
    if type(leaf) in PLAIN:
        return leaf
    if move.is_gpu_array(leaf):
        gpus.add(device := device_of(leaf) or DummyDevice)
        return move.move(leaf, device)
    if isinstance(leaf, (bytearray, array.array, set)):
        return copy.copy(leaf)
    if isinstance(leaf, memoryview):
        return import_numpy().array(leaf).data
    if isinstance(leaf, deque):
        return deque(snapshot(list(leaf), gpus), leaf.maxlen)
    if move.is_host_array(leaf):
        return leaf.copy(order="K")
    if _is_array(leaf):
        duplicate = getattr(leaf, "clone", None) or getattr(leaf, "copy", None)
        return leaf if duplicate is None else duplicate()
    # Any other object is copied only where it holds arrays, and no resource.
    held = getattr(leaf, "__dict__", {}) if look_inside and not hasattr(leaf, "__del__") else {}
    if isinstance(leaf, type) or not any(map(_is_array, held.values())):
        return leaf
    new = copy.copy(leaf)
    if new is not leaf:
        vars(new).update({name: _copy(value, gpus, False) for name, value in held.items()})
    return new


def _is_array(value: Any) -> bool:
    return (
        hasattr(type(value), "__array__")
        or hasattr(type(value), "tocsr")
        or move.is_gpu_array(value)
    )
