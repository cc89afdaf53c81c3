"""Let workers take turns in whichever of the source, transform and collate cannot be shared.

Each of those three *roles* is looked at for handles. If it shows none, it goes *on trial*: its
first call runs alone, and then it is looked at again. From there on it is either parallel and
watched, or *serial*, which means that it is called by one thread at a time.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

from .._errors import type_name
from . import handles, isolation, sample
from .exclusion import Keys, alone_with
from .latch import Latch
from .per_worker import lost_call
from .plan import Plan
from .watch import Change, Watch, cache_of_one, may_be_scratch

# The `id`s of objects that a loader holds to be unsafe, for as long as it does. A second loader
# that has such an object must take turns from its very first sample.
_unsafe: weakref.WeakValueDictionary[int, Change] = weakref.WeakValueDictionary()
_QUIETLY = "To keep this without the warning, pass thread_safe=False."
_AGAIN = object()  # in place of a result: the call was not made, and must ask for its turn again


class Turns:
    """What one pass knows of its roles."""

    def __init__(self, plan: Plan, passes: tuple[object, ...]) -> None:
        holders = {"source": plan.source.data, "transform": plan.transform, "collate": plan.collate}
        self._holders = {role: each for role, each in holders.items() if each is not None}
        self._plan, self._passes = plan, passes
        self._own_key: Keys = frozenset(passes[-1:])  # a pass's roles take turns with each other
        self.serial: dict[str, Keys] = {}  # each such role, and what its calls must have alone
        self.on_trial: set[str] = set()
        self._called: set[str] = set()  # the roles that have had a call on trial
        self._watches: dict[str, Watch] = {}
        self._source_handles: dict[str, Any] = {}
        self._saw_an_item = False
        self._tied = False  # whether a handle works on the consumer's thread alone
        self.warnings: list[str] = []
        self.first_done = Latch()  # no other sample is begun before the first is loaded
        for role in self._holders if plan.workers else ():
            self._begin(role)

    def _begin(self, role: str) -> None:
        plan, holder = self._plan, self._holders[role]
        if (call := lost_call(holder)) is not None:
            self.warnings.append(
                f"{role}.{call}() changed only this thread's object, and each worker builds its"
                " own. Call it inside the function that you give to per_worker."
            )
        if plan.thread_safe is False or role in plan.unsafe or role in plan.suspects:
            self._serialise(role)
        if plan.thread_safe is not None or self._meet_handles(role) or self._has_one_reader(role):
            return
        self.on_trial.add(role)
        if role not in plan.unsafe:
            self._watches[role] = watch = Watch(holder, role)
            if any(id(owner) in _unsafe for owner in watch.owners()):
                self._serialise(role)

    def needs_consumer(self) -> bool:
        """Whether to load on the consumer's thread, which alone outlives the pass.

        A source that opens an SQLite connection at its first sample will need it in the next pass.
        """
        if self._tied or "source" not in self.on_trial:
            return self._tied
        reached = handles.reachable(self._holders["source"], "")
        return any(handles.library_of(each) == "sqlite3" for _, each in reached)

    def guard(self, role: str, function: Any) -> Any:
        """`function`, or where that is needed a version of it that waits for its turn."""
        if role in self.on_trial or role in self.serial:
            return functools.partial(self._wait_and_call, role, function)
        return function

    def in_turn(self, function: Callable[..., Any], *args: Any) -> Any:
        """Open or close a worker's own object, which may be from a single-threaded library."""
        keys = frozenset().union(*self.serial.copy().values())
        return alone_with(keys, self._passes, function, *args)

    def check(self) -> None:
        """Between batches, see what has been stored since the first call."""
        for role, watch in self._watches.copy().items():
            if role not in self.on_trial:
                late = "" if role in self.serial else " Some batches of this pass may be wrong."
                self._judge(role, watch.changes(), late)
            watch.narrow()

    def _keys(self, role: str) -> Keys | None:
        return self.serial.get(role, self._own_key if role in self.on_trial else None)

    def _wait_and_call(self, role: str, function: Callable[..., Any], *args: Any) -> Any:
        while (keys := self._keys(role)) is not None:
            result = alone_with(keys, self._passes, self._call, keys, role, function, *args)
            if result is not _AGAIN:
                return result
        return function(*args)

    def _call(self, keys: Keys, role: str, function: Callable[..., Any], *args: Any) -> Any:
        if keys is not self._keys(role):  # a trial has ended while this thread waited
            return _AGAIN
        on_trial = role in self.on_trial
        result = self._try(role, function, *args) if on_trial else function(*args)
        if role == "source" and role in self.serial and not self._saw_an_item:
            self._saw_an_item = True
            # A member of an archive, or an image not yet decoded, goes on using the handle.
            for other in self._holders if handles.find(result, "item") else ():
                self._serialise(other, *self.serial[role])
        if self.on_trial <= {"collate"} and not self.first_done.finished:
            self.first_done.set()
        return result

    def _try(self, role: str, function: Callable[..., Any], *args: Any) -> Any:
        """A call on trial, and the verdict."""
        watch, cursor = self._watches.get(role), sample.cursor.get()
        assert cursor is not None
        cursor.seeded = None
        with isolation.noting_seeds() if watch else contextlib.nullcontext():
            result = function(*args)
        if self._meet_handles(role):
            self._watches.pop(role, None)
        elif watch and cursor.seeded:
            self._serialise(role, cursor.seeded)
            problem = f"The {role} seeds the global generator of {cursor.seeded}"
            cure = "Pass isolate_random=True, to load in parallel and spare your program's draws."
            self._warn(role, problem, cure)
        elif watch:
            changes = watch.after_call()
            self._judge(role, changes, "")
            if cache := cache_of_one(changes):  # its next entry would come too late to tell
                self._condemn(role, cache, self._plan.suspects)
            elif any(map(may_be_scratch, changes)) and role not in self._called:
                self._called.add(role)
                return result  # it stays on trial, and the second call will show
        self.on_trial.discard(role)
        return result

    def _judge(self, role: str, changes: list[Change], late: str) -> None:
        for change in changes:
            if found := handles.find(change.value, change.path):
                problem = f"{next(iter(found))} was opened during the pass"
            elif change.overwrites:
                problem = f"{change.path} was replaced during the pass"
            else:
                continue
            self._condemn(role, change, self._plan.unsafe)
            cure = f"To load in parallel, make the {role} with devicestack.per_worker(lambda: ...)."
            self._warn(role, problem, cure + late)
            break

    def _condemn(self, role: str, change: Change, verdicts: dict[str, object]) -> None:
        # The record outlives the pass, and must not keep a shard or a file.
        verdicts[role] = _unsafe[id(change.owner)] = dataclasses.replace(change, value=None)
        self._serialise(role)

    def _warn(self, role: str, problem: str, cure: str) -> None:
        self._watches.pop(role, None)
        if self._plan.workers > 1:  # a lone worker takes turns only with other loaders'
            self.warnings.append(
                f"{problem}, and workers share it. So the {role} is now called by one worker at a"
                f" time. {cure} {_QUIETLY}"
            )

    def _has_one_reader(self, role: str) -> bool:
        return role == "source" and not self._plan.source.indexable

    def _meet_handles(self, role: str) -> bool:
        """Look for handles. If there are any that workers would share, take turns and warn."""
        found = handles.find(self._holders[role], role)
        if role == "source":
            self._source_handles = found
        tied = next(filter(handles.is_tied_to_thread, found.values()), None)
        if not found or (self._has_one_reader(role) and tied is None):
            return False
        self._serialise(role)
        if {*map(id, found.values())} & {*map(id, self._source_handles.values())}:
            self._serialise("source", *self.serial[role])
        self._tied |= tied is not None
        path, handle = next(each for each in found.items() if tied is None or each[1] is tied)
        if self._plan.workers > 1 or tied is not None:
            self.warnings.append(_advice(role, path, handle, tied is not None))
        return True

    def _serialise(self, role: str, *more: object) -> None:
        holder = self._holders[role]
        # An iterable may be waiting for another loader, which needs what the iterable holds.
        held = {id(holder)} if self._has_one_reader(role) else handles.shared_by(holder)
        self.serial[role] = self.serial.get(role, self._own_key).union(held, more)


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
