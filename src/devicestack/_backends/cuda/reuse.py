"""Keep CuPy from reusing a block of memory that another stream has yet to read.

CuPy's pool hands a freed block straight back to the stream that allocated it. Where that stream,
or the reader, is the default one, CUDA's own order makes this safe. Two cases are left:

    with device(0, stream="new"):       with device(0, stream=mine):
        x = load()                          x = load()
    with device(0, stream="new"):           with device(0, stream="new"):
        x = f(x)                                x = f(x)

On the left, the old `x` goes back to the first stream, which another task may have borrowed by
now. Any code may drop the last reference to `x`: a future, another thread, or the collector. So we
wrap each block that a new stream allocates, and the wrapper tells us when the block is freed. The
block is then *held* until the work that was queued at that moment has ended. Neither the host nor a
stream waits for that.

On the right, `x` was made before any new stream and has no wrapper. A memory hook sees its free,
and makes `mine` wait.

A CUDA graph keeps the addresses that its capture used, and nothing tells us when the graph is
dropped. So a block that a capture has allocated or freed is kept for good.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import cupy

from ..._errors import DeviceUnavailableError, type_name
from . import events
from .capture import relaxed

if TYPE_CHECKING:
    from .stream_loans import Lender, Loan

MAX_HELD = 256 << 20  # bytes on each GPU. Past that, streams wait so that blocks can be reused
_thread_allocator = cupy.cuda.memory._get_thread_local_allocator
_set_thread_allocator = cupy.cuda.memory._set_thread_local_allocator
_guards: dict[int, Guard] = {}  # by the handle of each stream that is lent
_all_guards: weakref.WeakSet[Guard] = weakref.WeakSet()
_in_graphs: list[Any] = []
# CuPy's pool keeps a freed block for its own stream, and `cudaFree` waits for the whole GPU.
_SAFE_TO_HOLD = cupy.cuda.memory.PooledMemory, cupy.cuda.Memory, cupy.cuda.ManagedMemory


class _Block(NamedTuple):
    pointer: Any  # CuPy's own. The pool gets the block back when nothing holds this
    handle: int  # of the stream that allocated it
    base: Any  # that stream's `Loan.base`, which may read the block after the scope


class Guard:
    """Holds the freed blocks of one GPU's new streams. It shares its lender's lock."""

    def __init__(self, lender: Lender) -> None:
        self._lender = lender
        self._bases: dict[int, Any] = {}  # by the handle of each lent stream
        self._freed: deque[_Block] = deque()  # held, not yet counted, and needing no lock
        self._dropped: list[_Block] = []  # held, with no events yet
        self._awaiting: list[_Block] = []  # held until `_events` are reached
        self._events: list[Any] = []
        self._held_bytes = 0
        self._unfollowed: list[Any] = []  # bases that may still read a block that was let go
        _all_guards.add(self)

    def lent(self, stream: Any) -> None:
        _guards[stream.ptr] = self

    def follow_bases(self) -> bool:
        """Put later scopes after the bases that may still read a block. False if that must wait.

        A stream that waited for a base in the middle of a capture would be drawn into the capture.
        """
        if any(base.is_capturing() for base in self._unfollowed):
            return False
        while self._unfollowed:
            events.order(self._lender.gpu, self._unfollowed.pop(), self._lender.join_stream)
        return True

    def taken_back(self, stream: Any) -> None:
        del _guards[stream.ptr]
        self._bases.pop(stream.ptr, None)
        self._let_go_if_no_scope_is_open()

    def enter(self, loan: Loan) -> Callable[[], None]:
        """Watch this thread's memory while it is on the loan's stream. Call the result to stop."""
        self._bases[loan.stream.ptr] = loan.base
        thread, displaced = threading.get_ident(), _thread_allocator()
        _set_thread_allocator(_Allocator(loan.allocators.get(thread, _chosen_allocator())))
        hook = None if loan.base is None else _OrderBaseAtFree(loan).__enter__()

        def leave() -> None:
            # A task may await inside `using_allocator`, and its next step must get that allocator.
            loan.allocators[thread] = _chosen_allocator()
            _set_thread_allocator(displaced)
            if hook is not None:
                hook.__exit__(None, None, None)

        return leave

    def allocate(self, allocator: Any, size: int, stream: Any) -> Any:
        if stream.is_capturing():
            with relaxed():
                _in_graphs.append(pointer := allocator(size))
            return pointer
        if self._freed or self._held_bytes:
            self._let_go_of_what_was_read()
        try:
            pointer = allocator(size)
        except cupy.cuda.memory.OutOfMemoryError:
            self.let_go_now()
            pointer = allocator(size)
        _check_memory(pointer)
        owner = _Owner(self, _Block(pointer, stream.ptr, self._bases.get(stream.ptr)))
        whole = pointer.mem
        wrapped = cupy.cuda.UnownedMemory(whole.ptr, whole.size, owner, self._lender.gpu)
        return cupy.cuda.MemoryPointer(wrapped, pointer.ptr - whole.ptr)

    def hold(self, block: _Block) -> None:
        """A block has been freed. That can happen on any thread, and under anybody's lock.

        So this method waits neither for the GPU nor for the lender's lock.
        """
        stream = cupy.cuda.get_current_stream(self._lender.gpu)
        with contextlib.suppress(cupy.cuda.runtime.CUDARuntimeError):  # after a fork
            # Asking about a default stream could create a CUDA context.
            if stream.ptr > events.PER_THREAD and stream.is_capturing():
                _in_graphs.append(block.pointer)
                return
        self._freed.append(block)
        if self._lender.lock.acquire(blocking=False):
            try:
                self._let_go_if_no_scope_is_open()
            finally:
                self._lender.lock.release()

    def held_bytes(self) -> int:
        with self._lender.lock:
            self._count_freed()
            return self._held_bytes

    def _count_freed(self) -> None:
        while self._freed:
            block = self._freed.popleft()
            self._held_bytes += block.pointer.mem.size
            self._dropped.append(block)

    def _let_go_if_no_scope_is_open(self) -> None:
        """No wait is needed then: the next scope starts after all closed ones, and their bases."""
        if not self._lender.lent:
            blocks = self._take_all()
            self._unfollowed = list({*self._unfollowed, *_bases_of(blocks)})
            self._let_go(blocks)

    def _let_go_of_what_was_read(self) -> None:
        with self._lender.lock, relaxed():
            self._count_freed()
            while self._held_bytes:
                if not self._awaiting and self._is_time_to_ask():
                    self._awaiting, self._dropped = self._dropped, []
                    self._events = self._record_on_readers(self._awaiting)
                if not self._awaiting or not all(event.done for event in self._events):
                    break
                read, self._awaiting = self._awaiting, []
                self._let_go(read)
            if self._held_bytes > MAX_HELD:
                self.let_go_now()

    def _is_time_to_ask(self) -> bool:
        """Asking the readers costs CUDA calls for each of them, so small blocks go in batches."""
        is_batch = len(self._dropped) >= len(self._lender.lent) or self._held_bytes > MAX_HELD // 16
        return is_batch and not self._a_reader_is_capturing()

    def let_go_now(self) -> None:
        """Give the pool every held block, by making the streams that could reuse one wait."""
        lender = self._lender
        with lender.lock, relaxed():
            if self.held_bytes() and not self._a_reader_is_capturing():
                blocks = self._take_all()
                owners = {lender.lent.get(block.handle, lender.join_stream) for block in blocks}
                for event in self._record_on_readers(blocks):
                    for owner in owners:
                        events.wait(lender.gpu, owner, event)
                self._let_go(blocks)

    def _readers(self, blocks: list[_Block]) -> list[Any]:
        """The streams that may have been given one of these blocks to read."""
        return [self._lender.join_stream, *self._lender.lent.values(), *_bases_of(blocks)]

    def _a_reader_is_capturing(self) -> bool:
        """Such a stream cannot be asked about its earlier work, or made to wait for another's."""
        return any(each.is_capturing() for each in self._readers(self._awaiting + self._dropped))

    def _record_on_readers(self, blocks: list[_Block]) -> list[Any]:
        busy = [each for each in self._readers(blocks) if not each.done]
        return [events.record(self._lender.gpu, each) for each in busy]

    def _take_all(self) -> list[_Block]:
        self._count_freed()
        blocks, self._awaiting, self._dropped = self._awaiting + self._dropped, [], []
        return blocks

    def _let_go(self, blocks: list[_Block]) -> None:
        for block in blocks:
            self._held_bytes -= block.pointer.mem.size
            self._lender.note_free(block.handle)


