"""Keep two threads from using one object at once, whichever loaders they work for.

A training and a validation loader often share a dataset or a file. A call names all that it may
use, and takes them together, so there is no order of locks to get wrong.
"""

from __future__ import annotations

import os
import threading
from typing import NamedTuple

Keys = frozenset[object]  # the `id`s of objects, and the names of whole libraries


class _Call(NamedTuple):
    running: threading.Lock  # held until the call ends
    thread: int
    keys: Keys
    passes: tuple[object, ...]  # as a cursor lists them

    def must_wait_for(self, other: _Call) -> bool:
        # A source may run a loader of its own, and then it is the one that waits.
        is_inside = other.thread == self.thread or other.passes[-1] in self.passes[:-1]
        return not is_inside and not self.keys.isdisjoint(other.keys)


class _Calls:
    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._lock = threading.RLock()

    def wait_for_turn(
        self, running: threading.Lock, keys: Keys, passes: tuple[object, ...]
    ) -> None:
        """Have `keys` alone until `running` is released.

        Hold it in a `with`. Ctrl-C can skip an exit that is written in Python, but not a lock's.
        """
        call = _Call(running, threading.get_ident(), keys, passes)
        while True:
            with self._lock:
                self._calls = [each for each in self._calls if each.running.locked()]
                other = next(filter(call.must_wait_for, self._calls), None)
                if other is None:
                    return self._calls.append(call)
            with other.running:
                pass


_calls = _Calls()
wait_for_turn = _calls.wait_for_turn
if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=_calls.__init__)  # type: ignore[misc]
