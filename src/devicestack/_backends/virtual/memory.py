"""Copies for virtual GPUs. Each ends before it returns, so there is nothing to order."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy

from . import namespace
from .array import DTYPES, backend, ndarray, place


class VirtualMemory:
    module: Any = namespace.module
    standard_module: Any = namespace.standard_module
    array_type: type[Any] = ndarray
    beside_captures = contextlib.nullcontext

    def holds(self, dtype: Any) -> bool:
        return dtype.char in DTYPES

    def upload(self, array: Any, out: Any = None) -> Any:
        return place(array.copy("A")) if out is None else out.set(array)

    def download(self, array: Any, out: Any = None) -> Any:
        return array.get(order="A", out=out)

    def pack(self, array: Any, in_rows: bool = False) -> Any:
        return array

    def fetch(self, array: Any, ready: Any, out: Any = None) -> tuple[Any, Any]:
        return array.copy("A") if out is None else out.set(array.get()), None

    def stack(self, arrays: Sequence[Any], dtype: Any) -> Any:
        return self.module.stack(arrays, dtype=dtype)

    def pinned(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return numpy.empty(shape, dtype)

    def stage(self, arrays: Sequence[Any], ready: Any, backlog: int) -> tuple[list[Any], Any, Any]:
        return [self.module.array(each) for each in arrays], None, None

    def register(self, address: int, size: int) -> bool:
        return True

    def usage(self, gpu: int) -> tuple[int, int]:
        return backend().pool.used[gpu], 0

    def _nothing(self, *args: Any, **kwargs: Any) -> None:
        """There are no streams, no unfinished work and no free blocks."""

    stream = record_event = wait = finish = release = empty_cache = unregister = _nothing


shared = VirtualMemory()
