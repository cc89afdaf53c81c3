"""Copies to, from and between CUDA devices, ordered by events."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import warnings
from collections import deque
from collections.abc import Sequence
from typing import Any

import cupy
import numpy

from ..._trees.location import order_of
from . import reuse
from .capture import relaxed
from .events import PER_THREAD
from .state import free_cached, pools_of

_PINNED = 1  # cudaMemoryTypeHost
_OUT_OF_MEMORY = 2
_FOR_EVERY_GPU = 1  # cudaHostRegisterPortable
_MAX_UNFINISHED = 1024
_NO_PINNED_MEMORY = (
    "No pinned memory is left, so batches are copied from pageable memory, which is slower."
    " Lower workers or prefetch, or raise the limit on locked memory."
)
_current = cupy.cuda.get_current_stream


class _Reads:
    """The sources of one GPU's unfinished copies. CuPy would reuse their memory at once."""

    def __init__(self) -> None:
        self._held: deque[tuple[Any, object]] = deque()
        # Re-entrant, because dropping a source can run a finaliser that comes back here.
        self._lock = threading.RLock()

    def hold(self, done: Any, sources: object) -> None:
        self._held.append((done, sources))

    def trim(self, limit: float) -> None:
        """Drop the finished ones, and wait for the oldest while over `limit` remain."""
        while self._held:
            with self._lock, relaxed():
                while self._held and self._held[0][0].done:
                    self._held.popleft()
                if len(self._held) <= limit:
                    return
                oldest = self._held[0][0]
            with relaxed():
                oldest.synchronize()


