"""Helpers for operators that follow their inputs, not the scope."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from .. import _backends
from .._checks import check_callable, import_numpy
from .._core.choice import current
from .._core.device import Device, DummyDevice, from_id
from .._core.resolve import get_device_from_array
from .._data import tree as trees
from .._data.location import is_numpy_scalar, locate
from .._errors import DeviceMismatchError
from .transfer import to_device


def get_array_module(*trees: object) -> Any:
    """Plain `cupy` if the trees hold a GPU array, else plain `numpy`. Scopes play no part.

    >>> get_array_module([numpy.zeros(1)]).__name__
    'numpy'
    """
    if get_device_from_array(*trees) is DummyDevice:
        return import_numpy()
    return _backends.active.memory().module


def check_same_device(*trees: object, **named: object) -> Device:
    """The one device of all arrays in the arguments, or the CPU if there is no array.

    Raises `DeviceMismatchError`, naming each argument and its device. Scalars go with any device.

    >>> check_same_device(x=numpy.zeros(1), scale=2.0)
    <Device cpu>
    """
    return _shared_device(trees, named) or DummyDevice


def _shared_device(args: Iterable[object], kwargs: dict[str, object]) -> Device | None:
    numbered = ((f"argument {position}", tree) for position, tree in enumerate(args))
    found: list[tuple[int, str, trees.Shape, int]] = []
    for name, tree in (*numbered, *kwargs.items()):
        leaves, shape = trees.flatten(tree)
        places = set()
        for position, leaf in enumerate(leaves):
            place = locate(leaf)
            if place is not None and place not in places and not is_numpy_scalar(leaf):
                places.add(place)
                found.append((place, name, shape, position))
    places = {each[0] for each in found}
    if len(places) < 2:
        return from_id(places.pop()) if places else None
    where = ", ".join(
        f"{trees.path_of(shape, position, name)} is on {_backends.label(place)}"
        for place, name, shape, position in found
    )
    target = from_id(next(each[0] for each in found if each[0] >= 0))
    raise DeviceMismatchError(
        f"Arrays must share one device, but {where}. Move them with to_device(x, '{target}')."
    )


def numpy_fallback(function: Callable[..., Any]) -> Callable[..., Any]:
    """Run a NumPy function on host copies, in a CPU scope, and send its arrays back.

    They go to the inputs' device, or to `get_device()` where no input is an array. Writes to an
    argument reach only the copy. Inputs on several devices raise `DeviceMismatchError`.
    """
    check_callable("function", function)
    kinds = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    if any(is_kind(function) for is_kind in kinds):
        raise TypeError("numpy_fallback takes a plain function, not a coroutine or a generator.")

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        device = _shared_device(args, kwargs) or current()
        args, kwargs = to_device((args, kwargs), DummyDevice)
        with DummyDevice:
            result = function(*args, **kwargs)
        return to_device([result], device)[0]

    return call
