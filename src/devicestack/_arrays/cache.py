"""`cache_per_device`."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, cast

from .. import _backends
from .._backends.virtual.devices import VirtualBackend
from .._checks import check_callable
from .._core.choice import current
from .._core.decorators import resumable_type
from .._core.device import Device, from_id
from .._core.handoff import finish
from .._core.stack import variable
from .._errors import DeviceError, type_name
from .._trees import holders
from .._trees import tree as trees
from .find_kind import kind_of

T_co = TypeVar("T_co", covariant=True)

_get = variable.get


class Cached(Protocol[T_co]):
    """What a type checker sees. It does not check the arguments, so that a method works too."""

    def __call__(self, *args: Any, **kwargs: Any) -> T_co: ...

    def cache_clear(self) -> None: ...


def cache_per_device(function: Callable[..., T_co]) -> Cached[T_co]:
    """Remember a function's result for each device in force and each set of arguments.

    A result is made once, in a scope for `get_device()`, even if several threads ask at once. That
    first call waits for the GPU work that it queued, so the result is safe to read on any stream.
    CUDA forbids that wait in a graph capture, so make the call before one. An exception is not
    remembered. Nothing is kept across a fork, or the end of virtual GPUs.

    Parameters
    ----------
    function : callable
        Its arguments are told apart as by `functools.lru_cache(typed=True)`. Every caller gets the
        same object, so none should write to it.

    Returns
    -------
    callable
        Its `cache_clear()` forgets every device's results, once their GPUs' queued work has ended.

    Raises
    ------
    TypeError
        If `function` is a coroutine or a generator, and at a call with an unhashable argument.

    Examples
    --------
    >>> @cache_per_device
    ... def window(size):
    ...     return xp.hanning(size)
    >>> with virtual_gpus(2), device(1):
    ...     window(8) is window(8), window(8).device.id
    (True, 1)
    """
    check_callable("function", function)
    if resumable_type(function) is not None:
        raise TypeError(
            "cache_per_device takes a plain function, because a coroutine or a generator can be"
            " used only once."
        )
    real = _Results(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        results = _virtual_results(real) if _backends.active.virtual else real
        if (device := _get().device) is None:
            device = current()
        look_up = results.look_ups.get(device.id) or results.add_device(device.id)
        try:
            return look_up(*args, **kwargs) if kwargs else look_up(*args)
        except TypeError:
            _check_hashable(function, args, kwargs)
            raise

    def cache_clear() -> None:
        for results in list(_all_results):
            if results is real or results.real is real:
                results.clear()

    vars(call)["cache_clear"] = cache_clear
    return cast("Cached[T_co]", call)


class _Results:
    """What one function has returned, on the real devices or under one set of virtual GPUs."""

    def __init__(self, function: Callable[..., Any], real: _Results | None = None) -> None:
        self.function = function
        self.real = real
        self.look_ups: dict[int, Callable[..., Any]] = {}  # by the device's id
        _all_results.add(self)

    def add_device(self, id: int) -> Callable[..., Any]:
        # `lru_cache` finds a result quickly, but lets racing threads each call what it wraps.
        look_up = functools.lru_cache(None, typed=True)(_making_once(self.function, from_id(id)))
        return self.look_ups.setdefault(id, look_up)

    def clear(self) -> None:
        """A call that is under way then stores its result where nobody will look."""
        dropped, self.look_ups = self.look_ups, {}
        # CuPy reuses a freed block at once, though another stream may still have to read it.
        if self.real is None and not _backends.active.virtual:
            for id in list(dropped):
                from_id(id).synchronize()


def _making_once(function: Callable[..., Any], device: Device) -> Callable[..., Any]:
    """`function`, called on `device` just once for each set of arguments."""
    made: dict[object, Any] = {}
    # Each result that is being made has a lock of its own, so that no other waits for it.
    locks: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()
    guard = threading.RLock()

    def make(*args: Any, **kwargs: Any) -> Any:
        key = args, *kwargs.items(), *map(type, (*args, *kwargs.values()))
        with guard:
            lock = locks.setdefault(key, threading.RLock())
        with lock:
            if key not in made:
                with device:  # the thread may be in a raw `cupy.cuda.Device` for another GPU
                    result = function(*args, **kwargs)
                    _finish(result, device.id)
                made[key] = result
            return made[key]

    return make


def _finish(result: object, id: int) -> None:
    """Wait for the work behind a result. PyTorch and JAX may have used streams of their own."""
    if id >= 0:
        finish(id)
        torch = sys.modules.get("torch")  # the result may hide a tensor in any object
        if torch is not None and not _backends.active.virtual and torch.cuda.is_initialized():
            torch.cuda.current_stream(id).synchronize()
    with contextlib.suppress(ValueError):  # it is no tree
        for leaf in trees.look_inside(result)[0]:
            with contextlib.suppress(DeviceError):  # it is on a device that has no backend
                if holders.is_array(leaf) and (kind := kind_of(leaf)) is not None:
                    kind.finish(leaf)


def _virtual_results(real: _Results) -> _Results:
    """Virtual GPUs hold their own results, which therefore end with them."""
    caches = cast(VirtualBackend, _backends.active).caches
    results: _Results = caches.get(real) or caches.setdefault(real, _Results(real.function, real))
    return results


def _check_hashable(function: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    for name, value in (*enumerate(args), *kwargs.items()):
        try:
            hash(value)
        except TypeError:
            raise TypeError(
                f"{getattr(function, '__name__', 'This function')} is cached by its arguments, but"
                f" argument {name!r}, a {type_name(value)}, is unhashable. Pass numbers, text or"
                " tuples: an array's shape and dtype, say, in place of the array."
            ) from None


def _forget_after_fork() -> None:
    for results in list(_all_results):
        if _backends.cuda.forked:  # freeing a plan or a stream would call the CUDA that was lost
            _parents_results.append(results.look_ups)
        results.look_ups = {}


_all_results: weakref.WeakSet[_Results] = weakref.WeakSet()
_parents_results: list[object] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
