"""The streams that `stream="new"` borrows, and the safe reuse of the memory that they touch.

CuPy's pool hands a freed block straight back to the stream that allocated it, though another
stream may not have read it yet. With one stream that cannot happen. A new one adds two ways:

    x = load()
    with device(1, stream="new"):
        x = f(x)     # 1. The old x is freed in the scope, and the outer stream may reuse it.
    x = g(x)         # 2. f's result is freed outside, and this stream's next borrower may reuse it.

A memory hook closes both. It is on a thread only while a new stream is, so it sees the first free
and makes the outer stream wait. It cannot see the second. Instead it sees the next borrower get
that block again, and makes it wait then.
"""

from __future__ import annotations

import bisect
import threading
import weakref
from collections import deque
from typing import Any

import cupy

from . import events
from .state import free_cached

MAX_IDLE = 32
_hooks_of_this_thread = cupy.cuda.memory_hook.get_memory_hooks


class Lender:
    """One GPU's. Streams are reused, because the pool keeps freed blocks by stream."""

    def __init__(self, gpu: int) -> None:
        self.gpu = gpu
        self._idle: deque[Any] = deque()
        # The collector would destroy a lent stream along with an abandoned generator that needs it.
        self._lent: dict[StreamLoan, Any] = {}
        # Those past MAX_IDLE are let go. One that somebody else keeps alive is lent again.
        self._let_go: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._stranded = False  # whether some of those have arrays that will be freed unseen
        self._sweep_due = False  # whether their burst is over, so that this has probably happened

        self.allocated_by: dict[int, StreamLoan] = {}  # by address, until a free is seen
        self._escaped: list[int] = []  # those addresses whose loan has ended, in rising order
        self._escaped_lock = threading.RLock()

    def lend(self) -> StreamLoan:
        """A non-blocking stream that no scope is using. The GPU is current."""
        # With no stream lent the last burst is over, and with none idle another has begun.
        if self._stranded and (not self._lent or not self._idle):
            self._stranded, self._sweep_due = False, True
        try:
            stream = self._idle.pop()
        except IndexError:
            stream = self._another_stream()
        loan = StreamLoan(self, stream)
        self._lent[loan] = stream
        return loan

    def _another_stream(self) -> Any:
        try:
            return self._let_go.popitem()[1]
        except KeyError:
            return cupy.cuda.Stream(non_blocking=True)

    def take_back(self, loan: StreamLoan) -> None:
        with self._escaped_lock:
            for address in loan.addresses.copy():
                at = bisect.bisect_left(self._escaped, address)
                if self._escaped[at : at + 1] != [address]:
                    self._escaped.insert(at, address)
        loan.addresses.clear()
        self._idle.append(self._lent.pop(loan))
        self._trim()

    def _trim(self) -> None:
        """Giving memory to CUDA waits for the whole GPU, so do it only as a burst dies down."""
        has_surplus = len(self._idle) > MAX_IDLE
        if self._sweep_due and (has_surplus or not self._lent):
            self._sweep_due = False
            free_cached(self.gpu)
        if has_surplus:
            oldest = self._idle.popleft()  # whose last user's arrays are likeliest to be gone
            free_cached(self.gpu, oldest)
            self._let_go[oldest.ptr] = oldest
            self._stranded = self._stranded or bool(self._escaped)

    def reclaim(self, address: int, size: int) -> set[StreamLoan]:
        """The ended loans whose blocks lay here, and so were freed unseen.

        The pool joins free neighbours and cuts from their front, so the first allocation that
        touches such a block contains its start.
        """
        with self._escaped_lock:
            first = bisect.bisect_left(self._escaped, address)
            last = bisect.bisect_left(self._escaped, address + size, first)
            found = self._escaped[first:last]
            del self._escaped[first:last]
        return {loan for each in found if (loan := self.allocated_by.pop(each, None))}


class StreamLoan:
    """One scope's use of a stream. It lives on for as long as a block that it allocated."""

    def __init__(self, lender: Lender, stream: Any) -> None:
        self.lender = lender
        self.enclosing: Any = None  # the stream around it
        self.base: Any = None  # the nearest stream around it that is not borrowed
        self.end: Any = None  # a mark after its work, from when the scope's body last stopped
        self.addresses: set[int] = set()
        self._stream = weakref.ref(stream)  # a block must not keep a surplus stream alive

    @property
    def stream(self) -> Any:
        return self._stream()

    def watch_memory(self) -> None:
        """Keep this thread's frees and allocations from overtaking work on another stream."""
        hooks = _hooks_of_this_thread()
        hook = hooks.get(_Hook.name) or _Hook()
        hook.loans.append(self)
        hooks[_Hook.name] = hook

    def unwatch_memory(self) -> None:
        hooks = _hooks_of_this_thread()
        hook = hooks[_Hook.name]
        hook.loans.pop()
        if not hook.loans:
            hooks.pop(_Hook.name, None)

    def allocated(self, address: int, size: int) -> None:
        lender = self.lender
        for earlier in lender.reclaim(address, size):
            events.order(lender.gpu, earlier.base, self.stream)
        lender.allocated_by[address] = self
        self.addresses.add(address)

    def freeing(self, address: int) -> None:
        lender = self.lender
        allocator = lender.allocated_by.pop(address, None)
        if allocator is not None:
            allocator.addresses.discard(address)
        if allocator is self:
            return
        # The record is out of date if the block was freed unseen, so the base waits in any case.
        read = events.order(lender.gpu, self.stream, self.base)
        if allocator is not None and (its_stream := allocator.stream) is not None:
            events.wait(lender.gpu, its_stream, read)


class _Hook(cupy.cuda.MemoryHook):  # type: ignore[misc]
    """One thread's. It passes each event to the newest loan for that GPU."""

    name = "devicestack"

    def __init__(self) -> None:
        self.loans: list[StreamLoan] = []

    def malloc_postprocess(self, mem_ptr: int, mem_size: int, **_: int) -> None:
        # The `device_id` that CuPy 14.3 passes here is always the first GPU that used the pool.
        if mem_ptr and (loan := self._loan_on(cupy.cuda.runtime.getDevice())):
            loan.allocated(mem_ptr, mem_size)

    def free_preprocess(self, device_id: int, mem_ptr: int, **_: int) -> None:
        if loan := self._loan_on(device_id):
            loan.freeing(mem_ptr)

    def _loan_on(self, gpu: int) -> StreamLoan | None:
        for loan in reversed(self.loans):
            if loan.lender.gpu == gpu:
                return loan
        return None
