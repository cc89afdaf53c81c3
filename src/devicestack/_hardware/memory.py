"""How much room the GPUs have, as other processes leave them."""

from __future__ import annotations

import math
from typing import NamedTuple

from .. import _backends
from .._argument_types import DeviceLike, DevicesLike
from .._checks import check_integer
from .._core.choice import as_device, existing
from .._core.device import Device, DummyDevice, gpu
from .._errors import DeviceUnavailableError, InvalidDeviceError
from .device_lists import device_list


class MemoryInfo(NamedTuple):
    """What `memory_info` returns, in bytes."""

    free: int
    total: int


MemoryInfo.__module__ = "devicestack"


def memory_info(spec: DeviceLike = "cuda") -> MemoryInfo:
    """A GPU's free and total memory. It asks NVML, and starts CUDA, but creates no context.

    Parameters
    ----------
    spec : DeviceLike, optional
        By default, the nearest GPU.

    Returns
    -------
    MemoryInfo
        `free` and `total`, in bytes. Blocks in CuPy's pool count as used.

    Raises
    ------
    DeviceUnavailableError
        If the GPU is missing, or NVML is missing or cannot answer for it, as under MIG.
    InvalidDeviceError
        For the CPU.

    Examples
    --------
    >>> with virtual_gpus(1, memory=1000):
    ...     memory_info(0)
    MemoryInfo(free=1000, total=1000)
    """
    return _ask([existing(as_device(spec))])[0]


def emptiest_gpu(devices: DevicesLike | None = None, *, min_free: float = 0) -> Device:
    """The GPU with most free memory. It starts CUDA, but creates no context, and reserves nothing.

    Parameters
    ----------
    devices : list of DeviceLike, or str, optional
        Those to choose from. By default, all.
    min_free : int or float
        The bytes that it must have free, such as `8e9`.

    Returns
    -------
    Device
        On a tie, the one with the lowest id.

    Raises
    ------
    DeviceUnavailableError
        If none has `min_free` bytes (it lists what each has), or NVML is missing or cannot answer,
        as under MIG.

    Examples
    --------
    >>> with virtual_gpus(2, memory=[1000, 2000]):
    ...     emptiest_gpu().id
    1
    """
    whole = int(min_free) if isinstance(min_free, float) and math.isfinite(min_free) else min_free
    wanted = check_integer("min_free", whole, 0)
    if devices is None:
        existing(gpu(0))
    gpus = sorted(set(device_list("all" if devices is None else devices)), key=int)
    free = [each.free for each in _ask(gpus)]
    if max(free) < wanted:
        pairs = zip(gpus, free, strict=True)
        found = ", ".join(f"{_backends.label(each.id)} has {size:,}" for each, size in pairs)
        raise DeviceUnavailableError(
            f"No GPU has {wanted:,} bytes free: {found}. Wait for one, or lower min_free."
        )
    return gpus[free.index(max(free))]


def _ask(gpus: list[Device]) -> list[MemoryInfo]:
    if DummyDevice in gpus:
        raise InvalidDeviceError("Free memory is known for GPUs only, not the CPU. Name a GPU.")
    return [MemoryInfo(*each) for each in _backends.active.free_memory([g.id for g in gpus])]
