"""List the machine's GPUs through NVML, which does not start CUDA."""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import NamedTuple

LIBRARY = "nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1"
_SUCCESS, _NOT_SUPPORTED = 0, 3
_UUID_SIZE = 96  # NVML_DEVICE_UUID_V2_BUFFER_SIZE


class Inventory(NamedTuple):
    uuids: tuple[str, ...]
    certain: bool  # False where CUDA may count otherwise: MIG, or a GPU that would not answer
    driver: str | None
    cuda: int | None  # the newest CUDA that the driver supports, as 1000 * major + 10 * minor


@functools.cache
def inventory() -> Inventory | None:
    """None where NVML is missing or will not start."""
    try:
        library = ctypes.CDLL(LIBRARY)
        if library.nvmlInit_v2() != _SUCCESS:
            return None
        try:
            return _read(library)
        finally:
            library.nvmlShutdown()  # counted by reference, so other users of NVML keep it
    except (OSError, AttributeError):
        return None


def _read(library: ctypes.CDLL) -> Inventory | None:
    count = ctypes.c_uint()
    if library.nvmlDeviceGetCount_v2(ctypes.byref(count)) != _SUCCESS:
        return None
    text = ctypes.create_string_buffer(_UUID_SIZE)
    uuids = []
    certain = True
    for index in range(count.value):
        handle = ctypes.c_void_p()
        if (
            library.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle)) == _SUCCESS
            and library.nvmlDeviceGetUUID(handle, text, _UUID_SIZE) == _SUCCESS
        ):
            uuids.append(text.value.decode(errors="replace"))
            certain = certain and _is_whole(library, handle)
        else:
            certain = False
    has_version = (
        hasattr(library, "nvmlSystemGetDriverVersion")
        and library.nvmlSystemGetDriverVersion(text, _UUID_SIZE) == _SUCCESS
    )
    driver = text.value.decode(errors="replace") if has_version else None
    cuda = ctypes.c_int()
    has_cuda = (
        hasattr(library, "nvmlSystemGetCudaDriverVersion")
        and library.nvmlSystemGetCudaDriverVersion(ctypes.byref(cuda)) == _SUCCESS
    )
    return Inventory(tuple(uuids), certain, driver, cuda.value if has_cuda else None)


def _is_whole(library: ctypes.CDLL, handle: ctypes.c_void_p) -> bool:
    """Whether MIG is known to be off."""
    if not hasattr(library, "nvmlDeviceGetMigMode"):  # a driver older than MIG
        return True
    current, pending = ctypes.c_uint(), ctypes.c_uint()
    status = library.nvmlDeviceGetMigMode(handle, ctypes.byref(current), ctypes.byref(pending))
    return bool(status == _NOT_SUPPORTED or (status == _SUCCESS and not current.value))
