"""`map_devices`: one call on each device, side by side."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
import threading
import traceback
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from .. import _array_libraries, _backends
from .._argument_types import DevicesLike
from .._checks import check_callable
from .._core import background
from .._core.device import Device
from .._core.handoff import Handoff
from .._errors import quote, type_name
from .._hardware.device_lists import device_list

T = TypeVar("T")

_SLICE = 0.1  # a Ctrl-C that comes just as a wait begins does not end it, so no wait is long


def map_devices(
    fn: Callable[..., T], devices: DevicesLike, *per_device_args: Iterable[Any]
) -> list[T]:
    """Call `fn` once for each device, side by side, each call in its device's scope.

    The threads are kept for later calls, because CuPy caches plans and handles by thread. Each
    call runs under the caller's PyTorch modes (gradients, inference and autocast), and leaves no
    mode, default device or current stream to the next.

    Parameters
    ----------
    fn : callable
        Its GPU work follows what the caller had queued.
    devices : list of DeviceLike, or str
    *per_device_args : list
        Call `i` gets item `i` of each.

    Returns
    -------
    list
        The results, in order. Their GPU work has ended. On free-threaded Python, the thread that
        made a result frees it, up to 0.1 s after you drop it.

    Raises
    ------
    ExceptionGroup
        Of every failure, after every call has ended.
    TypeError, ValueError
        If an argument does not have one item for each device.

    Examples
    --------
    >>> map_devices(lambda n: (n, get_device()), ["cpu"], [7])
    [(7, <Device cpu>)]
    """
    check_callable("fn", fn)
    targets = device_list(devices)
    columns = [_column(at, each, len(targets)) for at, each in enumerate(per_device_args)]
    handoff = Handoff(contextvars.copy_context(), beside=True)
    modes = [capture() for capture in _array_libraries.offered("thread_state")]
    # Only this function holds these, so that a traceback cannot tie their arrays into a cycle.
    results: dict[int, T] = {}
    errors: dict[int, BaseException] = {}
    ended = threading.Semaphore(0)

    def call_in_modes(row: int) -> T:
        with contextlib.ExitStack() as in_force:
            for mode in modes:
                in_force.enter_context(mode())
            return fn(*[column[row] for column in columns])

    def call(row: int, device: Device) -> None:
        try:
            try:
                results[row] = handoff.run(functools.partial(call_in_modes, row), device)
            finally:
                _forget_thread_state()
        except BaseException as error:
            error.add_note(f"raised by map_devices on {_backends.label(device.id)}")
            if isinstance(error, MemoryError):  # a handler that retries still holds it
                traceback.clear_frames(error.__traceback__)
            errors[row] = error

    try:
        # No call waits for a busy thread, so calls can nest. After a Ctrl-C they run on unwatched.
        for row, device in enumerate(targets):
            work = functools.partial(call, row, device)
            background.run(f"map_devices-{device}", work, then=ended.release, idle_seconds=math.inf)
        for _ in targets:
            while not ended.acquire(timeout=_SLICE):
                pass
        if errors:
            message = f"{len(errors)} of {len(targets)} devices failed"
            raise BaseExceptionGroup(message, [errors[row] for row in sorted(errors)])
        return [results[row] for row in range(len(targets))]
    finally:
        results.clear()
        errors.clear()


def _forget_thread_state() -> None:
    """Undo what a call has set on its thread, which the next call will use."""
    for forget in _array_libraries.offered("forget_thread_state"):
        forget()
    backend = _backends.active
    if backend.has_context() and (streams := backend.streams()) is not None:
        streams.forget_use()


def _column(position: int, items: Any, count: int) -> list[Any]:
    name, fix = f"per_device_args[{position}]", "Pass one item for each device."
    try:
        iterator = iter(items)
    except TypeError:
        raise TypeError(f"{name} is {type_name(items)} {quote(items)}, no list. {fix}") from None
    if len(column := list(iterator)) != count:
        raise ValueError(f"{name} has {len(column)} items for {count} devices. {fix}")
    return column
