"""Changes to the whole process that last until every call that asked for them is undone."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, Self

# What has been changed, and how to undo that. A pair is here once for each call that holds it.
_held: list[tuple[object, ExitStack]] = []
_lock = threading.RLock()


class ProcessChange:
    """One call of `patch_threads` or `steer`.

    `change(subject, undos)` is called for each subject that nobody holds yet. If one of those calls
    fails, nothing has changed.
    """

    def __init__(self, change: Callable[[Any, ExitStack], None], subjects: Iterable[Any]) -> None:
        with _lock, ExitStack() as releases:
            for subject in subjects:
                found = next((undos for each, undos in _held if each == subject), None)
                undos = found or ExitStack()
                _held.append((subject, undos))
                releases.callback(_release, subject, undos)
                if found is None:
                    change(subject, undos)
            self._releases = releases.pop_all()

    def undo(self) -> None:
        """Undo this call. What another call has asked for too stays until that is undone."""
        with _lock:
            self._releases.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def _release(subject: object, undos: ExitStack) -> None:
    _held.remove((subject, undos))
    if (subject, undos) not in _held:
        undos.close()
