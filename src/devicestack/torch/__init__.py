"""PyTorch's `DataLoader`, whose batches arrive sooner, and on the device in scope."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "devicestack.torch needs PyTorch. Install it with `pip install torch`, or use"
        " devicestack.DeviceLoader, which loads arrays without it.",
        name="torch",
    ) from None

from ._loader import DataLoader

__all__ = ["DataLoader"]
