"""Make loaders that share a dataset take turns in it, a batch at a time.

A training and a validation loader often share one. A call names all that it may use, and takes
them together, so there is no order of locks to get wrong. Nor is there a lock for Ctrl-C to leave
held: a call puts itself on a list, and steps back if an earlier one is in its way.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..latch import Latch

Keys = frozenset[object]  # the `id`s of objects, or names for what is global
_RECHECK = 0.1  # seconds; a call that Ctrl-C ends may leave the list without waking its waiters


@dataclass(slots=True, eq=False)
class _Turn(Latch):
    keys: Keys
    passes: tuple[object, ...]  # as a cursor lists them
    thread: int = field(default_factory=threading.get_ident)

    def must_wait_for(self, other: _Turn) -> bool:
        # A source may run a loader of its own. It waits for that loader's calls, so they must not
        # wait for it.
        is_inside = other.thread == self.thread or other.passes[-1] in self.passes[:-1]
        return not is_inside and not self.keys.isdisjoint(other.keys)


_calls: dict[_Turn, None] = {}  # the oldest first
if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=_calls.clear)


def alone_with(
    keys: Keys, passes: tuple[object, ...], function: Callable[..., Any], *args: Any
) -> Any:
    """`function(*args)`, at a time when no other thread's call has any of `keys`."""
    if not keys:
        return function(*args)
    while True:
        call = _Turn(keys, passes)
        try:
            _calls[call] = None
            listed = list(_calls.copy())
            earlier = listed[: listed.index(call)]
            if (other := next(filter(call.must_wait_for, earlier), None)) is None:
                return function(*args)
        finally:
            _calls.pop(call, None)  # Ctrl-C cannot come before this line, but may skip the next
            call.set()
        while other in _calls:
            other.block(_RECHECK)
