"""What `CudaBackend` uses in place of CuPy, where only PyTorch for CUDA is installed.

PyTorch supplies devices and events. Arrays and `stream=` stay CuPy's alone.
"""

from __future__ import annotations

import ctypes
import importlib
import re
from typing import Any

from ..._errors import DeviceUnavailableError
from .capture import DRIVER_LIBRARY, relaxed
from .diagnosis import needs_cupy

_NO_DEVICE, _UNKNOWN_ERROR = 100, 999


class CudaError(RuntimeError):
    """A failed call, with CUDA's number for the failure, as CuPy's errors have it."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


class TorchRuntime:
    """CUDA's runtime and driver, with the names and the results that CuPy gives their calls.

    Making one imports PyTorch, and does not start CUDA. If PyTorch cannot supply GPUs, that raises
    a `DeviceUnavailableError` which says why.
    """

    def __init__(self) -> None:
        try:  # first, so that a machine with no driver never waits for PyTorch's import
            self._driver = ctypes.CDLL(DRIVER_LIBRARY)
        except OSError:
            raise DeviceUnavailableError("no NVIDIA driver was found") from None
        try:
            self.torch: Any = importlib.import_module("torch")
        except Exception as error:  # a broken install raises more than ImportError
            raise DeviceUnavailableError(f"it fails to import ({error})") from None
        if self.torch.version.cuda is None:
            raise DeviceUnavailableError(f"version {self.torch.__version__} is no build for CUDA")

    def _ask_driver(self, name: str) -> int:
        answer = ctypes.c_size_t()  # zeroed, and wide enough for a handle or a number
        if status := getattr(self._driver, name)(ctypes.byref(answer)):
            raise CudaError(status, f"{name} gave status {status}")
        return answer.value

    def ctxGetCurrent(self) -> int:
        """0 also while PyTorch is deferring a switch to a GPU that has no context."""
        context = self._ask_driver("cuCtxGetCurrent")
        if context and self.torch.cuda._initialized:
            return context if self.torch._C._cuda_hasPrimaryContext(self.getDevice()) else 0
        return context

    def ctxGetDevice(self) -> int:
        return self._ask_driver("cuCtxGetDevice")

    def driverGetVersion(self) -> int:
        return self._ask_driver("cuDriverGetVersion")

    def runtimeGetVersion(self) -> int:
        major, minor = self.torch.version.cuda.split(".")[:2]
        return int(major) * 1000 + int(minor) * 10

    def getDeviceCount(self) -> int:
        try:
            self.torch.cuda.init()
        except RuntimeError as error:  # PyTorch gives CUDA's number only in its text
            number = re.search(r"Error (\d+):", text := str(error))
            status = _NO_DEVICE if "No CUDA GPUs" in text else _UNKNOWN_ERROR
            raise CudaError(int(number[1]) if number else status, text) from None
        return int(self.torch._C._cuda_getDeviceCount())

    def getDevice(self) -> int:
        return int(self.torch._C._cuda_getDevice())

    def setDevice(self, gpu: int) -> None:
        if not 0 <= gpu < self.getDeviceCount():  # PyTorch would wrap a large number round
            raise RuntimeError("invalid device ordinal")
        self.torch._C._cuda_setDevice(gpu)
        if not self._ask_driver("cuCtxGetCurrent"):  # before 2.8, PyTorch skips a switch to GPU 0
            self.torch.cuda.mem_get_info(gpu)

    def getDeviceProperties(self, gpu: int) -> dict[str, Any]:
        found = self.torch.cuda.get_device_properties(gpu)
        version = {"major": found.major, "minor": found.minor}
        return {"name": found.name.encode(), "totalGlobalMem": found.total_memory, **version}

    def deviceGetPCIBusId(self, gpu: int) -> str:
        found = self.torch.cuda.get_device_properties(gpu)
        return f"{found.pci_domain_id:04x}:{found.pci_bus_id:02x}:{found.pci_device_id:02x}.0"

    def deviceSynchronize(self) -> None:
        self.torch.cuda.synchronize(self.getDevice())


class TorchEvent:
    """An event on one of PyTorch's streams, with as much of CuPy's interface as a wait needs.

    PyTorch visits an event's GPU to destroy it. So the thread that sees the event complete destroys
    it, and not whichever thread happens to drop this object.
    """

    def __init__(self, torch: Any, stream: Any) -> None:
        self._event: Any = torch.cuda.Event(blocking=True)  # so that a wait frees its core
        self._event.record(stream)

    def synchronize(self) -> None:
        if (event := self._event) is not None:
            event.synchronize()
            self._event = None

    @property
    def done(self) -> bool:
        if (event := self._event) is not None and event.query():
            self._event = None
        return self._event is None


class TorchMemory:
    """The part of `Memory` that needs no array of CuPy's. All the rest says to install CuPy."""

    beside_captures = staticmethod(relaxed)

    def __init__(self, torch: Any) -> None:
        self._torch = torch

    def record(self, stream: Any = None) -> tuple[object, TorchEvent]:
        """The handle of a stream, by default the current one, and an event on that stream."""
        stream = stream or self._torch.cuda.current_stream()
        return stream.cuda_stream, TorchEvent(self._torch, stream)

    def record_event(self) -> TorchEvent:
        return self.record()[1]

    def finish(self, event: TorchEvent) -> None:
        with relaxed():
            event.synchronize()

    def release(self, wait: bool = False) -> None:
        """PyTorch itself keeps the source of a copy."""

    def usage(self, gpu: int) -> tuple[int, int]:
        return 0, 0  # the kind of PyTorch's tensors counts their memory

    def __getattr__(self, name: str) -> Any:
        raise needs_cupy("`xp`, or a NumPy array, on a GPU")
