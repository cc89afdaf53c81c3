"""Steer a setting that another library keeps for each thread, and that its users change too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from .._backends.thread_local import ThreadLocal, per_thread
from .._core.device import Device
from .._core.stack import entries
from .._core.thread import local

F = TypeVar("F", bound=Callable[..., Any])


def at_every_entry(follower: F) -> F:
    """Have `steer` call this follower for each scope, even one for the device already in force."""
    vars(follower)["at_every_entry"] = True
    return follower


class _Record:
    def __init__(self) -> None:
        self.unscoped: dict[Any, Any] = {}  # what is put aside for code outside any scope
        # Where the value in force is put aside: a dictionary, and the key in it.
        self.store = self.unscoped
        self.key: tuple[_Record, Device | None] = self, None
        self.ours: Any = None  # the value that stands for the device in force


class Setting(ThreadLocal):
    """A value that the user has set belongs to the scope that was in force at the time.

    It is put aside while another scope is in force, and comes back with its own. So a user's `with`
    block survives an `await`, tasks in other scopes never see it, and it ends with its scope.
    """

    record = per_thread(_Record)

    def follow(self, device: Device | None, ours: Any, swap: Callable[[Any], Any]) -> None:
        """`ours` stands for `device`. `swap` sets the library's value, and returns the old one."""
        record = self.record
        scoped = (entry for entry in entries(local.thread.announced) if entry.scope is not None)
        entry = None if device is None else next(scoped, None)
        store, key = record.unscoped if entry is None else entry.notes, (record, device)
        if store is record.store and key == record.key:
            return
        found = swap(store.pop(key, ours))
        if record.key[1] is None or found != record.ours:
            record.store[record.key] = found
        record.store, record.key, record.ours = store, key, ours