def _bases_of(blocks: list[_Block]) -> set[Any]:
    return {block.base for block in blocks if block.base is not None}


def check_allocator() -> None:
    """Refuse an allocator that frees in stream order. Only the memory that it gives can tell."""
    allocator = _Allocator(None).__wrapped__
    if not isinstance(getattr(allocator, "__self__", None), cupy.cuda.MemoryPool):
        _check_memory(allocator(1))


def _check_memory(pointer: Any) -> None:
    if not isinstance(pointer.mem, _SAFE_TO_HOLD):
        raise DeviceUnavailableError(
            f"stream='new' cannot be used with an allocator that gives {type_name(pointer.mem)}, as"
            " RMM's and MemoryAsyncPool do: it could reuse memory that another stream has yet to"
            " read. Use a cupy.cuda.MemoryPool, or pass a stream of your own and order it yourself."
        )


def let_go_now(gpu: int) -> None:
    """Give every held block back to its pool, for `empty_cache`. The GPU must be current."""
    for guard in _guards_of(gpu):
        guard.let_go_now()


def held_bytes(gpu: int) -> int:
    """The size of the blocks that the program has freed, but CuPy's pool has not got back."""
    return sum(guard.held_bytes() for guard in _guards_of(gpu))


def _guards_of(gpu: int) -> list[Guard]:
    return [guard for guard in list(_all_guards) if guard._lender.gpu == gpu]


