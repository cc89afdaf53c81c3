"""`Lease`: what `DevicePool.lease` returns, as a context manager and as a decorator."""

from __future__ import annotations

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from .._core import loops
from .._core.decorators import (
    DEFERRED,
    awaitable_like,
    check_decoratable,
    resumable_type,
    wrap_deferred,
)
from .._core.device import Device
from .._core.scope import device
from .._core.steps import Steps, async_generator_driver, generator_driver
from .._waiting import next_turn, until
from .held_slot import HeldSlot, JobShare, LeaseScope, is_inside_a_block
from .slots import Slots
from .thread_limits import one_more_thread

F = TypeVar("F", bound=Callable[..., Any])
# An event loop closes an abandoned async generator within this many turns of a `break`.
_TURNS_TO_CLOSE = 10


class Lease:
    """A lease serves one block at a time, and any number of calls of a decorated function."""

    def __init__(
        self, slots: Slots, devices: list[Device], stream: str | None, timeout: float | None
    ) -> None:
        self._slots = slots
        self._devices = devices
        self._stream = stream
        self._timeout = timeout
        self._in_use = threading.Lock()
        self._outlives_loops = False  # as a generator's does, which any thread may advance

    def __enter__(self) -> Device:
        with self._asking() as held:
            served = threading.Event()
            if not held.ask(served.set) and self._timeout != 0:
                if loops.in_task():
                    raise RuntimeError(
                        "Every slot is taken, and this lease would stop the event loop while it"
                        " waits. Write `async with pool.lease()`, or put `@pool.lease()` directly"
                        " above an `async def`."
                    )
                with one_more_thread():
                    served.wait(self._timeout)
            return self._open_scope(held)

    async def __aenter__(self) -> Device:
        for _ in range(_TURNS_TO_CLOSE):  # that block may be a generator's, which was just dropped
            if not is_inside_a_block(self._slots):
                break
            await next_turn()
        with self._asking() as held:
            await until(held.ask, self._timeout)
            return self._open_scope(held)

    # An exit waits for the GPU before it closes the scope, because every new stream that begins
    # later waits for the work of a scope that has closed.

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            work = self._held.end_block()
            if not _is_interruption(error):
                work.block()
        finally:
            self._end()

    async def __aexit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            work = self._held.end_block()
            if not _is_interruption(error) and not work.ended:
                await work.wait()
        finally:
            self._end()

    @contextlib.contextmanager
    def _asking(self) -> Iterator[HeldSlot]:
        """A `HeldSlot` that is ended if the entry fails, whether or not it has a slot by then."""
        if is_inside_a_block(self._slots):
            raise RuntimeError(
                "This code runs inside a lease of the same pool, so waiting for another could"
                " deadlock. Use the device that it has, get_device(), or lease after that block."
            )
        if not self._in_use.acquire(blocking=False):
            raise RuntimeError("This lease is in use. Call pool.lease() for each block.")
        self._held = HeldSlot(self._slots, self._devices, self._stream)
        try:
            if not self._outlives_loops:
                self._held.end_with_the_loop()
            yield self._held
        except BaseException:
            self._end()
            raise

    def _open_scope(self, held: HeldSlot) -> Device:
        if (leased := held.open_scope()) is None:
            raise TimeoutError(f"No slot came free in {self._timeout} s: {self._slots}")
        return leased

    def _end(self) -> None:
        try:
            self._held.end()
        finally:
            self._in_use.release()

    def _another(self, outlives_loops: bool = False) -> Lease:
        lease = Lease(self._slots, self._devices, self._stream, self._timeout)
        lease._outlives_loops = outlives_loops
        return lease

    def __call__(self, function: F) -> F:
        """Each call takes a slot. A generator holds one from its first step to its last."""
        if isinstance(function, (staticmethod, classmethod)):
            return cast(F, type(function)(self(function.__func__)))
        check_decoratable(function, "@pool.lease()")
        kind = resumable_type(function)
        leased = functools.wraps(function)(_LEASED[kind](self, function))
        if kind is None:
            return cast(F, leased)
        # This keeps the lease's scope to the body, on whichever thread takes each step.
        return cast(F, device(None)(leased))


def _is_interruption(error: BaseException | None) -> bool:
    """A cancellation, a Ctrl-C or a generator's close, none of which may be kept waiting."""
    return error is not None and not isinstance(error, Exception)


Function = Callable[..., Any]


def _leased_call(model: Lease, function: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        lease = model._another()
        with lease:
            result = function(*args, **kwargs)
            if type(result) not in DEFERRED:
                return result
            # It has returned a generator or a coroutine, which now needs the slot.
            scope = cast(LeaseScope, lease._held.scope)
            share = cast(JobShare, scope._share_with_job())
        scope.block = share.holder
        return wrap_deferred(result, function, lambda: _LeasedSteps(model, scope, share))

    return call


def _leased_coroutine(model: Lease, function: Function) -> Function:
    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        async with model._another():
            return await function(*args, **kwargs)

    return coroutine


def _leased_generator(model: Lease, function: Function) -> Function:
    drive = generator_driver(lambda generator: (_LeasedSteps(model), generator))

    def generator(*args: Any, **kwargs: Any) -> Any:
        with model._another(outlives_loops=True):
            return (yield from drive(function(*args, **kwargs)))

    return awaitable_like(function, generator)


def _leased_async_generator(model: Lease, function: Function) -> Function:
    return async_generator_driver(function, lambda: _LeasedSteps(model), around=model._another)


_LEASED: dict[type | None, Callable[[Lease, Function], Function]] = {
    None: _leased_call,
    types.CoroutineType: _leased_coroutine,
    types.GeneratorType: _leased_generator,
    types.AsyncGeneratorType: _leased_async_generator,
}


class _LeasedSteps(Steps):
    """The steps of a generator that holds a slot. Its reader may abandon it at any `yield`."""

    def __init__(
        self, model: Lease, scope: LeaseScope | None = None, share: JobShare | None = None
    ) -> None:
        super().__init__(scope)
        self._share = share
        self._idle, self._key = model._slots.idle_generators, object()

    def run(self, method: Callable[[Any], Any], value: Any, awaits: bool) -> Any:
        self._idle.forget(self._key)
        is_at_await = False
        try:
            result = super().run(method, value, awaits)
            is_at_await = awaits
            return result
        finally:
            if not is_at_await:  # an async generator's `yield` comes here as a `StopIteration`
                self._idle.suspended(self._key)

    def close(self) -> None:
        self._idle.forget(self._key)
        super().close()
        if self._share is not None:
            self._share.release()
