"""The facts about this process that a bug report needs."""

from __future__ import annotations

import importlib
import os
import platform
from typing import Any

from .. import __version__, _backends
from .._backends.cuda import diagnosis, nvml, visibility
from .._core.device import DummyDevice, from_id
from .._core.resolve import get_default_device
from .._errors import DeviceUnavailableError
from .._hardware import gpus as hardware
from .._hardware import launcher


def describe() -> dict[str, Any]:
    try:
        hardware.check_cuda_available()
        reason = None
    except DeviceUnavailableError as error:
        reason = str(error)
    devices = [DummyDevice, *map(from_id, range(hardware.num_gpus()))]
    return {
        "versions": _versions(),
        "virtual": _backends.active.virtual,
        "cuda_visible_devices": os.environ.get(visibility.VARIABLE),
        "launcher": _launcher(),
        "default": str(get_default_device()),
        "devices": [{"device": str(d), **hardware.device_info(d)._asdict()} for d in devices],
        "no_gpu_reason": reason,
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
    complete = found.rank in os.environ and found.size in os.environ
    rank, size = launcher.rank_and_size() if complete else (None, None)
    return {"name": found.name, "local_rank": launcher.local_rank()[0], "rank": rank, "size": size}