class _Allocator:
    """A proxy for a thread's allocator, while the thread is in a new stream."""

    def __init__(self, chosen: Any) -> None:
        self.chosen = chosen  # by `using_allocator`, or None
        found = chosen or cupy.cuda.get_allocator()
        self.__wrapped__: Any = found.__wrapped__ if isinstance(found, _Allocator) else found

    def __call__(self, size: int) -> Any:
        stream = cupy.cuda.get_current_stream()
        guard = _guards.get(stream.ptr)
        if guard is None or not size:
            return self.__wrapped__(size)
        return guard.allocate(self.__wrapped__, size, stream)


def _chosen_allocator() -> Any:
    """The allocator that the program has chosen for this thread, or None."""
    found = _thread_allocator()
    return found.chosen if isinstance(found, _Allocator) else found


class _Owner:
    """An owner lives for as long as any array uses its block, and then reports the free."""

    __slots__ = ("_block", "_guard")

    def __init__(self, guard: Guard, block: _Block) -> None:
        self._guard = guard
        self._block = block

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if not is_finalizing():
            self._guard.hold(self._block)


class _OrderBaseAtFree(cupy.cuda.MemoryHook):  # type: ignore[misc]
    """The base may reuse a block that it allocated, while the scope's stream still reads it.

    So whenever this thread frees a block, the base waits for the scope's stream.
    """

    def __init__(self, loan: Loan) -> None:
        self.name = f"devicestack {id(self)}"  # a thread cannot have two hooks of one name
        self._loan = loan

    def free_preprocess(self, device_id: int, mem_ptr: int, **_: int) -> None:
        loan = self._loan
        if device_id == loan.lender.gpu and not (
            loan.stream.is_capturing() or loan.base.is_capturing()
        ):
            events.order(device_id, loan.stream, loan.base)
