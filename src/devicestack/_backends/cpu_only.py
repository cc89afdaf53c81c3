"""The backend of a process that must stay on the CPU, whatever GPUs its machine has."""

from __future__ import annotations

from .._errors import DeviceUnavailableError
from .cuda.devices import CudaBackend


class WithheldGpus(CudaBackend):
    """This backend counts no GPU, never starts CUDA, and tells whoever asks for a GPU why."""

    def __init__(self, reason: str) -> None:
        super().__init__()
        self.forked = True  # every part of the library then leaves CUDA alone
        self._reason = reason

    def present(self) -> bool:
        return False

    def _unavailable(self, gpu: int, count: int) -> DeviceUnavailableError:
        return DeviceUnavailableError(f"Cannot use cuda:{gpu}: {self._reason}")
