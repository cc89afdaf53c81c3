"""Steer a setting that another library keeps for each thread, and that its users change too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._backends.local import ThreadLocal, per_thread
from .._core.device import Device


class _Record:
    def __init__(self) -> None:
        self.id: int | None = None  # of the device that was last in force
        self.ours: Any = None  # the value that stands for it
        self.users: dict[int | None, Any] = {}  # by device, what is put aside


class Setting(ThreadLocal):
    """A value that the user has set belongs to the device that was in force at the time.

    It is put aside while another device is in force, and comes back with its own. So a user's
    `with` block survives an `await`, and tasks on other devices never see it.
    """

    record = per_thread(_Record)

    def follow(self, device: Device | None, ours: Any, swap: Callable[[Any], Any]) -> None:
        """`ours` stands for `device`. `swap` sets the library's value, and returns the old one."""
        record = self.record
        id = None if device is None else device.id
        if id == record.id:
            return
        found = swap(record.users.pop(id, ours))
        if record.id is None or found != record.ours:
            record.users[record.id] = found
        record.id = id
        record.ours = ours
