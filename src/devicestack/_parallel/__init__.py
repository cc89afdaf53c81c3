"""Work across several devices."""

from .calls import map_devices
from .data import gather, replicate, split_and_load

__all__ = ["gather", "map_devices", "replicate", "split_and_load"]
