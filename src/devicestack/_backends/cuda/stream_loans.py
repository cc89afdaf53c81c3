"""The streams that `stream="new"` borrows, and their order.

They are *blocking* streams, so CUDA itself orders each of them with the default stream, both ways.
That covers whatever the library cannot see, such as Numba's kernels and PyTorch's frees. It also
makes any call on the default stream a barrier between all of them, so this file makes none there.
Each GPU has a *join stream* instead. The join stream waits for each scope that ends, and each scope
that begins waits for the join stream.
"""

from __future__ import annotations

import threading
import types
import weakref
from typing import Any

import cupy

from . import events, fft_and_random, reuse
from .capture import relaxed
from .state import free_cached

MAX_IDLE = 32


def is_default(stream: Any) -> bool:
    """Whether this is the stream that CUDA orders with every blocking one. It has two handles."""
    return bool(stream.ptr <= 1)


class Lender:
    """Lends the streams of one GPU. They are reused, because CuPy keeps freed blocks by stream."""

    def __init__(self, gpu: int) -> None:
        self.gpu = gpu
        self.join_stream: Any = None  # made with the first loan, since making it creates a context
        # These three hold streams by handle. The collector would otherwise destroy a lent one
        # along with an abandoned generator that still needs it.
        self.lent: dict[int, Any] = {}
        self._idle: dict[int, Any] = {}  # oldest first
        # Idle streams past MAX_IDLE are dropped. If other code keeps one alive, it is lent again.
        self._let_go: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._stranded: set[int] = set()  # handles of dropped streams that have cached memory
        self.lock = threading.RLock()  # the collector can end a scope, or free an array, anywhere
        self.guard = reuse.Guard(self)

    def lend(self) -> Loan:
        """A stream that no scope is using. The GPU is current."""
        reuse.check_allocator()
        fft_and_random.install()
        with self.lock:
            if self.join_stream is None:
                self.join_stream = cupy.cuda.Stream(non_blocking=True)
            # A stream that is new to CuPy has no cached block that a base could still be reading.
            stream = self._unused_stream() if self.guard.follow_bases() else cupy.cuda.Stream()
            self.lent[stream.ptr] = stream
            self.guard.lent(stream)
        return Loan(self, stream)

    def _unused_stream(self) -> Any:
        # A stream that has joined a graph capture stays in it until the whole capture ends.
        for unused in (self._idle, self._let_go):
            for stream in reversed(list(unused.values())):
                if not stream.is_capturing() and unused.pop(stream.ptr, None):
                    return stream
        return cupy.cuda.Stream()

    def take_back(self, stream: Any) -> None:
        """The join stream has waited for all of this stream's work."""
        with self.lock:
            self._idle[stream.ptr] = self.lent.pop(stream.ptr)
            self.guard.taken_back(stream)
            self._trim()

    def note_free(self, handle: int) -> None:
        """CuPy is about to cache a block for the stream that had this handle."""
        if handle not in self.lent and handle not in self._idle:
            self._stranded.add(handle)

    def _trim(self) -> None:
        """`cudaFree` waits for the whole GPU, so memory is freed only as a burst dies down."""
        has_surplus = len(self._idle) > MAX_IDLE
        if has_surplus:
            oldest = self._idle.pop(next(iter(self._idle)))
            self._let_go[oldest.ptr] = oldest
            self._stranded.add(oldest.ptr)
        while self._stranded and (has_surplus or not self.lent):
            with relaxed():  # the stream may be gone by now, and CuPy needs only its handle
                free_cached(self.gpu, types.SimpleNamespace(ptr=self._stranded.pop()))


class Loan:
    """One scope's use of a stream."""

    def __init__(self, lender: Lender, stream: Any) -> None:
        self.lender = lender
        self.stream = stream
        self.enclosing: Any = None  # the stream that was current at the scope's entry
        # The *base* is the nearest enclosing stream that is not lent. None is the default stream.
        self.base: Any = None
        self.allocators: dict[int, Any] = {}  # what `using_allocator` chose in it, by thread
        self._end: Any = None  # recorded when the scope's body last stopped

    def start(self) -> None:
        """Put later work after every scope that has closed, and after the enclosing stream's."""
        gpu = self.lender.gpu
        if not self.stream.is_capturing():  # a capture may not be tied to work outside it
            events.order(gpu, self.lender.join_stream, self.stream)
        if not is_default(self.enclosing):
            events.order(gpu, self.enclosing, self.stream)

    def stop(self, around: Any) -> None:
        """Put later scopes, and later work on `around`, after the work queued so far."""
        self._end = events.record(self.lender.gpu, self.stream)
        if not self.stream.is_capturing():
            self.precede(self.lender.join_stream)
        self.precede(around)

    def precede(self, stream: Any) -> None:
        """Put later work on `stream` after what this loan had queued when it last stopped."""
        if not is_default(stream):
            events.wait(self.lender.gpu, stream, self._end)
