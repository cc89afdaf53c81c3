"""Count the bytes that each virtual GPU's arrays hold, and refuse those past its limit."""

from __future__ import annotations

import gc
import threading
import weakref
from collections.abc import Sequence
from typing import Any


class OutOfMemoryError(MemoryError):
    """A virtual GPU is full. This is a `MemoryError`, as CuPy's is."""


class Pool:
    def __init__(self, limits: Sequence[int | None]) -> None:
        self.limits = limits
        self.used = [0] * len(limits)
        self._blocks: set[int] = set()
        self._lock = threading.RLock()  # a finaliser can come back here

    def check(self, gpu: int, size: int) -> None:
        limit = self.limits[gpu]
        if limit is not None and self.used[gpu] + size > limit:
            gc.collect()  # as CuPy does before it gives up
            if self.used[gpu] + size > limit:
                raise OutOfMemoryError(
                    f"Out of memory allocating {size:,} bytes on cuda:{gpu} (virtual), which has"
                    f" {self.used[gpu]:,} of {limit:,} in use."
                )

    def hold(self, gpu: int, data: Any) -> None:
        """Count the block under a host array, once, until its last view has gone."""
        while type(data.base) is type(data):
            data = data.base
        self.count(gpu, data, data.nbytes)

    def count(self, gpu: int, block: object, size: int) -> None:
        with self._lock:
            if id(block) not in self._blocks:
                self.check(gpu, size)
                self._blocks.add(id(block))
                self.used[gpu] += size
                weakref.finalize(block, self._free, gpu, id(block), size).atexit = False

    def _free(self, gpu: int, block: int, size: int) -> None:
        with self._lock:
            self._blocks.remove(block)
            self.used[gpu] -= size
