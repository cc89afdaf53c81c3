"""Blocks of shared memory.

A block is a file that has no name. So `/dev/shm` does not limit it, and the system frees it however
the processes end. A worker creates the block, and sends its descriptor with the first batch. From
then on the block's first byte says whose turn it is, so giving a block back takes no message.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Callable
from typing import Any

# The worker may fill a free block. It forgets a retired one, which is never filled again.
FREE, IN_USE, RETIRED = b"\0", b"\1", b"\2"
ALIGNMENT = 256
_POPULATE_WRITE = 23  # Linux's advice that maps many pages in one call. Other systems refuse it.
_AnyBytes: Any = ctypes.c_char * sys.maxsize  # ctypes would otherwise build a class for each size

# Pins `size` bytes at an address, and returns the call that unpins them, or None if CUDA refuses.
Pin = Callable[[int, int], Callable[[], None] | None]

_libc: Any = ctypes.CDLL(None, use_errno=True) if os.name == "posix" else None
if _libc is not None:
    _libc.mmap.restype = ctypes.c_void_p
    _libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    _libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    _libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
HAS_MEMORY_FILES = hasattr(_libc, "memfd_create")  # conda's Pythons lack `os.memfd_create`


# These two travel with each batch, and a plain tuple is pickled several times as fast as a class.
# A buffer's offset and size, and whether it is bound for a GPU, so that the user never sees it.
Span = tuple[int, int, bool]
# A block's key (its worker's process id, and a number), the bytes used of it, and its buffers.
Layout = tuple[tuple[int, int], int, list[Span]]


def new_file() -> int:
    """The descriptor of an empty file that has no name."""
    if not HAS_MEMORY_FILES:
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())
    if (descriptor := _libc.memfd_create(b"devicestack-batch", 1)) < 0:  # 1 is MFD_CLOEXEC
        raise OSError(ctypes.get_errno(), "Cannot create shared memory")
    return int(descriptor)


class Block:
    """One process's hold on a block. The descriptor closes when this object is dropped."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False

    def state(self) -> bytes:
        return os.pread(self.descriptor, 1, 0)

    def set_state(self, state: bytes) -> None:
        os.pwrite(self.descriptor, state, 0)

    def file_size(self) -> int:
        return os.fstat(self.descriptor).st_size


class Mapping:
    """A block's first `size` bytes. Unlike `mmap.mmap`, it keeps no descriptor open."""

    def __init__(
        self, block: Block, size: int, private: bool = False, pin: Pin | None = None
    ) -> None:
        access = mmap.PROT_READ | mmap.PROT_WRITE
        flags = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED
        self.address: int = _libc.mmap(None, size, access, flags, block.descriptor, 0)
        if self.address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), f"Cannot map {size} bytes of shared memory")
        self.size = size
        unpin = None if pin is None else pin(self.address, size)
        self.is_pinned = unpin is not None
        weakref.finalize(self, _unmap, self.address, size, unpin, os.getpid()).atexit = False

    def view(self) -> memoryview:
        """Its bytes. The view's `obj` is new, and lives as long as any slice of the view does."""
        return view_of(self.address, self.size, self)

    def populate(self, start: int, end: int) -> None:
        """Map these pages for writing in one call, which is quicker than a fault for each."""
        start -= start % mmap.PAGESIZE
        _libc.madvise(self.address + start, end - start, _POPULATE_WRITE)


def _unmap(address: int, size: int, unpin: Callable[[], None] | None, process: int) -> None:
    if unpin is not None:
        if process != os.getpid():  # a forked child has no CUDA, and may not have these pages
            return
        unpin()
    _libc.munmap(address, size)


def view_of(address: int, size: int, owner: object) -> memoryview:
    """The bytes at `address`. The view keeps their `owner` alive."""
    exporter = _AnyBytes.from_address(address)
    exporter.owner = owner
    return memoryview(exporter).cast("B")[:size]


def address_of(writable: Any) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(writable))
