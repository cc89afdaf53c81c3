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


def describe() -> dict[str, Any]:
    try:
        if hardware.is_available():
            hardware.current_gpu()  # CUDA may refuse to start, although NVML lists GPUs
        hardware.check_cuda_available()
        reason = None
    except DeviceUnavailableError as error:
        reason = str(error)
    devices = [DummyDevice, *map(from_id, range(hardware.num_gpus()))]
    claims = claimants()
    return {
        "versions": _versions(),
        "virtual": _backends.active.virtual,
        "cuda_visible_devices": os.environ.get(visibility.VARIABLE),
        "launcher": _launcher(),
        "default": str(get_default_device()),
        "devices": [_device(each, claims) for each in devices],
        "no_gpu_reason": reason,
    }


def _device(device: Device, claims: list[list[int]] | None) -> dict[str, Any]:
    try:
        free = None if device is DummyDevice else memory_info(device).free
    except DeviceUnavailableError:
        free = None
    return {
        "device": str(device),
        **hardware.device_info(device)._asdict(),
        "free_memory": free,
        "claimed_by": None if claims is None or device is DummyDevice else claims[device.id],
    }


def _versions() -> dict[str, str | None]:
    found = {"devicestack": __version__, "Python": platform.python_version(), "NumPy": None}
    try:
        found["NumPy"] = importlib.import_module("numpy").__version__
    except ImportError:
        pass
    if _backends.active.virtual:
        return found
    cuda, inventory = _backends.cuda, nvml.inventory()
    found["CuPy"] = cuda.cupy.__version__ if cuda.load() else None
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
