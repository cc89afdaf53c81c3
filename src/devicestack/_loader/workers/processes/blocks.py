"""Shared memory: the parent's pool of blocks, and the arena in which a child fills one.

A block is a file that has no name. So `/dev/shm` does not limit it, and the system frees it however
the processes end. The child lengthens the file as its batch needs.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import math
import mmap
import os
import sys
import tempfile
import weakref
from collections import defaultdict
from typing import IO, Any

from .... import _backends
from ...._checks import import_numpy
from ...._core.device import Device
from ...._core.thread import on_gpu
from ...._errors import DeviceUnavailableError
from ...batch.collate import has_numbers

# A smaller array is pickled. That is as quick, and kept labels then hold no block.
SMALL = 1 << 15
# How many blocks may be in use beyond those in flight: by unfinished copies to a GPU, or as batches
# that the user has kept. Later batches are copied out, which bounds the pool.
SPARE = 10
_ALIGNMENT = 256
_POPULATE_WRITE = 23  # Linux's advice that maps many pages in one call. Other systems refuse it.

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def new_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("devicestack-batch"), "r+b")
    return tempfile.TemporaryFile()


class _Mapping:
    """A file's bytes, for `numpy.asarray`. Unlike `mmap.mmap`, it keeps no descriptor open."""

    def __init__(self, descriptor: int, size: int, flags: int) -> None:
        access = mmap.PROT_READ | mmap.PROT_WRITE
        self.address: int = _libc.mmap(None, size, access, flags, descriptor, 0)
        if self.address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), f"Cannot map {size} bytes of shared memory")
        self.size = size
        data = self.address, False
        self.__array_interface__ = {"data": data, "shape": (size,), "typestr": "|u1", "version": 3}
        weakref.finalize(self, _libc.munmap, self.address, size).atexit = False


class SharedBlock:
    def __init__(self, number: int, worker: int) -> None:
        self.number, self.worker = number, worker
        self.file = new_file()
        weakref.finalize(self, self.file.close).atexit = False
        self.pinned: Any = None  # its first bytes as an array, once CUDA has registered them
        self.reusable = True


class BlockPool:
    """The pool of one pass at a time. Each block stays with a worker, which has it mapped."""

    def __init__(self, gpus: list[Device]) -> None:
        """With `gpus`, every array in a block is bound for one of them, and blocks are pinned."""
        self.process = os.getpid()
        self._gpus, self._backend = [each.id for each in gpus], _backends.active
        self._numbers = itertools.count()
        self._free: defaultdict[int, list[SharedBlock]] = defaultdict(list)
        self._lent: dict[int, SharedBlock] = {}
        _pools.add(self)

    def take(self, worker: int) -> SharedBlock:
        free = self._free[worker]
        return free.pop() if free else SharedBlock(next(self._numbers), worker)

    def give_back(self, block: SharedBlock) -> None:
        if block.reusable:
            self._free[block.worker].append(block)

    def open(self, block: SharedBlock, used: int, in_flight: int) -> tuple[Any, bool]:
        """The bytes that a child has filled, and whether they are pinned.

        The block comes back to the pool when the last array that uses those bytes is dropped.
        """
        numpy = import_numpy()
        if not used:
            self.give_back(block)
            return None, False
        is_pinned = self._pin(block, used)
        if is_pinned:
            # Its base is no array, so every view of it refers to this very object.
            filled = numpy.frombuffer(block.pinned[:used].data, "u1")
        else:
            # Writes to a private mapping stay in their process, as writes to any other array do.
            filled = numpy.asarray(_Mapping(block.file.fileno(), used, mmap.MAP_PRIVATE))
        if not is_pinned and len(self._lent) >= in_flight + SPARE:
            filled = filled.copy()
            self.give_back(block)
        else:
            self._lent[block.number] = block
            weakref.finalize(filled, _on_drop, weakref.ref(self), block.number).atexit = False
        return filled, is_pinned

    def reclaim(self) -> None:
        """Wait for the copies that still read blocks, which then come back."""
        is_usable = self._backend is _backends.active and self.process == os.getpid()
        for gpu in self._gpus if self._lent and is_usable else ():
            with on_gpu(gpu) as memory:
                memory.release(wait=True)

    def _pin(self, block: SharedBlock, used: int) -> bool:
        if not self._gpus or (block.pinned is not None and used <= len(block.pinned)):
            return bool(self._gpus)
        # A block that has been outgrown gets room to grow again, because pinning is slow.
        wanted = used if block.pinned is None else used + used // 2
        descriptor, block.pinned = block.file.fileno(), None
        mapping = _Mapping(descriptor, min(wanted, os.fstat(descriptor).st_size), mmap.MAP_SHARED)
        with on_gpu(self._gpus[0]) as memory:
            if not memory.register(mapping.address, mapping.size):
                return False
        block.pinned = import_numpy().asarray(mapping)
        arguments = mapping, self._gpus[0], self._backend, self.process
        weakref.finalize(block.pinned, _unpin, *arguments).atexit = False
        return True


def _on_drop(reference: weakref.ref[BlockPool], number: int) -> None:
    if (pool := reference()) is not None:
        pool.give_back(pool._lent.pop(number))


def _unpin(mapping: _Mapping, gpu: int, backend: object, process: int) -> None:
    if backend is _backends.active and process == os.getpid() and not sys.is_finalizing():
        with contextlib.suppress(DeviceUnavailableError), on_gpu(gpu) as memory:
            memory.unregister(mapping.address)


def _before_fork() -> None:
    """A forked process may go on reading a batch that this one drops. Never refill its block."""
    for pool in list(_pools):
        for block in list(pool._lent.values()):
            block.reusable = block.pinned is not None  # no user sees a pinned one


_pools: weakref.WeakSet[BlockPool] = weakref.WeakSet()
os.register_at_fork(before=_before_fork)


class Arena:
    """A child's view of one block. It hands out arrays from the block's start, for each batch."""

    def __init__(self) -> None:
        self.used = self._populated = 0
        self._descriptor = -1
        self._views: list[Any] = []  # of the file at each length that it has had in this batch

    def begin(self, descriptor: int) -> None:
        self._descriptor, self.used = descriptor, 0
        del self._views[:-1]

    def allocate(self, shape: tuple[int, ...], dtype: Any) -> Any:
        numpy, size = import_numpy(), math.prod(shape) * dtype.itemsize
        if size < SMALL or not has_numbers(dtype):
            return numpy.empty(shape, dtype)
        start = -(-self.used // _ALIGNMENT) * _ALIGNMENT
        self.used = end = start + size
        if not self._views or end > len(self._views[-1]):
            self._grow(end)
        view = self._views[-1]
        if end > self._populated:
            first = start - start % mmap.PAGESIZE
            _libc.madvise(view.ctypes.data + first, end - first, _POPULATE_WRITE)
            self._populated = end
        return numpy.ndarray(shape, dtype, view, start)

    def offset_of(self, array: Any) -> int | None:
        """Where in the block the array lies, if it does so in one piece."""
        for view in self._views if array.flags.c_contiguous else ():
            if 0 <= (offset := array.ctypes.data - view.ctypes.data) < len(view):
                return int(offset)
        return None

    def _grow(self, needed: int) -> None:
        size = os.fstat(self._descriptor).st_size
        if size < needed:
            size = 2 * needed  # pages that nobody touches take no memory
            os.ftruncate(self._descriptor, size)
        mapping = _Mapping(self._descriptor, size, mmap.MAP_SHARED)
        self._views.append(import_numpy().asarray(mapping))
        self._populated = 0
