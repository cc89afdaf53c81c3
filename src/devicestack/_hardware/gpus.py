"""What hardware there is, and which part of it is this process's."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import NamedTuple

from .. import _backends
from .._checks import check_integer
from .._core.choice import as_device, existing
from .._core.device import Device, DummyDevice, from_id, gpu
from .._errors import DeviceUnavailableError, quote, type_name
from . import launcher


class DeviceInfo(NamedTuple):
    """What `device_info` returns. Memory is in bytes; None means unknown or not applicable."""

    name: str
    compute_capability: tuple[int, int] | None
    total_memory: int | None


DeviceInfo.__module__ = "devicestack"


def num_gpus() -> int:
    """The number of usable GPUs: 0 without CuPy, a driver or a GPU.

    Where NVML can answer, it does not start CUDA, so a later fork is safe.
    """
    return _backends.active.count()


def is_available() -> bool:
    """Whether a GPU is usable. `check_cuda_available` gives the reason when none is."""
    return _backends.active.count() > 0


def check_cuda_available() -> None:
    """Raise `DeviceUnavailableError`, with the reason and its cure, unless a GPU is usable."""
    _backends.active.check(0)


def try_gpu(i: int = 0) -> Device:
    """GPU `i` if it is usable, else the CPU."""
    device = gpu(i)
    return device if device.id < _backends.active.count() else DummyDevice


def try_all_gpus() -> list[Device]:
    """Every usable GPU, else a list of the CPU alone."""
    return [from_id(i) for i in range(_backends.active.count())] or [DummyDevice]


def current_gpu() -> Device:
    """The GPU that CUDA really has in this thread, whatever the scopes say. Starts CUDA."""
    return from_id(_backends.active.current())


def device_info(spec: object = None) -> DeviceInfo:
    """A device's name, compute capability and total memory. A GPU starts CUDA, but no context."""
    device = as_device(spec)
    if device.id >= 0:
        return DeviceInfo(*_backends.active.info(device.id))
    try:
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError, OSError):
        return DeviceInfo("CPU", None, None)
    return DeviceInfo("CPU", None, memory)


def count_or_explain() -> int:
    """0 only on a machine with no GPU. One whose GPUs are unusable raises."""
    backend = _backends.active
    count = backend.count()
    if not count and backend.present():
        backend.check(0)
    return count


def local_device(share: bool = False) -> Device:
    """The GPU for this process's local rank under torchrun, MPI or Slurm.

    One visible GPU serves any rank, and a machine with none gives the CPU. A rank past the last of
    several GPUs is an error, unless `share` lets ranks wrap round.
    """
    rank, variable = launcher.local_rank()
    count = count_or_explain()
    if not count:
        return DummyDevice
    if 1 < count <= rank and not share:
        raise DeviceUnavailableError(
            f"{variable}={rank}, but the last of this process's {count} GPUs is"
            f" {_backends.label(count - 1)}. Start at most {count} ranks on each host, or call"
            " local_device(share=True)."
        )
    return from_id(rank % count)


def resolve_devices(
    devices: Iterable[object] | None = None, num_gpus: int | None = None
) -> list[Device]:
    """The devices that a `devices=` or a `num_gpus=` argument names, else `try_all_gpus()`.

    Each must exist. `num_gpus=0` means the CPU.

    >>> resolve_devices(["cpu"])
    [<Device cpu>]
    """
    if devices is not None and num_gpus is not None:
        raise ValueError(
            f"Pass devices or num_gpus, not both: got {quote(devices)} and {num_gpus}."
        )
    if num_gpus is not None:
        if count := check_integer("num_gpus", num_gpus, 0):
            _backends.active.check(count - 1)
        return [from_id(i) for i in range(count)] or [DummyDevice]
    if devices is None:
        return try_all_gpus()
    found = device_list(devices)
    for position, device in enumerate(found):
        if device in found[:position]:
            name = _backends.label(device.id)
            raise ValueError(f"devices names {name} twice. List each device once.")
    return [existing(device) for device in found]


def device_list(devices: Iterable[object]) -> list[Device]:
    if isinstance(devices, (str, bytes)) or not isinstance(devices, Iterable):
        raise TypeError(
            f"devices must be a list of devices, not {type_name(devices)} {quote(devices)}."
            f" For one device, write [{quote(devices)}]."
        )
    found = [as_device(each) for each in devices]
    if not found:
        raise ValueError("devices is empty. Name at least one, or use try_all_gpus().")
    return found
