"""PyTorch's current device, which is usually CUDA's but can differ. Nothing here imports PyTorch.

PyTorch does not return to a GPU that has no CUDA context, because going there would create one. It
*defers* that switch until its next operation on the thread:

    model.to("cuda:1")                   # CUDA is now on GPU 1, and PyTorch says GPU 0
    with device(1):                      # CUDA has nothing to switch
        torch.empty(1, device="cuda")    # PyTorch would move CUDA, and so CuPy, to GPU 0

So an entry cancels a deferred switch, and the exit defers it again. The calls for that are the
private ones behind `torch.cuda.device`:

- `_cuda_getDevice()` gives PyTorch's device, and switches nothing.
- `_cuda_setDevice(gpu)` moves CUDA, and cancels a deferred switch.
- `_cuda_exchangeDevice(gpu)` does the same unless CUDA is there already, and gives PyTorch's
  earlier device.
- `_cuda_maybeExchangeDevice(gpu)` moves CUDA if `gpu` has a context, and otherwise defers that.
"""

from __future__ import annotations

from sys import modules

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def calls() -> Any:
    """The module that has those calls, or None until the program has started PyTorch's CUDA."""
    return (
        modules["torch._C"] if getattr(modules.get("torch.cuda"), "_initialized", False) else None
    )
