"""Helpers for operators that follow their inputs, not the scope."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

from .. import _backends
from .._checks import check_callable, import_numpy
from .._core.choice import current
from .._core.decorators import resumable_type
from .._core.device import Device, DummyDevice
from .._core.resolve import device_of, get_device_from_array
from .._errors import DeviceMismatchError
from .._trees import tree as trees
from .._trees.location import is_numpy_scalar
from .fallback import call_on_host
from .find_kind import kind_of

P = ParamSpec("P")
T = TypeVar("T")


def get_array_module(*trees: object) -> Any:
    """The plain array module for some data. Scopes play no part.

    Parameters
    ----------
    *trees
        Arrays, trees of them, or a `Device`.

    Returns
    -------
    module
        `cupy` if they hold a GPU array or are a GPU, else `numpy`.

    Examples
    --------
    >>> get_array_module([numpy.zeros(1)]).__name__
    'numpy'
    >>> get_array_module(cpu()) is numpy
    True
    """
    names_gpu = any(isinstance(each, Device) and each is not DummyDevice for each in trees)
    if not names_gpu and get_device_from_array(*trees) is DummyDevice:
        return import_numpy()
    return _backends.active.memory().module


def check_same_device(*trees: object, **named: object) -> Device:
    """The one device of all the arrays in the arguments.

    Parameters
    ----------
    *trees, **named
        Arrays of any library, modules, objects with `__to_device__`, or trees of them. Scalars go
        with any device.

    Returns
    -------
    Device
        The CPU if there is no array.

    Raises
    ------
    DeviceMismatchError
        Naming each argument, its device and the fix.
    DeviceUnavailableError
        For an array that is on no one device, as a sharded JAX array or a "meta" tensor is.

    Examples
    --------
    >>> check_same_device(x=numpy.zeros(1), scale=2.0)
    <Device cpu>
    """
    return _shared_device(trees, named) or DummyDevice


def _shared_device(args: Iterable[object], kwargs: dict[str, object]) -> Device | None:
    numbered = ((f"argument {position}", tree) for position, tree in enumerate(args))
    found: list[tuple[Device, str, trees.Shape, int, Any]] = []
    for name, tree in (*numbered, *kwargs.items()):
        leaves, shape = trees.look_inside(tree)
        for position, leaf in enumerate(leaves):
            if (device := device_of(leaf)) is not None and not is_numpy_scalar(leaf):
                found.append((device, name, shape, position, leaf))
    devices = {each[0] for each in found}
    if len(devices) < 2:
        return devices.pop() if devices else None
    target = next(each[0] for each in found if each[0] is not DummyDevice)
    locations: dict[object, str] = {}
    fix = None
    for device, name, shape, position, leaf in found:
        if (name, device) not in locations:
            path = trees.path_of(shape, position, name)
            locations[name, device] = f"{path} is on {_backends.label(device.id)}"
        kind = kind_of(leaf)
        if not fix and kind and device != target and (reason := kind.obstacle(leaf, target)):
            fix = f"to_device cannot move {trees.path_of(shape, position, name)}: {reason}"
    raise DeviceMismatchError(
        f"Arrays must share one device, but {', '.join(locations.values())}. "
        + (fix or f"Move them with to_device(x, '{target}').")
    )


def numpy_fallback(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a NumPy function, so that it runs on host copies, in a CPU scope.

    Parameters
    ----------
    function : callable
        What it writes to an argument, such as `out=`, is copied back to that argument.

    Returns
    -------
    callable
        Its arrays go to the inputs' device, or to `get_device()` where no input is an array.

    Raises
    ------
    TypeError
        If `function` is a coroutine or a generator.
    DeviceMismatchError
        At a call whose inputs are on several devices.
    """
    check_callable("function", function)
    if resumable_type(function) is not None:
        raise TypeError("numpy_fallback takes a plain function, not a coroutine or a generator.")

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        device = _shared_device(args, kwargs) or current()
        return call_on_host(function, args, kwargs, device)

    return call
