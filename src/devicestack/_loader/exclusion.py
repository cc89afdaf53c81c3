"""Keep two threads from using one object at once, whichever loaders they work for.

A training and a validation loader often share a dataset or a file. A call names all that it may
use, and takes them together, so there is no order of locks to get wrong.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

Keys = frozenset[object]  # the `id`s of objects, and the names of whole libraries


class _Calls:
    def __init__(self) -> None:
        self._running: list[tuple[int, Keys]] = []  # each after its thread
        self._ended = threading.Condition()

    @contextlib.contextmanager
    def alone_with(self, keys: Keys) -> Iterator[None]:
        """Wait until no other thread's block has any of `keys`."""
        call = threading.get_ident(), keys
        with self._ended:
            while any(by != call[0] and not keys.isdisjoint(held) for by, held in self._running):
                self._ended.wait()
            self._running.append(call)
        try:
            yield
        finally:
            with self._ended:
                self._running.remove(call)
                self._ended.notify_all()


_calls = _Calls()
alone_with = _calls.alone_with
if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=_calls.__init__)  # type: ignore[misc]
