"""Find a name of `xp`, such as "fft.rfft" or "scipy.ndimage.zoom", in one device's libraries."""

from __future__ import annotations

import importlib
from typing import Any

from .. import _backends
from .._checks import import_numpy
from .._core.device import Device, DummyDevice
from .._core.thread import on_gpu


def find(device: Device, path: str) -> Any:
    """Look `path` up without starting CUDA. A name that is missing is an `AttributeError`."""
    names = path.split(".") if path else []
    if names[:1] == ["scipy"]:
        found, names = _scipy(device), names[1:]
    else:
        found = import_numpy() if device.id < 0 else _backends.active.memory().module
    try:
        for name in names:
            found = _member(found, name) if in_scipy(path) else getattr(found, name)
    except AttributeError:
        if device is DummyDevice or not _host_has(path):
            raise
        raise AttributeError(
            f"CuPy has no {path}, so xp.{path} cannot run on {_backends.label(device.id)}."
            " To run a function on host copies of its arguments, wrap it with numpy_fallback."
            " Take a name that needs no array, such as errstate, from NumPy or SciPy itself."
        ) from None
    return found


def run(device: Device, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if device.id < 0:
        return find(device, path)(*args, **kwargs)
    with on_gpu(device.id):
        return find(device, path)(*args, **kwargs)


def in_scipy(path: str) -> bool:
    return path.startswith("scipy.")


def _scipy(device: Device) -> Any:
    if device is not DummyDevice and not _backends.active.virtual:
        find(device, "")  # this says why, if CuPy cannot be imported
        from .._backends.cuda.scipy import module

        return module
    try:
        scipy = importlib.import_module("scipy")
    except ModuleNotFoundError as error:
        if error.name != "scipy":
            raise
        message = "xp.scipy needs SciPy on this device. Install it with `pip install scipy`."
        raise ModuleNotFoundError(message, name="scipy") from None
    if device is DummyDevice:
        return scipy
    from .._backends.virtual.scipy import module as virtual_scipy

    return virtual_scipy


def _member(parent: Any, name: str) -> Any:
    """An attribute, or a subpackage that nobody has imported yet."""
    if not hasattr(parent, name) and hasattr(parent, "__path__"):
        subpackage = f"{parent.__name__}.{name}"
        try:
            return importlib.import_module(subpackage)
        except ModuleNotFoundError as error:
            if error.name != subpackage:
                raise
    return getattr(parent, name)


def _host_has(path: str) -> bool:
    try:
        find(DummyDevice, path)
    except (AttributeError, ModuleNotFoundError):
        return False
    return True
