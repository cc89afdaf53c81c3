"""Hand work to another thread, with the submitter's scopes and in order with its streams."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Protocol, Self

from .. import _backends
from .._backends.thread_local import ThreadLocal
from .._errors import DeviceUnavailableError
from .stack import (
    EMPTY,
    ScopeEntry,
    chosen_in,
    detached,
    entries,
    new_entry,
    process,
    variable,
    wanted,
    with_workers_default,
    worker,
)
from .streams import NewStream, RawStream, ScopeStream
from .thread import local, on_gpu, read_default

if TYPE_CHECKING:
    from .._backends.cuda.streams import CudaStreams
    from .device import Device
    from .thread import Undo


class Share(Protocol):
    """A claim on a lease's slot. It also ends if it is dropped, as a cancelled job's is."""

    def release(self) -> object:
        """End the claim, once the GPU work that this thread has queued has ended."""


class _Running(ThreadLocal):
    shares: tuple[Share, ...] = ()  # those of the jobs that this thread is running
    initial: Device | None = None  # the GPU that a standard pool's initializer chose for it


running = _Running()


class Handoff:
    """What a submitter has: a stack, a real GPU and current streams.

    The job normally runs on those same streams, so that it is in order with the submitter both
    ways. A job that is to run `beside` its submitter has streams of its own, and so has one whose
    submitter uses a per-thread default stream. Those streams wait for the submitter's queued work.
    """

    def __init__(self, context: contextvars.Context | None = None, beside: bool = False) -> None:
        read_default()
        self.context = context  # None carries the stack alone
        self.top = with_workers_default(stack_in(context))
        if beside and self.top.streams:
            self.top = detached(self.top)
            self.top.streams = ()
        self.gpu = _backends.active.peek()  # for a stack that names none
        self._shares: list[Share] = []
        self._streams = self.top.streams
        self._events: dict[int, Any] = {}
        # A thread with no CUDA context has queued nothing.
        if self.gpu is not None and (owner := _backends.active.streams()) is not None:
            self._note_streams(owner, beside)

    def _note_streams(self, owner: CudaStreams, beside: bool) -> None:
        scoped = {each.gpu: each.stream for each in self._streams}
        for each in self.top.streams:
            # If the scope has ended when the job starts, the job runs on what was around it.
            base = each.loan.base if isinstance(each, NewStream) else None
            if base is not None and base is not owner.shared_default:
                self._streams = (RawStream(owner, each.gpu, base), *self._streams)
        for gpu, stream in owner.in_use(scoped).items():
            if beside or owner.is_per_thread(stream):
                with on_gpu(gpu) as memory:
                    self._events[gpu] = memory.record_event()
            elif stream is not scoped.get(gpu, owner.shared_default):
                self._streams += (_stream_for_job(owner, gpu, stream),)

    def hold_slots(self) -> Self:
        """Hold the slots of the enclosing leases from now on, for work that will run once."""
        self._shares = self._shares or self._new_shares()
        return self

    def _new_shares(self) -> list[Share]:
        scopes = [entry.scope for entry in entries(self.top) if entry.scope is not None]
        return [share for scope in scopes if (share := scope._share_with_job()) is not None]

    def call_holding(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `function`. The enclosing leases keep their slots until it returns."""
        shares, self._shares = self._shares or self._new_shares(), []
        outer, running.shares = running.shares, (*running.shares, *shares)
        try:
            return function(*args, **kwargs)
        finally:
            running.shares = outer
            for share in shares:
                share.release()

    def run(self, work: Callable[[], Any], device: Device | None = None) -> Any:
        """Run on one of the library's own threads. In a scope for `device`, finish its work too."""
        context = contextvars.copy_context() if self.context is None else self.context.copy()
        return context.run(self._run_and_stay, work, device)

    def _run_and_stay(self, work: Callable[[], Any], device: Device | None) -> Any:
        thread = local.thread
        top = self.top if device is None else new_entry(self.top, device, device)
        variable.set(top)
        # With no GPU to follow, go where a new thread would be, not where an earlier job left it.
        undo = self.begin(top, 0 if self.gpu is None and _backends.active.peek() else self.gpu)
        try:
            return work()
        finally:
            self.end(() if device is None else {device.id, *self._events} - {-1})
            thread.restore_but_stay(undo)

    def begin(self, top: ScopeEntry, gpu: int | None = None, anyway: bool = False) -> Undo:
        """Put the calling thread on the GPU of `top`, else `gpu`, after the submitter's work."""
        if wanted(top) is not None:
            gpu = wanted(top)
        elif gpu is None and self._streams:
            gpu = self.gpu
        match = local.thread.match_anyway if anyway else local.thread.match
        undo = match(top, gpu, self._streams)
        for each, event in self._events.items():
            with on_gpu(each) as memory:
                memory.wait(event)
        return undo

    def end(self, gpus: Iterable[int] = ()) -> None:
        """Wait for the work on `gpus`, and for any that the submitter's streams cannot follow."""
        backend, to_finish = _backends.active, set(gpus)
        owner = backend.streams() if self.gpu is not None or backend.has_context() else None
        if owner is not None and (gpus or self._events or owner.per_thread_default):
            to_finish |= {gpu for gpu, each in owner.in_use().items() if owner.is_per_thread(each)}
        for gpu in () if backend.virtual or backend.forked else to_finish:
            finish(gpu)