class CudaMemory:
    module: Any = cupy
    array_type: type[Any] = cupy.ndarray
    beside_captures = staticmethod(relaxed)

    def __init__(self) -> None:
        self._fetches: dict[int, _Reads] = {}
        self._stagings: dict[int, tuple[Any, _Reads]] = {}
        self._dtypes: dict[Any, bool] = {}
        self._unwarned = threading.Lock()

    def holds(self, dtype: Any) -> bool:
        if dtype.kind != "V":
            return dtype.char in "?bhilqBHILQefdFD"
        if dtype not in self._dtypes:  # structured dtypes depend on CuPy's version
            try:
                self._dtypes[dtype] = not dtype.hasobject and cupy.empty(0, dtype) is not None
            except (ValueError, TypeError):
                self._dtypes[dtype] = False
        return self._dtypes[dtype]

    def upload(self, array: Any, out: Any = None) -> Any:
        if not array.size:
            return cupy.empty(array.shape, array.dtype)
        # CuPy and CUDA copy pageable memory aside, but read pinned memory after the call has
        # returned, when the caller may have overwritten it.
        pinned = cupy.cuda.runtime.pointerGetAttributes(array.ctypes.data).type == _PINNED
        if out is not None:
            _copy(out, array, _current())
            if pinned:
                self.finish(self.record_event())
            return out
        # With CUPY_ENABLE_UMP, `asarray` and a `get` without `out` would alias their source.
        if array.ndim and array.dtype.kind != "V":
            return cupy.array(array, blocking=pinned)
        # As plain bytes: CuPy needs a kernel for a 0-d array, and CuPy 13 refuses records.
        raw = cupy.array(array.ravel("A").view("u1"), blocking=pinned)
        return cupy.ndarray(array.shape, array.dtype, raw.data, order=order_of(array))

    def download(self, array: Any, out: Any = None) -> Any:
        if out is None:
            out = numpy.empty(array.shape, array.dtype, "F" if order_of(array) == "F" else "C")
        return array.get(out=out) if array.size else out

    def pack(self, array: Any, in_rows: bool = False) -> Any:
        # `get` would pack it too, but inside a `with stream:`, which ends a `stream.use()`.
        if array.flags.c_contiguous or (array.flags.f_contiguous and not in_rows):
            return array
        return cupy.ascontiguousarray(array)

    def fetch(self, array: Any, ready: Any, out: Any = None) -> tuple[Any, Any]:
        copy = cupy.empty(array.shape, array.dtype, order_of(array)) if out is None else out
        stream = _current()
        stream.wait_event(ready)
        _copy(copy, array, stream)
        done = self.record_event()
        if copy.device.id != array.device.id:
            reads = self._fetches.setdefault(copy.device.id, _Reads())
            reads.hold(done, array)
            reads.trim(_MAX_UNFINISHED)
        return copy, done

    def stack(self, arrays: Sequence[Any], dtype: Any) -> Any:
        if not all(each.flags.c_contiguous and each.dtype == dtype for each in arrays):
            return cupy.stack(arrays).astype(dtype, copy=False)
        batch = cupy.empty((len(arrays), *arrays[0].shape), dtype)
        stream = _current()
        for row, array in enumerate(arrays):
            _copy(batch[row], array, stream)
        return batch

    def pinned(self, shape: tuple[int, ...], dtype: Any) -> Any:
        size = math.prod(shape)
        if not size * dtype.itemsize:
            return numpy.empty(shape, dtype)
        try:
            with relaxed():
                block = cupy.cuda.alloc_pinned_memory(size * dtype.itemsize)
        except cupy.cuda.runtime.CUDARuntimeError as error:
            if error.status != _OUT_OF_MEMORY:
                raise
            if self._unwarned.acquire(blocking=False):
                warnings.warn(_NO_PINNED_MEMORY, RuntimeWarning, stacklevel=1)
            return numpy.empty(shape, dtype)
        return numpy.frombuffer(block, dtype, size).reshape(shape)

    def register(self, address: int, size: int) -> bool:
        try:
            with relaxed():
                cupy.cuda.runtime.hostRegister(address, size, _FOR_EVERY_GPU)
        except cupy.cuda.runtime.CUDARuntimeError:
            return False
        return True

    def unregister(self, address: int) -> None:
        with relaxed():
            cupy.cuda.runtime.hostUnregister(address)

    def stage(self, arrays: Sequence[Any], ready: Any, backlog: int) -> tuple[list[Any], Any, Any]:
        self._staging()[1].trim(backlog)
        # The consumer's stream allocates, so that it gets the blocks back when they are dropped.
        copies: list[Any] = []
        try:
            copies.extend(cupy.empty(each.shape, each.dtype, order_of(each)) for each in arrays)
        except BaseException:
            copies.clear()  # the traceback would keep them
            raise
        return copies, self._copy_aside(copies, arrays, ready), self.stream()

    def _staging(self) -> tuple[Any, _Reads]:
        """This GPU's side stream, and the sources of the copies that are queued on it."""
        gpu = cupy.cuda.runtime.getDevice()
        if gpu not in self._stagings:
            self._stagings.setdefault(gpu, (cupy.cuda.Stream(non_blocking=True), _Reads()))
        return self._stagings[gpu]

    def _copy_aside(self, copies: Sequence[Any], arrays: Sequence[Any], ready: Any) -> Any:
        side, reads = self._staging()
        _follow_allocation(side, self.record_event())
        if ready is not None:
            side.wait_event(ready)
        done = cupy.cuda.Event(disable_timing=True)
        try:
            for copy, array in zip(copies, arrays, strict=True):
                _copy(copy, array, side)
        except BaseException:
            side.synchronize()  # nobody else knows of these copies, so they end here
            raise
        done.record(side)
        reads.hold(done, tuple(arrays))
        return done

    def stream(self) -> Any:
        stream = _current()
        return stream, threading.current_thread() if stream.ptr == PER_THREAD else None

    def record_event(self) -> Any:
        event = cupy.cuda.Event(disable_timing=True)
        event.record(_current())
        return event

    def wait(self, event: Any, stream: Any = None) -> None:
        waiter, thread = stream or (_current(), None)
        if thread in (None, threading.current_thread()):
            waiter.wait_event(event)
        else:
            self.finish(event)

    def finish(self, event: Any) -> None:
        with relaxed():
            event.synchronize()

    def release(self, wait: bool = False) -> None:
        if not self._fetches and not self._stagings:
            return
        here = cupy.cuda.runtime.getDevice() if wait else None
        for gpu, reads in list(self._fetches.items()):
            reads.trim(0 if gpu == here else math.inf)
        for gpu, (_, reads) in list(self._stagings.items()):
            reads.trim(0 if gpu == here else math.inf)

    def usage(self, gpu: int) -> tuple[int, int]:
        pools, held = pools_of(gpu), reuse.held_bytes(gpu)
        used = sum(each.used_bytes() for each in pools)
        held = min(held, used)  # another allocator's blocks are held too, but are in no pool
        return used - held, sum(each.free_bytes() for each in pools) + held

    def empty_cache(self, gpu: int) -> None:
        reuse.let_go_now(gpu)
        free_cached(gpu)


def _follow_allocation(side: Any, allocated: Any) -> None:
    """A freed block goes straight back to the stream that allocated it, whose work may go on."""
    side.wait_event(allocated)


def _copy(target: Any, source: Any, stream: Any) -> None:
    if not source.nbytes:
        return
    if isinstance(source, numpy.ndarray):
        target.data.copy_from_host_async(source.ctypes.data, source.nbytes, stream)
    elif target.device.id == source.device.id:
        target.data.copy_from_device_async(source.data, source.nbytes, stream)
    else:  # the plain call cannot copy between two GPUs' `MemoryAsyncPool`s
        _allow_direct_copies(source.device.id, target.device.id)
        ends = target.data.ptr, target.device.id, source.data.ptr, source.device.id
        cupy.cuda.runtime.memcpyPeerAsync(*ends, source.nbytes, stream.ptr)


@functools.cache
def _allow_direct_copies(source: int, current: int) -> None:
    """Without peer access, CUDA copies through the host."""
    runtime = cupy.cuda.runtime
    if runtime.deviceCanAccessPeer(current, source):
        with contextlib.suppress(runtime.CUDARuntimeError):  # on already, or too many peers
            runtime.deviceEnablePeerAccess(source)


shared = CudaMemory()
