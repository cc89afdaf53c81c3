"""The slots of a `DevicePool`, and the queue for them. It knows neither CUDA nor event loops.

Ctrl-C can stop any method here between two lines, which would leave a counter wrong. So this file
keeps sets, every step can be repeated, and `leave` finishes whatever an interrupted call began.
"""

from __future__ import annotations

import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable

from .._core.device import Device
from .idle_generators import IdleGenerators

_numbers = itertools.count()


class Ticket:
    """One request for a slot on any of `devices`."""

    def __init__(self, devices: list[Device]) -> None:
        self.devices = devices
        self.device: Device | None = None  # of its slot, while it has one
        self.number = 0  # its position in the queue
        self.holders: set[object] = set()  # the ticket lasts until all of these have left


class Slots:
    def __init__(self, devices: list[Device], per_device: int) -> None:
        self.per_device = per_device
        self.taken: dict[Device, set[Ticket]] = {device: set() for device in devices}
        self.waiting: dict[Ticket, Callable[[], None]] = {}  # with the call that wakes each
        self.idle_generators = IdleGenerators(self.waiting)
        # A ticket waits in the queue of each of its devices. The oldest is first.
        self._queues: dict[Device, OrderedDict[Ticket, None]] = {d: OrderedDict() for d in devices}
        # The garbage collector can end an abandoned lease in any thread, even inside `_serve`.
        self._lock = threading.RLock()
        self._serving = False

    def ask(self, ticket: Ticket, wake: Callable[[], None]) -> bool:
        """Join the queue, and say whether a slot was free. `wake` is called on getting a slot."""
        with self._lock:
            ticket.number = next(_numbers)
            self.waiting[ticket] = wake
            for device in ticket.devices:
                self._queues[device][ticket] = None
            self._serve()
        if ticket.device is None:
            self.idle_generators.collect()
        return ticket.device is not None

    def join(self, ticket: Ticket, holder: object) -> bool:
        """Become one more holder of the ticket's slot. False if that has been given up."""
        with self._lock:
            if ticket.device is not None:
                ticket.holders.add(holder)
            return ticket.device is not None

    def leave(self, ticket: Ticket, *holders: object) -> None:
        """The last holder to leave frees the ticket's slot, or takes the ticket off the queue."""
        with self._lock:
            ticket.holders.difference_update(holders)
            if not ticket.holders:
                self._stop_waiting(ticket)
                for device in ticket.devices:
                    self.taken[device].discard(ticket)
                ticket.device = None
                self._serve()

    def __str__(self) -> str:
        taken = [f"{d!r} {len(tickets)}/{self.per_device}" for d, tickets in self.taken.items()]
        return f"<DevicePool {', '.join(taken)}, {len(self.waiting)} waiting>"

    def _stop_waiting(self, ticket: Ticket) -> None:
        for device in ticket.devices:
            self._queues[device].pop(ticket, None)
        self.waiting.pop(ticket, None)

    def _serve(self) -> None:
        if self._serving:
            return
        try:
            self._serving = True
            while (ticket := self._next_in_turn()) is not None:
                device = ticket.device or min(ticket.devices, key=lambda d: len(self.taken[d]))
                ticket.device = device
                self.taken[device].add(ticket)
                self.waiting[ticket]()
                self._stop_waiting(ticket)
        finally:
            self._serving = False

    def _next_in_turn(self) -> Ticket | None:
        """The oldest ticket that one of the free slots would suit."""
        firsts = [
            next(iter(queue))
            for device, queue in self._queues.items()
            if queue and len(self.taken[device]) < self.per_device
        ]
        return min(firsts, key=lambda ticket: ticket.number, default=None)
