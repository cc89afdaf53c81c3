"""What GPUs there are, and which of them is this process's."""

from __future__ import annotations

import os
import warnings
from typing import NamedTuple, SupportsIndex

from .. import _backends
from .._argument_types import DeviceLike
from .._core.choice import as_device
from .._core.device import Device, DummyDevice, from_id, gpu
from .._errors import DeviceUnavailableError
from . import launcher


class DeviceInfo(NamedTuple):
    """What `device_info` returns. Memory is in bytes; None means unknown or not applicable."""

    name: str
    compute_capability: tuple[int, int] | None
    total_memory: int | None


DeviceInfo.__module__ = "devicestack"


def num_gpus() -> int:
    """Count the usable GPUs. Where NVML can answer, it does not start CUDA, so a fork stays safe.

    CUDA itself counts, and so starts, where NVML is missing or fails, under MIG or MPS, with both
    numbers and UUIDs in `CUDA_VISIBLE_DEVICES`, and once CUDA has refused to start.

    Returns
    -------
    int
        0 without a driver or a GPU. Without CuPy, PyTorch's GPUs count after `steer("torch")`.
    """
    return _backends.count_for_choice()


def is_available() -> bool:
    """Whether a GPU is usable. `check_cuda_available` gives the reason when none is."""
    return num_gpus() > 0


def check_cuda_available() -> None:
    """Insist on a usable GPU.

    Raises
    ------
    DeviceUnavailableError
        With the reason why there is none, and the fix.
    """
    _backends.check_for_choice(0)


def try_gpu(i: SupportsIndex = 0) -> Device:
    """A GPU if it is usable, else the CPU. Where GPUs are present but unusable, it warns once.

    With neither CuPy nor NVML it cannot see any GPU, and does not warn. To insist on a GPU, call
    `check_cuda_available`.

    Parameters
    ----------
    i : int

    Raises
    ------
    TypeError, InvalidDeviceError
        If `i` is no integer, or is negative.
    """
    device = gpu(i)
    return device if device.id < _backends.count_or_warn() else DummyDevice


def try_all_gpus() -> list[Device]:
    """Every usable GPU, else the CPU alone. It warns as `try_gpu` does."""
    return [from_id(i) for i in range(_backends.count_or_warn())] or [DummyDevice]


def current_gpu() -> Device:
    """The GPU that CUDA really has in this thread, whatever the scopes say. It starts CUDA.

    Raises
    ------
    DeviceUnavailableError
        If no GPU is usable.
    """
    return from_id(_backends.active.current())


def device_info(spec: DeviceLike = None) -> DeviceInfo:
    """Describe a device. A GPU starts CUDA, but gets no context.

    Parameters
    ----------
    spec : DeviceLike, optional
        By default, `get_device()`.

    Returns
    -------
    DeviceInfo
        Its `name`, `compute_capability` and `total_memory`.

    Raises
    ------
    DeviceUnavailableError
        If the GPU is missing.
    """
    device = as_device(spec)
    if device is not DummyDevice:
        return DeviceInfo(*_backends.active.info(device.id))
    try:
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError, OSError):
        return DeviceInfo("CPU", None, None)
    return DeviceInfo("CPU", None, memory)


def local_device(share: bool = False) -> Device:
    """The GPU for this process's local rank, under torchrun, MPI, Slurm and their like.

    Parameters
    ----------
    share : bool
        Let ranks past the last GPU wrap round.

    Returns
    -------
    Device
        One visible GPU serves any rank, and a machine with none gives the CPU.

    Raises
    ------
    DeviceUnavailableError
        For a rank past the last of several GPUs, or GPUs that are present but unusable.

    Warns
    -----
    RuntimeWarning
        If there are several ranks and several GPUs, but no local rank.
    """
    rank, variable = launcher.local_rank()
    count = _backends.count_or_explain()
    if not count:
        return DummyDevice
    if count > 1 and (sign := launcher.unknown_local_rank()):
        warnings.warn(
            f"{sign} suggests several ranks, but the launcher gave no local rank, so each one on"
            " this host takes GPU 0. Set LOCAL_RANK for each process, or call claim_gpu().",
            RuntimeWarning,
            stacklevel=2,
        )
    if 1 < count <= rank and not share:
        raise DeviceUnavailableError(
            f"{variable}={rank}, but the last of this process's {count} GPUs is"
            f" {_backends.label(count - 1)}. Start at most {count} ranks on each host, or call"
            " local_device(share=True)."
        )
    return from_id(rank % count)
