"""What only Python 3.11 needs. Delete this file, and the calls of it, with that version."""

from __future__ import annotations

import gc
import sys
from contextvars import Context, copy_context

from .stack import PENDING, ScopeEntry, variable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

_NEEDED = sys.version_info < (3, 12)


def protect_context() -> None:
    """Call this before setting the variable in code that the garbage collector may be running.

    CPython 3.11 can collect in the middle of a `ContextVar.set`. If a finaliser then sets any
    variable, the mapping that the outer call is still reading is freed, and the process crashes.
    A copy of the context shares that mapping, and so keeps it alive.
    """
    if _NEEDED and gc.isenabled():
        _Keeper(copy_context(), 4)


class _Keeper:
    """Garbage that holds on to something for some more collections than one `set` can cause."""

    def __init__(self, kept: object, collections: int) -> None:
        self.kept, self.collections, self.cycle = kept, collections, self

    def __del__(self) -> None:
        if self.collections:
            type(self)(self.kept, self.collections - 1)


def keep_closed(entry: ScopeEntry) -> None:
    """The collector has popped `entry`, perhaps in the middle of a `set` for some newer entry.

    That entry's token would bring the entry back, so it is left PENDING, to be popped once more.
    """
    if _NEEDED and entry.state is not PENDING:
        entry.state = PENDING
        entry.token = variable.set(variable.get())


def contexts_held_by(task: object) -> list[Context]:
    """A task has no `get_context` yet. One that is written in Python keeps it as an attribute."""
    held = getattr(task, "_context", None), *gc.get_referents(task)
    return [each for each in held if type(each) is Context]


def when_frame_suspends(frame: FrameType, action: Callable[[], object]) -> None:
    """Call `action` once, when a running coroutine next suspends or ends, with no `sys.monitoring`.

    Later versions come here only if other tools have taken every monitoring id.
    """
    if sys.getprofile() is None or callable(sys.getprofile()):
        _profile(frame, action)
    else:  # cProfile, which Python code cannot call
        _trace(frame, action)


def _profile(frame: FrameType, action: Callable[[], object]) -> None:
    theirs = sys.getprofile()

    def profile(current: FrameType, event: Any, argument: Any) -> None:
        if current is frame and event == "return":
            sys.setprofile(theirs)
            action()
        if theirs is not None:
            theirs(current, event, argument)

    sys.setprofile(profile)


def _trace(frame: FrameType, action: Callable[[], object]) -> None:
    tracer, theirs = sys.gettrace(), frame.f_trace

    def on_call(current: FrameType, event: Any, argument: Any) -> Any:
        if tracer is None:
            return None
        local = tracer(current, event, argument)
        sys.settrace(on_call)  # coverage's tracer installs itself whenever it is called
        return local

    def in_frame(current: FrameType, event: Any, argument: Any) -> Any:
        nonlocal theirs
        if theirs is not None:
            theirs = theirs(current, event, argument) or theirs
        if event != "return":
            return in_frame
        frame.f_trace = theirs
        sys.settrace(tracer)
        action()
        return theirs

    frame.f_trace = in_frame
    sys.settrace(on_call)
