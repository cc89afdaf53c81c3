"""One stay in a place of a `DevicePool`: its scope, and whoever keeps the place taken.

A place is held by the lease's block, by each job that the block gave to a pool of threads, and by
the GPU work that any of them queued. Each of those has a `Share`, and the last to go frees it.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from .._core import exit_matching, loops
from .._core.device import Device
from .._core.handoff import running
from .._core.loops.hook import NO_HOOK, Hook
from .._core.queued_work import QueuedWork, queued_work
from .._core.scope import Scope
from .._core.stack import frames, variable
from .places import Places, Ticket


class Share:
    """One holder's claim on a ticket.

    It also ends if it is dropped. That frees the place of a job that was cancelled in its pool's
    queue, and of a block whose exit was cut short by Ctrl-C.
    """

    def __init__(self, places: Places, ticket: Ticket) -> None:
        self.holder = object()
        self._leave = functools.partial(places.leave, ticket, self.holder)
        self._if_dropped = weakref.finalize(self, self._leave)
        self._if_dropped.atexit = False

    def release_after(self, work: QueuedWork) -> None:
        if work.subscribe(self._leave):
            self._leave()
        self._if_dropped.detach()


class JobShare(Share):
    def __init__(self, scope: LeaseScope) -> None:
        super().__init__(scope.places, scope.ticket)
        self.scope = scope

    def release(self) -> None:
        """End it, once the GPU work that this thread has queued has ended."""
        device, work = self.scope.ticket.device, QueuedWork(-1)
        try:
            # A block that is still open waits for that work itself, at its exit.
            if device is not None and self.scope.block in (None, self.holder):
                work = queued_work(device.id)
        finally:
            self.release_after(work)


class LeaseScope(Scope):
    """The scope of one tenancy. Tasks and jobs that inherit it find the place through it."""

    __slots__ = ("block", "places", "ticket")

    def __init__(self, places: Places, ticket: Ticket, block: object, stream: str | None) -> None:
        self.places = places
        self.ticket = ticket
        self.block: object = block  # the block's holder, or None once the block has ended
        self._choice = ticket.device
        self._stream = stream
        self._entries = {}

    def _share_with_job(self) -> JobShare | None:
        share = JobShare(self)
        return share if self.places.join(self.ticket, share.holder) else None


def is_inside_a_block(places: Places) -> bool:
    """Whether the running code is in an open lease of this pool, or was started in one."""
    scopes = [frame.scope for frame in frames(variable.get())]
    leases = [each for each in scopes if isinstance(each, LeaseScope) and each.places is places]
    return any(each.block in each.ticket.holders for each in leases)


class Tenancy:
    """One block's wait for a place, and its stay there. `end` is right at any stage."""

    def __init__(self, places: Places, devices: list[Device], stream: str | None) -> None:
        self._places = places
        self._ticket = Ticket(devices)
        self._share = Share(places, self._ticket)
        self._ticket.holders.add(self._share.holder)
        self._stream_option = stream
        self.scope: LeaseScope | None = None
        self._stream: Any = None  # its own, if the pool gives one
        self._work: QueuedWork | None = None
        self._hook: Hook = NO_HOOK

    def end_with_the_loop(self) -> None:
        """A task that its loop leaves behind never runs its exit, so the loop's close stands in."""
        if (loop := loops.asyncio_loop()) is not None:
            self._hook = loops.hook_of(loop)
        if self._hook is not NO_HOOK:
            abandon = functools.partial(_call_if_alive, weakref.WeakMethod(self._free_place))
            self._hook.at_close[self._ticket] = abandon

    def ask(self, wake: Callable[[], None]) -> bool:
        # A job that outlived its block would otherwise wait for the very slot that it holds.
        for share in running.shares:
            if isinstance(share, JobShare) and share.scope.places is self._places:
                share.release()
        return self._places.ask(self._ticket, wake)

    def open_scope(self) -> Device | None:
        """Enter the scope of the place's device. Return None if the ticket has no place."""
        if self._ticket.device is None:
            return None
        scope = LeaseScope(self._places, self._ticket, self._share.holder, self._stream_option)
        device = scope._enter(caller=scope)
        self.scope = scope
        if (own := variable.get().own_stream) is not None:
            self._stream = own.stream
        return device

    def end_block(self) -> QueuedWork:
        """The GPU work that the block has queued. A task that it started may now take a lease."""
        if self._work is None:
            self._work = QueuedWork(-1)  # none, should CUDA fail to say what was queued
            if self.scope is not None and (device := self._ticket.device) is not None:
                self.scope.block = None
                self._work = queued_work(device.id, self._stream)
        return self._work

    def end(self) -> None:
        """Close the scope. The place is free once the block's jobs and GPU work have ended."""
        try:
            if self.scope is not None:
                exit_matching.close(self.scope, self.scope)  # type: ignore[arg-type]
        finally:
            self._free_place()

    def _free_place(self) -> None:
        self._hook.at_close.pop(self._ticket, None)
        self._share.release_after(self.end_block())


def _call_if_alive(reference: weakref.WeakMethod[Callable[[], None]]) -> None:
    if (method := reference()) is not None:
        method()
