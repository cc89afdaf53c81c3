"""Let workers take turns in whichever of the source, transform and collate cannot be shared."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from .._errors import type_name
from . import handles, isolation, sample
from .per_worker import lost_call
from .plan import Plan
from .watch import Change, Watch, is_cache_of_one, may_be_scratch

# Loaders that share a handle, as a training and a validation set may, must share a lock too.
_locks: weakref.WeakValueDictionary[tuple[int, object], Any] = weakref.WeakValueDictionary()
_registry = threading.RLock()
_QUIETLY = "To keep this without the warning, pass thread_safe=False."


class Turns:
    """One pass's locks. Each role is looked at before its first call and after, then watched."""

    def __init__(self, plan: Plan) -> None:
        holders = {"source": plan.source.data, "transform": plan.transform, "collate": plan.collate}
        self._holders = {role: each for role, each in holders.items() if each is not None}
        self._indexable, self._workers = plan.source.indexable, plan.workers
        self._unsafe = plan.unsafe
        self._own = threading.RLock()
        self.shared = threading.RLock()
        self.serial: set[str] = set()  # the roles that are called by one thread at a time
        self.unseen: set[str] = set()  # the roles that may yet open a handle in their first call
        self._tried: set[str] = set()  # those of them that have had one call already
        self._found: dict[str, dict[str, Any]] = {}
        self.watches: dict[str, Watch] = {}
        self.warnings: list[str] = []
        self.tied = False  # whether a handle works on the consumer's thread alone
        self.first_done = threading.Event()  # no other sample is begun before the first is loaded
        if plan.workers and plan.thread_safe is None:
            self.unseen.update(role for role in self._holders if not self._look(role))
            self.serial |= plan.unsafe
            for role in self.unseen - plan.unsafe if plan.workers > 1 else ():
                self.watches[role] = Watch(self._holders[role], role)
        elif plan.workers and not plan.thread_safe:
            self._serialise(set(self._holders), list(self._holders.values()))
        if not self.unseen:
            self.first_done.set()
        for role, holder in self._holders.items() if plan.workers else ():
            if (call := lost_call(holder)) is not None:
                self.warnings.append(
                    f"{role}.{call}() changed only this thread's object, and each worker builds"
                    " its own. Call it inside the function that you give to per_worker."
                )

    def needs_consumer(self) -> bool:
        """Whether to load on the consumer's thread, which alone outlives the pass.

        A source that opens an SQLite connection at its first sample will need it in the next pass.
        """
        if self.tied or not self._indexable or "source" not in self.unseen:
            return self.tied
        reached = handles.reachable(self._holders["source"], "")
        return any(handles.library_of(each) == "sqlite3" for _, each in reached)

    def guard(self, role: str, function: Any) -> Any:
        """`function`, or where that is needed a version of it that waits for its turn."""
        if role in self.unseen or role in self.serial:
            return functools.partial(self._call, role, function)
        return function

    def in_turn(self, call: Callable[[], Any]) -> Any:
        """Open or close a worker's own object, which may be from a single-threaded library."""
        with self.shared if self.serial else contextlib.nullcontext():
            return call()

    def _call(self, role: str, function: Callable[[Any], Any], argument: Any) -> Any:
        if role not in self.unseen and role not in self.serial:
            return function(argument)
        with self._own, self.shared:
            if role in self.unseen:
                result = self._first_call(role, function, argument)
            else:
                result = function(argument)
            if role == "source" and role in self.serial and "item" not in self._found:
                # A member of an archive, or an image not yet decoded, goes on using the handle.
                self._found["item"] = handles.find(result, "item")
                self.serial.update(self._holders if self._found["item"] else ())
            if self.unseen <= {"collate"}:
                self.first_done.set()
            return result

    def _first_call(self, role: str, function: Callable[[Any], Any], argument: Any) -> Any:
        watch, cursor = self.watches.get(role), sample.cursor.get()
        assert cursor is not None
        cursor.seeded = None
        with isolation.noting_seeds() if watch else contextlib.nullcontext():
            result = function(argument)
        if self._look(role):
            self.watches.pop(role, None)
        elif watch and cursor.seeded:
            problem = f"The {role} seeds the global generator of {cursor.seeded}"
            cure = "Pass isolate_random=True, to load in parallel and spare your program's draws."
            self._found_unsafe(role, problem, cure)
        elif watch:
            changes = watch.after_call()
            self._judge(role, changes, "")
            if is_cache_of_one(changes):  # its next entry would come too late to tell
                self.serial.add(role)
            elif any(map(may_be_scratch, changes)) and role not in self._tried:
                self._tried.add(role)  # one more call alone will show
                return result
        self.unseen.discard(role)
        return result

    def check(self) -> None:
        """Between batches, see what has been stored since the first call."""
        for role, watch in self.watches.copy().items():
            if role not in self.unseen:
                late = "" if role in self.serial else " Some batches of this pass may be wrong."
                self._judge(role, watch.changes(), late)

    def _judge(self, role: str, changes: list[Change], late: str) -> None:
        for change in changes:
            if found := handles.find(change.value, change.path):
                problem = f"{next(iter(found))} was opened during the pass"
            elif change.overwrites:
                problem = f"{change.path} was replaced during the pass"
            else:
                continue
            cure = f"To load in parallel, make the {role} with devicestack.per_worker(lambda: ...)."
            self._found_unsafe(role, problem, cure + late)
            break

    def _found_unsafe(self, role: str, problem: str, cure: str) -> None:
        self.serial.add(role)
        self._unsafe.add(role)
        self.watches.pop(role, None)
        self.warnings.append(
            f"{problem}, and workers share it. So the {role} is now called by one worker at a time."
            f" {cure} {_QUIETLY}"
        )

    def _look(self, role: str) -> bool:
        """Whether there is nothing more to find out about the role."""
        found = self._found[role] = handles.find(self._holders[role], role)
        tied = next(filter(handles.is_tied_to_thread, found.values()), None)
        if role == "source" and not self._indexable and tied is None:
            return True  # one thread reads it, which matters only if another role shares a handle
        if not found:
            return False
        roles = {role}
        if {*map(id, found.values())} & {*map(id, self._found["source"].values())}:
            roles.add("source")
        self._serialise(roles, list(found.values()))
        self.tied |= tied is not None
        path, handle = next(each for each in found.items() if tied is None or each[1] is tied)
        if self._workers > 1 or tied is not None:
            self.warnings.append(_advice(role, path, handle, tied is not None))
        return True

    def _serialise(self, roles: set[str], shared: list[Any]) -> None:
        names = [handles.library_of(each) for each in shared]
        keys: list[object] = [name for name in names if name in handles.SINGLE_THREADED]
        keys += map(id, shared)
        with _registry:
            known = (_locks.get((os.getpid(), key)) for key in keys)
            self.shared = next(filter(None, known), self.shared)
            _locks.update({(os.getpid(), key): self.shared for key in keys})
        self.serial |= roles


def _advice(role: str, path: str, handle: Any, tied: bool) -> str:
    library = handles.library_of(handle)
    if tied:
        problem = f"{path} is a {type_name(handle)}, so batches load without workers."
        return f"{problem} {handles.THREAD_CURE}"
    if library in handles.SINGLE_THREADED:
        reason = f"{path} is from {library}, which crashes if two threads use it at once"
        cure = "Even per_worker cannot help: to load in parallel, make a DataLoader the source."
    else:
        reason = f"{path} is a {type_name(handle)}, which threads may not be able to share"
        cure = (
            "To load in parallel, open it with devicestack.per_worker(lambda: ...), or pass"
            " thread_safe=True if sharing it is safe."
        )
    return f"{reason}. So the {role} is called by one worker at a time. {cure} {_QUIETLY}"
