"""What only Python 3.11 needs. Delete this file, and the calls of it, with that version."""

from __future__ import annotations

import gc
import sys
from contextvars import copy_context


def protect_context() -> None:
    """Call this before setting the variable in code that the garbage collector may be running.

    CPython 3.11 can collect in the middle of a `ContextVar.set`. If a finaliser then sets any
    variable, the mapping that the outer call is still reading is freed, and the process crashes.
    A copy of the context shares that mapping, and so keeps it alive.
    """
    if sys.version_info < (3, 12) and gc.isenabled():
        _Keeper(copy_context(), 4)


class _Keeper:
    """Garbage that holds on to something for some more collections than one `set` can cause."""

    def __init__(self, kept: object, collections: int) -> None:
        self.kept, self.collections, self.cycle = kept, collections, self

    def __del__(self) -> None:
        if self.collections:
            type(self)(self.kept, self.collections - 1)