def _stream_for_job(owner: CudaStreams, gpu: int, current: Any) -> ScopeStream:
    """The submitter's current stream, where that is not its innermost scope's.

    A task that has outlived that scope may be on an outer scope's new stream. The job must borrow
    that one as the scope's own jobs do, or the scope could end without waiting for the job.
    """
    entered = local.thread.scope_stream(gpu)
    if isinstance(entered, NewStream) and entered.stream is current:
        return entered
    return RawStream(owner, gpu, current)


class Job(Handoff):
    """A call for a pool. It restores the worker's state, and pickles as the function alone."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        context: contextvars.Context | None = None,
    ) -> None:
        if args or kwargs:
            function = functools.partial(function, *args, **(kwargs or {}))
        self.__wrapped__ = function
        own = context_of(function) if context is None else None
        super().__init__(context if own is None else own)
        if own is not None:
            self.top = stack_in(own)  # the function will run under that, whatever is set here

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        thread, top, undo = local.thread, self.top, None
        used_by_initializer = variable.get().owner is thread
        if used_by_initializer and self.context is None and chosen_in(top) is None:
            top = variable.get()
        token = variable.set(top)
        try:
            with initializers_default():
                with contextlib.suppress(DeviceUnavailableError):  # the job may need no GPU
                    undo = thread.job_undo = self.begin(top)
                return self.call_holding(self.__wrapped__, *args, **kwargs)
        finally:
            variable.reset(token)
            if undo is not None:
                thread.job_undo = None
                self.end()
                thread.restore(undo, idle=True)

    def __copy__(self) -> Job:
        copy = object.__new__(Job)
        vars(copy).update(vars(self))
        return copy

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.__wrapped__,), 0)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


@contextlib.contextmanager
def initializers_default() -> Iterator[None]:
    """In this block, the GPU that a pool's initializer chose beats the process's default GPU."""
    before = worker.device
    if before is None and process.gpu is not None:
        worker.device = running.initial
    try:
        yield
    finally:
        worker.device = before


def finish(gpu: int) -> None:
    """Wait for the work that this thread has queued on `gpu`, so that any stream may read it."""
    with on_gpu(gpu) as memory:
        memory.finish(memory.record_event())


def stack_in(context: contextvars.Context | None) -> ScopeEntry:
    """The top of that context's stack, or with None of the running one's."""
    return variable.get() if context is None else context.get(variable, EMPTY)


def context_of(function: object) -> contextvars.Context | None:
    """The context that a `partial(context.run, ...)`, as `to_thread` submits, will switch to."""
    method = function.func if type(function) is functools.partial else function
    if type(method) is not types.BuiltinMethodType:  # reading an attribute could run user code
        return None
    return method.__self__ if type(method.__self__) is contextvars.Context else None


def runs_in_other_interpreters(executor: object) -> bool:
    """A pool of interpreters can send its workers a plain lambda, but not one inside a `Job`."""
    module = sys.modules.get("concurrent.futures.interpreter")
    return module is not None and isinstance(executor, module.InterpreterPoolExecutor)
