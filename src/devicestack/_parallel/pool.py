"""`DevicePool`, and the leases that turn its places into scopes."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

from .._checks import check_integer, check_timeout
from .._core import loops
from .._core.device import Device
from .._core.scope import Scope, device
from .._core.stack import frames, variable
from .._core.watch import Work, queued_work
from .._hardware.lists import resolve_devices
from .._typing import DevicesLike
from .._waiting import until
from .places import Places, Ticket


class DevicePool:
    """Shares devices between requests. Threads, asyncio and Trio can use one pool at once.

    Making one starts no GPU.

    Parameters
    ----------
    devices : list of DeviceLike, or str
        As for `resolve_devices`. `"all"` is every GPU, or the CPU if there is none.
    per_device : int
        How many leases each device can have at once.

    Examples
    --------
    >>> pool = DevicePool("cpu", per_device=2)
    >>> with pool.lease() as dev:
    ...     dev, pool.busy
    (<Device cpu>, {<Device cpu>: 1})
    """

    __module__ = "devicestack"

    def __init__(self, devices: DevicesLike, per_device: int = 1) -> None:
        per_device = check_integer("per_device", per_device, 1)
        self._places = Places(resolve_devices(devices), per_device)
        self._open: set[Scope] = set()  # the scopes of the leases whose blocks are running

    @property
    def devices(self) -> list[Device]:
        """In the order given."""
        return list(self._places.busy)

    @property
    def busy(self) -> dict[Device, int]:
        """How many places of each device are taken, by a block or by its unfinished GPU work."""
        return self._places.busy.copy()

    @property
    def waiting(self) -> int:
        """How many leases are waiting for a place."""
        return len(self._places.queue)

    def lease(self, timeout: float | None = None) -> Lease:
        """A scope for the least busy device, on a stream of its own.

        Enter it with `async with` in a task, and with a plain `with` in a thread. Places go to
        those who asked first. The block ends when its GPU work has, so its results are safe to
        read. A cancelled block ends at once, and keeps its place until that work has ended.

        Parameters
        ----------
        timeout : float, optional
            Seconds to wait for a place. 0 takes one only if it is free.

        Raises
        ------
        TimeoutError
            At entry, if no place came free in time.
        RuntimeError
            At entry, where waiting could deadlock: inside a lease of this pool, or in a plain
            `with` that would stop an event loop.
        """
        return Lease(self, check_timeout(timeout))

    def __repr__(self) -> str:
        places = self._places
        taken = ", ".join(f"{each!r} {n}/{places.per_device}" for each, n in self.busy.items())
        return f"<DevicePool {taken}, {self.waiting} waiting>"


class Lease:
    """What `DevicePool.lease` returns. It serves one block at a time."""

    def __init__(self, pool: DevicePool, timeout: float | None) -> None:
        self._pool = pool
        self._timeout = timeout
        self._in_use = threading.Lock()

    def __enter__(self) -> Device:
        with self._asking() as ticket:
            served = threading.Event()
            if not self._pool._places.ask(ticket, served.set) and self._timeout != 0:
                if loops.in_task():
                    raise RuntimeError(
                        "Every place is taken, and a plain `with pool.lease()` would stop this"
                        " event loop while it waits. Write `async with pool.lease()`."
                    )
                served.wait(self._timeout)
            return self._open_scope(ticket)

    async def __aenter__(self) -> Device:
        with self._asking() as ticket:
            await until(functools.partial(self._pool._places.ask, ticket), self._timeout)
            return self._open_scope(ticket)

    # An exit waits for the GPU before it closes the scope. Closing puts the enclosing stream behind
    # this lease's work, and every later lease on the GPU starts behind the enclosing stream.

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            self._note_work()
            if not _is_interruption(error):
                self._work.block()
        finally:
            self._close_scope(kind, error, traceback)

    async def __aexit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            self._note_work()
            if not _is_interruption(error) and not self._work.ended:
                await self._work.wait()
        finally:
            self._close_scope(kind, error, traceback)

    @contextlib.contextmanager
    def _asking(self) -> Iterator[Ticket]:
        """A ticket that is given up if the entry fails, whether or not it has a place by then."""
        if any(frame.scope in self._pool._open for frame in frames(variable.get())):
            raise RuntimeError(
                "This code runs inside a lease of the same pool, so waiting for another could"
                " deadlock. Use the device that it has, get_device(), or lease after that block."
            )
        if not self._in_use.acquire(blocking=False):
            raise RuntimeError("This lease is in use. Call pool.lease() for each block.")
        ticket = Ticket()
        try:
            yield ticket
        except BaseException:
            self._pool._places.give_up(ticket)
            self._in_use.release()
            raise

    def _open_scope(self, ticket: Ticket) -> Device:
        if ticket.device is None:
            raise TimeoutError(f"No place came free in {self._timeout} s: {self._pool!r}")
        self._ticket = ticket
        self._work = Work(ticket.device.id)  # none, should CUDA fail to say what was queued
        self._scope = device(ticket.device, stream="new")
        self._scope.__enter__()
        self._stream = variable.get().own_stream
        self._pool._open.add(self._scope)
        return ticket.device

    def _note_work(self) -> None:
        """The block has ended, so a task that it started may now ask for a lease of its own."""
        self._pool._open.discard(self._scope)
        stream, self._stream = self._stream, None
        if stream is not None:
            self._work = queued_work(stream.gpu, stream.stream)

    def _close_scope(self, *exception: Any) -> None:
        free_place = functools.partial(self._pool._places.give_up, self._ticket)
        try:
            self._scope.__exit__(*exception)
        finally:
            if self._work.subscribe(free_place):
                free_place()
            self._in_use.release()


def _is_interruption(error: BaseException | None) -> bool:
    """A cancellation, a Ctrl-C or a generator's close, none of which may be kept waiting."""
    return error is not None and not isinstance(error, Exception)
