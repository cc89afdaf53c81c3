"""Work across several devices."""

from __future__ import annotations

import contextvars
import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from . import _backends
from ._arrays.transfer import to_device
from ._checks import as_integer, check_callable, import_numpy
from ._core.carry import Handoff
from ._core.choice import existing
from ._core.device import Device
from ._data.location import locate
from ._errors import quote, type_name
from ._hardware.gpus import device_list
from ._threads.starting import bare

T = TypeVar("T")


def split_points(size: int, parts: int) -> list[slice]:
    """As `numpy.array_split` cuts: the first parts are the longer ones."""
    each, extra = divmod(size, parts)
    ends = [part * each + min(part, extra) for part in range(parts + 1)]
    return [slice(ends[part], ends[part + 1]) for part in range(parts)]


def split_and_load(
    array: Any, devices: Iterable[object], axis: int = 0, even_split: bool = True
) -> list[Any]:
    """Cut `array` along `axis`, and put one slice on each device.

    An uneven split is a `ValueError`, or with `even_split=False` follows `numpy.array_split`.

    >>> split_and_load(numpy.arange(4), ["cpu", "cpu"])
    [array([0, 1]), array([2, 3])]
    """
    targets = device_list(devices)
    if isinstance(array, (list, tuple)):
        array = import_numpy().asarray(array)
    if locate(array) is None or not hasattr(array, "shape"):
        raise TypeError(f"array must be an array, not {type_name(array)} {quote(array)}")
    if as_integer(axis) is None:
        raise TypeError(f"axis must be an integer, not {type_name(axis)} {quote(axis)}")
    dimensions = len(array.shape)
    if not -dimensions <= axis < dimensions:
        raise ValueError(f"axis={axis} is out of range for an array of shape {array.shape}")
    size = array.shape[axis]
    if even_split and size % len(targets):
        raise ValueError(
            f"Axis {axis} of length {size} does not split evenly over {len(targets)} devices."
            f" Use a multiple of {len(targets)}, or pass even_split=False."
        )
    lead = (slice(None),) * (axis % dimensions)
    parts = split_points(size, len(targets))
    return [to_device(array[(*lead, p)], t) for p, t in zip(parts, targets, strict=True)]


def map_devices(
    fn: Callable[..., T], devices: Iterable[object], *per_device_args: Iterable[Any]
) -> list[T]:
    """Call `fn` once for each device, side by side, each call in its device's scope.

    Call `i` gets item `i` of each further argument. Its GPU work follows what the caller had
    queued, and has ended when the results come back, in order. Failures come as one
    `ExceptionGroup`, after every call has ended.

    >>> map_devices(lambda n: (n, get_device()), ["cpu"], [7])
    [(7, <Device cpu>)]
    """
    check_callable("fn", fn)
    targets = device_list(devices)
    columns = [list(each) for each in per_device_args]
    for position, column in enumerate(columns):
        if len(column) != len(targets):
            raise ValueError(
                f"per_device_args[{position}] has {len(column)} items for {len(targets)} devices."
                " Pass one item for each device."
            )
    for target in targets:
        existing(target)
    handoff = Handoff(contextvars.copy_context(), beside=True)
    calls = [
        _Call(handoff, functools.partial(fn, *[column[row] for column in columns]), target)
        for row, target in enumerate(targets)
    ]
    started = []
    try:
        for call in calls:
            bare(call.start)
            started.append(call)
    finally:
        for call in started:
            call.join()
    errors = [call.error for call in calls if call.error is not None]
    if errors:
        raise BaseExceptionGroup(f"{len(errors)} of {len(calls)} devices failed", errors)
    return [call.result for call in calls]


class _Call(threading.Thread):
    def __init__(self, handoff: Handoff, work: Callable[[], Any], device: Device) -> None:
        super().__init__(name=f"devicestack-map-{device}", daemon=True)
        self.result: Any = None
        self.error: BaseException | None = None
        self._handoff, self._work, self._device = handoff, work, device

    def run(self) -> None:
        try:
            self.result = self._handoff.run(self._work, self._device)
        except BaseException as error:
            error.add_note(f"raised by map_devices on {_backends.label(self._device.id)}")
            self.error = error
