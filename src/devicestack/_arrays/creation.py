"""The functions of `xp` that take `device=`."""

from __future__ import annotations

from typing import Any

from .. import _backends
from .._checks import import_numpy
from .._core.choice import current
from .._core.device import Device, DummyDevice
from .._core.resolve import device_of
from .._core.thread import on_gpu
from .._trees.location import order_of
from .find_kind import is_gpu_array, is_host_array
from .kind import native
from .modules import run
from .transfer import to_device


def _like(target: Device | None, path: str, model: Any, args: Any, kwargs: Any) -> Any:
    source = device_of(model)
    target = target or source or current()
    ours = is_gpu_array(model) or is_host_array(model)
    if source != target or not ours:
        # The libraries want a model on their own device. Its contents do not matter.
        model = model if ours else run(source or DummyDevice, "asarray", (model,), {})
        dtype = kwargs.get("dtype") or native(model.dtype)
        model = run(target, "empty", (model.shape, dtype, order_of(model)), {})
    return run(target, path, (model, *args), kwargs)


def _convert(target: Device | None, path: str, data: Any, args: Any, kwargs: Any) -> Any:
    target, source = target or current(), device_of(data)
    if source is None and target is DummyDevice and _holds_gpu_array(data):
        data = to_device(data, target)
    elif source is not None and source != target:
        if kwargs.get("copy") is False:
            raise ValueError(
                f"copy=False is impossible: the array is on {_backends.label(source.id)} and is"
                f" wanted on {_backends.label(target.id)}. Leave copy unset."
            )
        if source is DummyDevice:
            data = import_numpy().asarray(data, args[0] if args else kwargs.get("dtype"))
        elif not is_gpu_array(data):
            # CuPy reads another library's array in place.
            data = run(source, "asarray", (data,), {})
        data = to_device(data, target)
        kwargs.pop("copy", None)
        path = "asarray" if path == "array" and len(args) < 2 and not kwargs else path
    return run(target, path, (data, *args), kwargs)


def _holds_gpu_array(data: Any) -> bool:
    while isinstance(data, (list, tuple)) and data:
        data = data[0]
    return device_of(data) not in (None, DummyDevice)


def _from_dlpack(target: Device | None, path: str, data: Any, args: Any, kwargs: Any) -> Any:
    source, target = device_of(data), target or current()
    if not is_gpu_array(data):
        data = run(source or DummyDevice, path, (data, *args), {})
    if source == target:
        return to_device(data, target, copy=bool(kwargs.get("copy")))
    return _convert(target, "asarray", data, (), kwargs)


def _astype(target: Device | None, path: str, array: Any, args: Any, kwargs: Any) -> Any:
    target = target or device_of(array) or DummyDevice
    array = to_device(array, target)
    if target is DummyDevice:
        return array.astype(*args, **kwargs)
    with on_gpu(target.id):
        return array.astype(*args, **kwargs)


CREATING = frozenset(
    ("arange", "empty", "eye", "full", "identity", "linspace", "ones", "zeros")
) | frozenset(("fft.fftfreq", "fft.rfftfreq"))

# These take `device=` too, but start from an array that may be on another device.
FROM_ARRAY = {
    **dict.fromkeys(("empty_like", "full_like", "ones_like", "zeros_like"), _like),
    **dict.fromkeys(("array", "asarray", "asanyarray"), _convert),
    **dict.fromkeys(("ascontiguousarray", "asfortranarray"), _convert),
    "from_dlpack": _from_dlpack,
    "astype": _astype,
}
