"""The places of a `DevicePool`, and the queue for them. It knows neither CUDA nor event loops."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable

from .._core.device import Device


class Ticket:
    """One request for a place."""

    device: Device | None = None  # of its place, while it has one


class Places:
    def __init__(self, devices: list[Device], per_device: int) -> None:
        self.per_device = per_device
        self.busy = dict.fromkeys(devices, 0)
        self.queue: OrderedDict[Ticket, Callable[[], None]] = OrderedDict()  # oldest first
        # The garbage collector can end an abandoned lease in any thread, even inside `_serve`.
        self._lock = threading.RLock()
        self._serving = False

    def ask(self, ticket: Ticket, wake: Callable[[], None]) -> bool:
        """Join the queue, and say whether there was a place at once. `wake` is called with it."""
        with self._lock:
            self.queue[ticket] = wake
            self._serve()
            return ticket.device is not None

    def give_up(self, ticket: Ticket) -> None:
        """Leave the queue or free the place, whichever the ticket has by now."""
        with self._lock:
            self.queue.pop(ticket, None)
            device, ticket.device = ticket.device, None
            if device is not None:
                self.busy[device] -= 1
                self._serve()

    def _serve(self) -> None:
        if self._serving:
            return
        self._serving = True
        try:
            while self.queue and min(self.busy.values()) < self.per_device:
                ticket, wake = self.queue.popitem(last=False)
                ticket.device = min(self.busy, key=self.busy.__getitem__)
                self.busy[ticket.device] += 1
                wake()
        finally:
            self._serving = False
