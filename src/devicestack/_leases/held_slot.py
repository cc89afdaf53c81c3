"""One lease's use of a slot of a `DevicePool`: its scope, and whoever keeps the slot taken.

A slot is held by the lease's block, by each job or `Thread` that the block started, and by the GPU
work that any of them queued. Each holder has a `Share`, and the slot is free once all have ended.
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
from .._core.stack import entries, variable
from .slots import Slots, Ticket


class Share:
    """One holder's claim on a ticket.

    A share also ends if it is dropped. That frees the slot of a job that was cancelled in its
    pool's queue, and of a block whose exit was cut short by Ctrl-C.
    """

    def __init__(self, slots: Slots, ticket: Ticket) -> None:
        self.holder = object()
        self._leave = functools.partial(slots.leave, ticket, self.holder)
        self._if_dropped = weakref.finalize(self, self._leave)
        self._if_dropped.atexit = False

    def release_after(self, work: QueuedWork) -> None:
        if work.subscribe(self._leave):
            self._leave()
        self._if_dropped.detach()


class JobShare(Share):
    def __init__(self, scope: LeaseScope) -> None:
        super().__init__(scope.slots, scope.ticket)
        self.scope = scope

    def release(self) -> None:
        """End the share, once the GPU work that this thread has queued has ended."""
        device, work = self.scope.ticket.device, QueuedWork(-1)
        try:
            # A block that is still open waits for that work itself, at its exit.
            if device is not None and self.scope.block in (None, self.holder):
                work = queued_work(device.id)
        finally:
            self.release_after(work)


class LeaseScope(Scope):
    """The scope of one `HeldSlot`. Tasks and jobs that inherit it find the slot through it."""

    __slots__ = ("block", "slots", "ticket")

    def __init__(self, slots: Slots, ticket: Ticket, block: object, stream: str | None) -> None:
        self.slots = slots
        self.ticket = ticket
        self.block: object = block  # the block's holder, or None once the block has ended
        self._choice = ticket.device
        self._stream = stream
        self._entries = {}

    def _share_with_job(self) -> JobShare | None:
        share = JobShare(self)
        return share if self.slots.join(self.ticket, share.holder) else None


def is_inside_a_block(slots: Slots) -> bool:
    """Whether the running code is in an open lease of this pool, or was started in one."""
    scopes = [entry.scope for entry in entries(variable.get())]
    leases = [each for each in scopes if isinstance(each, LeaseScope) and each.slots is slots]
    return any(each.block in each.ticket.holders for each in leases)


class HeldSlot:
    """One block's wait for a slot, and then its use of it. `end` may be called at any stage."""

    def __init__(self, slots: Slots, devices: list[Device], stream: str | None) -> None:
        self._slots = slots
        self._ticket = Ticket(devices)
        self._share = Share(slots, self._ticket)
        self._ticket.holders.add(self._share.holder)
        self._stream_option = stream
        self.scope: LeaseScope | None = None
        self._stream: Any = None  # its own, if the pool gives one
        self._work: QueuedWork | None = None
        self._hook: Hook = NO_HOOK

    def end_with_the_loop(self) -> None:
        """A task that its loop leaves behind never runs its exit, so closing the loop ends it."""
        if (loop := loops.asyncio_loop()) is not None:
            self._hook = loops.hook_of(loop)
        if self._hook is not NO_HOOK:
            abandon = functools.partial(_call_if_alive, weakref.WeakMethod(self._free_slot))
            self._hook.at_close[self._ticket] = abandon

    def ask(self, wake: Callable[[], None]) -> bool:
        # A job that outlived its block would otherwise wait for the very slot that it holds.
        for share in running.shares:
            if isinstance(share, JobShare) and share.scope.slots is self._slots:
                share.release()
        return self._slots.ask(self._ticket, wake)

    def open_scope(self) -> Device | None:
        """Enter the scope of the slot's device. Return None if the ticket has no slot."""
        if self._ticket.device is None:
            return None
        scope = LeaseScope(self._slots, self._ticket, self._share.holder, self._stream_option)
        device = scope._enter(caller=scope)
        self.scope = scope
        if (own := variable.get().own_stream) is not None:
            self._stream = own.stream
        return device

    def end_block(self) -> QueuedWork:
        """Return the block's queued GPU work. Tasks that the block started may now take leases."""
        if self._work is None:
            self._work = QueuedWork(-1)  # none, should CUDA fail to say what was queued
            if self.scope is not None and (device := self._ticket.device) is not None:
                self.scope.block = None
                self._work = queued_work(device.id, self._stream)
        return self._work

    def end(self) -> None:
        """Close the scope. The slot is free once the block's jobs and GPU work have ended."""
        try:
            if self.scope is not None:
                exit_matching.close(self.scope, self.scope)  # type: ignore[arg-type]
        finally:
            self._free_slot()

    def _free_slot(self) -> None:
        self._hook.at_close.pop(self._ticket, None)
        self._share.release_after(self.end_block())


def _call_if_alive(reference: weakref.WeakMethod[Callable[[], None]]) -> None:
    if (method := reference()) is not None:
        method()
