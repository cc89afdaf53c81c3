"""CuPy's state for each GPU, its memory pool and its random generator, read with no context.

CuPy's own calls act on the current GPU, and making a GPU current creates a context there.
"""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any

import cupy


def pools_of(gpu: int) -> list[Any]:
    """This GPU's part of CuPy's default pool, and of the pool in use if that is another."""
    found = []
    allocator = cupy.cuda.get_allocator()
    in_use = getattr(getattr(allocator, "__wrapped__", allocator), "__self__", None)
    for pool in {cupy.get_default_memory_pool(), in_use}:
        # A pool has no attribute for its parts. They are in a tuple, or in CuPy 13 a dictionary.
        for parts in gc.get_referents(pool) if isinstance(pool, cupy.cuda.MemoryPool) else ():
            by_gpu = dict(enumerate(parts)) if isinstance(parts, tuple) else parts
            if isinstance(by_gpu, dict) and gpu in by_gpu:
                found.append(by_gpu[gpu])
    return found


def free_cached(gpu: int, stream: Any = None) -> None:
    """Give CUDA the free blocks of one stream, or of all."""
    for pool in pools_of(gpu):
        with cupy.cuda.Device(gpu):
            pool.free_all_blocks(stream)


class _SeededStates(dict[int, Any]):
    """CuPy calls `get` for the current GPU before each draw, so a state can wait until then."""

    def __init__(self, seed_of: Callable[[int], int]) -> None:
        self._seed_of = seed_of

    def get(self, gpu: int, default: Any = None) -> Any:
        if gpu not in self:
            self.setdefault(gpu, cupy.random.RandomState(self._seed_of(gpu)))
        return self[gpu]


def seed(seed_of: Callable[[int], int]) -> None:
    cupy.random._generator._random_states = _SeededStates(seed_of)
