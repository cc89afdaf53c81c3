"""Copy GPU memory to ordinary host memory through a pinned buffer, beside all other work."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import cupy


class Channel:
    """A pinned buffer, and a stream on each GPU that waits for no other. One thread uses it."""

    def __init__(self, size: int) -> None:
        self._buffer = cupy.cuda.alloc_pinned_memory(size)
        self._streams: dict[int, Any] = {}

    def copy(self, gpu: int, pieces: Sequence[tuple[Any, Any, int, int]]) -> None:
        """Copy pieces that together fit the buffer. `gpu` is current, and has written them.

        Each is a contiguous GPU array, a host array of its layout, an offset and a size in bytes.
        """
        if gpu not in self._streams:
            self._streams[gpu] = cupy.cuda.Stream(non_blocking=True)
        stream, address = self._streams[gpu], self._buffer.ptr
        try:
            for source, _, offset, size in pieces:
                (source.data + offset).copy_to_host_async(address, size, stream)
                address += size
        finally:
            stream.synchronize()  # even after a failure, because the buffer will be used again
        address = self._buffer.ptr
        for _, target, offset, size in pieces:
            ctypes.memmove(target.ctypes.data + offset, address, size)  # it releases the GIL
            address += size
