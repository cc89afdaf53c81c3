"""List the machine's GPUs, and their free memory, through NVML, which does not start CUDA."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

LIBRARY = "nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1"
_SUCCESS, _NOT_SUPPORTED = 0, 3
_UUID_SIZE = 96  # NVML_DEVICE_UUID_V2_BUFFER_SIZE


class Inventory(NamedTuple):
    uuids: tuple[str, ...]
    certain: bool  # False where CUDA may count otherwise: MIG, or a GPU that would not answer
    driver: str | None
    cuda: int | None  # the newest CUDA that the driver supports, as 1000 * major + 10 * minor


class _Memory(ctypes.Structure):
    _fields_ = [(name, ctypes.c_ulonglong) for name in ("total", "free", "used")]


class _PciInfo(ctypes.Structure):
    _fields_ = (
        ("short_text", ctypes.c_char * 16),
        *((name, ctypes.c_uint) for name in ("domain", "bus", "device", "model", "subsystem")),
        ("text", ctypes.c_char * 32),
    )


class Card(NamedTuple):
    address: str  # on the PCI bus, as "0000:3b:00"
    model: int
    uuid: str


@contextlib.contextmanager
def _started() -> Iterator[ctypes.CDLL]:
    library = ctypes.CDLL(LIBRARY)
    _check("starting it", library.nvmlInit_v2())
    try:
        yield library
    finally:
        library.nvmlShutdown()  # counted by reference, so other users of NVML keep it


def _check(doing: str, status: int) -> None:
    if status != _SUCCESS:
        raise OSError(f"{doing} gave status {status}")


@functools.cache
def inventory() -> Inventory | None:
    """The GPUs that NVML lists, or None if NVML is missing or will not start."""
    try:
        with _started() as library:
            return _read(library)
    except (OSError, AttributeError):
        return None


def free_memory(addresses: Sequence[str]) -> list[tuple[int, int]]:
    """The free and total bytes of the GPUs at these PCI addresses. An `OSError` says why not."""
    found = []
    with _started() as library:
        for address in addresses:
            handle, memory = ctypes.c_void_p(), _Memory()
            status = library.nvmlDeviceGetHandleByPciBusId_v2(
                address.encode(), ctypes.byref(handle)
            )
            _check(f"finding the GPU at {address}", status)
            if not _is_whole(library, handle):
                raise OSError(f"the GPU at {address} may be divided by MIG")
            status = library.nvmlDeviceGetMemoryInfo(handle, ctypes.byref(memory))
            _check(f"asking the GPU at {address}", status)
            found.append((memory.free, memory.total))
    return found


def cards(uuids: Sequence[str]) -> list[Card] | None:
    """The GPUs of a certain `inventory`, by rising address. None if NVML will not say."""
    found = []
    try:
        with _started() as library:
            for index, uuid in enumerate(uuids):
                handle, pci = ctypes.c_void_p(), _PciInfo()
                status = library.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle))
                _check("finding a GPU", status)
                _check("asking it", library.nvmlDeviceGetPciInfo_v3(handle, ctypes.byref(pci)))
                address = pci_address(pci.domain, pci.bus, pci.device)
                found.append(Card(address, pci.model, uuid))
    except (OSError, AttributeError):
        return None
    return sorted(found)


def pci_address(domain: int, bus: int, device: int) -> str:
    return f"{domain:04x}:{bus:02x}:{device:02x}"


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
    has_version = library.nvmlSystemGetDriverVersion(text, _UUID_SIZE) == _SUCCESS
    driver = text.value.decode(errors="replace") if has_version else None
    cuda = ctypes.c_int()
    # This call fails where libcuda is missing. The one without "_v2" would answer all the same.
    has_cuda = (
        hasattr(library, "nvmlSystemGetCudaDriverVersion_v2")
        and library.nvmlSystemGetCudaDriverVersion_v2(ctypes.byref(cuda)) == _SUCCESS
    )
    return Inventory(tuple(uuids), certain, driver, cuda.value if has_cuda else None)


def _is_whole(library: ctypes.CDLL, handle: ctypes.c_void_p) -> bool:
    """Whether MIG is known to be off."""
    current, pending = ctypes.c_uint(), ctypes.c_uint()
    status = library.nvmlDeviceGetMigMode(handle, ctypes.byref(current), ctypes.byref(pending))
    return bool(status == _NOT_SUPPORTED or (status == _SUCCESS and not current.value))
