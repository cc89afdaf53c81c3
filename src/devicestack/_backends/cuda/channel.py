"""Copy GPU memory to ordinary host memory, beside all other work.

The streams here are non-blocking. A copy on the default stream would wait for every new stream,
hold all of them up, and spoil a graph capture on any of them.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import cupy

_side_streams: dict[object, Any] = {}


def side_stream(gpu: int, user: object = None) -> Any:
    """A stream of the current GPU, which is `gpu`. It lasts, because PyTorch may remember it."""
    if (gpu, user) not in _side_streams:
        _side_streams.setdefault((gpu, user), cupy.cuda.Stream(non_blocking=True))
    return _side_streams[gpu, user]


class Channel:
    """A pinned buffer, with a stream of its own on each GPU. One thread uses it at a time."""

    def __init__(self, size: int) -> None:
        self._buffer = cupy.cuda.alloc_pinned_memory(size)

    def copy(self, gpu: int, pieces: Sequence[tuple[Any, Any, int, int]]) -> None:
        """Copy pieces that together fit the buffer. `gpu` is current, and has written them.

        Each is a contiguous GPU array, a host array of its layout, an offset and a size in bytes.
        """
        stream, address = side_stream(gpu, self), self._buffer.ptr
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
