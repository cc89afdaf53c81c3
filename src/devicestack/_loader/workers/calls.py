"""The calls of users' code that loaders are making now, and which of them wait for which.

A dataset may itself read from a loader. Its call then cannot end before that loader's call has.
`turns` and `forks` both hold calls back, so both must know of this, or they would deadlock.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field

from ..batch.job import BatchJob


@dataclass(slots=True, eq=False)
class Wait:
    """A consumer that is waiting for a job."""

    job: BatchJob | None
    thread: int | None  # None for a task, whose thread runs other code meanwhile
    caller: Call | None  # the call that this consumer's code is part of


@dataclass(slots=True, eq=False)
class Call(Wait):
    """A call of the user's code, which does `job`. Whoever made the call waits for it."""

    # What no other loader may use meanwhile: each object's `id`, with a name for messages.
    shared: Mapping[object, str] = field(default_factory=dict)
    is_paused: bool = True  # whether it is outside the user's code, and will ask before it enters

    def contains(self, other: Wait) -> bool:
        return other.thread == self.thread or other.caller is self


# Ctrl-C could leave a lock held, so these have none. Readers take a copy.
running: dict[Call, None] = {}  # the oldest first
waits: dict[Wait, None] = {}
current: ContextVar[Call | None] = ContextVar("devicestack call", default=None)
if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=running.clear)
    os.register_at_fork(after_in_child=waits.clear)


def waits_for(job: BatchJob | None) -> list[Wait]:
    return [wait for wait in waits.copy() if wait.job is job]


def held_up_by(first: Wait, blocked: Mapping[Call, Call] | None = None) -> list[Wait]:
    """`first`, and every running call that cannot end before it has.

    `blocked` adds the calls that wait for a turn, each with the call that has that turn.
    """
    found = [first]
    for each in found:  # the list grows as it is read
        waiting = [each, *waits_for(each.job)]
        calls = [call for call in running.copy() if any(map(call.contains, waiting))]
        calls += [call for call, holder in (blocked or {}).items() if holder is each]
        found += [call for call in calls if call not in found]
    return found
