"""The facts about this process that a bug report needs."""

from __future__ import annotations

import importlib
import os
import platform
from typing import Any

from .. import __version__, _backends
from .._backends.cuda import diagnosis, nvml, visibility
from .._core.device import Device, DummyDevice, from_id
from .._core.resolve import get_default_device
from .._errors import DeviceUnavailableError, InvalidDeviceError
from .._hardware import gpus as hardware
from .._hardware import launcher
from .._hardware.claims import claimants
from .._hardware.memory import memory_info
from .libraries import Library


def describe(libraries: list[Library]) -> dict[str, Any]:
    """Describe the machine. Where it has a GPU, this probes the libraries."""
    backend = _backends.active
    try:
        if backend.count():
            backend.current()  # CUDA may refuse to start, although NVML lists GPUs
        backend.check(0)
        reason = None
    except DeviceUnavailableError as error:
        reason = str(error)
    devices = [DummyDevice, *map(from_id, range(backend.count()))]
    for library in libraries if reason is None else ():
        library.probe()
    claims = claimants()
    return {
        "versions": _versions(libraries),
        "virtual": _backends.active.virtual,
        "cuda_visible_devices": os.environ.get(visibility.VARIABLE),
        "launcher": _launcher(),
        "default": str(get_default_device()),
        "devices": [_device(each, claims, libraries) for each in devices],
        "no_gpu_reason": reason,
        "without_gpu": {each.name: each.reason for each in libraries if each.reason},
    }


def _device(
    device: Device, claims: list[list[int]] | None, libraries: list[Library]
) -> dict[str, Any]:
    try:
        free = None if device is DummyDevice else memory_info(device).free
    except DeviceUnavailableError:
        free = None
    return {
        "device": str(device),
        **hardware.device_info(device)._asdict(),
        "free_memory": free,
        "claimed_by": None if claims is None or device is DummyDevice else claims[device.id],
        "usable_by": [each.name for each in libraries if device.id in each.gpus],
    }


def _versions(libraries: list[Library]) -> dict[str, str | None]:
    found = {"devicestack": __version__, "Python": platform.python_version(), "NumPy": None}
    try:
        found["NumPy"] = importlib.import_module("numpy").__version__
    except ImportError:
        pass
    if _backends.active.virtual:
        return found
    cuda, inventory = _backends.cuda, nvml.inventory()
    found |= {each.name: each.version() for each in libraries}
    supported = cuda.versions()[0] if cuda.load() else inventory and inventory.cuda
    words = [inventory and inventory.driver, supported and f"(CUDA {diagnosis.version(supported)})"]
    found["driver"] = " ".join(word for word in words if word) or None
    return found


def _launcher() -> dict[str, Any] | None:
    found = launcher.detect()
    if found is None:
        return None
    try:
        rank, size = launcher.rank_and_size()
    except InvalidDeviceError:
        has_both = found.rank in os.environ and found.size in os.environ
        if has_both and not launcher.in_batch_script(found):
            raise
        rank = size = None  # type: ignore[assignment]
    local, variable = launcher.local_rank()
    return {"name": found.name, "local_rank": variable and local, "rank": rank, "size": size}
