"""Name each GPU by its PCI address, which is the same in every process, as its number is not."""

from __future__ import annotations

from typing import TYPE_CHECKING

from . import nvml, visibility

if TYPE_CHECKING:
    from .devices import CudaBackend


def addresses(backend: CudaBackend) -> list[str]:
    """The PCI addresses of the usable GPUs, in CUDA's order. Asking creates no context.

    It starts CUDA, which spoils a later fork, only where NVML cannot tell those numbers.
    """
    backend.count()  # this finds out whether CUDA has started
    if not backend.started and (found := visibility.addresses_without_cuda()) is not None:
        return found
    ask = backend.runtime.deviceGetPCIBusId
    return [_tidy(ask(gpu)) for gpu in range(backend.count_with_cuda()[0])]


def _tidy(address: str) -> str:
    """CUDA's "0000:3B:00.0", in the form that NVML's answer is given."""
    return nvml.pci_address(*(int(part, 16) for part in address.partition(".")[0].split(":")))
