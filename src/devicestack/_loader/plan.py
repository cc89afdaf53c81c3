"""Everything that one pass needs to know, fixed before it begins."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._core.device import Device
from .order import Order
from .sampling import Sampling
from .source import Source


@dataclass(frozen=True)
class Plan:
    source: Source
    order: Order
    sampling: Sampling | None  # replaces `order`, except for its seed
    batched: bool
    transform: Callable[[Any], Any] | None
    collate: Callable[[Any], Any] | None
    convert: Callable[[Any], Any] | None
    devices: list[Device]
    splits: bool  # each step is a list, with one part for each device
    context: contextvars.Context
    workers: int
    prefetch: int
    timeout: float | None

    @functools.cached_property
    def gpus(self) -> list[Device]:
        return [device for device in self.devices if device.id >= 0]
