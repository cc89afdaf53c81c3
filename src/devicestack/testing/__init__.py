"""Test multi-GPU code on a machine with no GPU."""

from ._helpers import require_gpus, virtual_gpus

__all__ = ["require_gpus", "virtual_gpus"]
