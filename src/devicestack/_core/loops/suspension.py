"""Notice the end of one task step that no hook surrounds.

uvloop is hooked by wrapping each callback as it is scheduled, which misses the steps that are
running or queued already:

    async def first():
        with device(1):              # this installs the hook, in the middle of a step
            await asyncio.sleep(0)

    await asyncio.gather(first(), second())

`second` was queued before the hook, so nothing would take the thread off GPU 1 before it runs. So
the interpreter is asked to report that one suspension of `first`. The first step of a task made
with `Task(eager_start=True)` needs the same, on any loop.
"""

from __future__ import annotations

import asyncio
import os
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from .. import py311

_watched: dict[FrameType, Callable[[], None]] = {}
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


def when_suspended(task: asyncio.Task[Any], action: Callable[[], None]) -> None:
    """Call `action` once, when the running task next suspends or ends."""
    frame = _outermost_frame(task)
    if frame is None or frame in _watched:
        return
    _watched[frame] = action
    if not _monitor(frame.f_code):
        py311.when_frame_suspends(frame, lambda: _ended(frame))


def _outermost_frame(task: asyncio.Task[Any]) -> FrameType | None:
    frame: FrameType | None = getattr(task.get_coro(), "cr_frame", None)
    if isinstance(frame, FrameType):
        return frame
    # A compiled coroutine has no frame, but suspends right after the Python ones that it awaits.
    frame, found = sys._getframe(), None
    while frame is not None:
        if frame.f_code.co_flags & 0x80:  # CO_COROUTINE
            found = frame
        frame = frame.f_back
    return found


def _ended(frame: FrameType) -> bool:
    action = _watched.pop(frame, None)
    if action is not None:
        action()
    return action is not None


if sys.version_info >= (3, 12):
    _EVENTS = sys.monitoring.events
    _tool: int | None = None
    _watchers: dict[CodeType, int] = {}

    def _monitor(code: CodeType) -> bool:
        """Watch `code`. Return False if other tools have taken every free monitoring id."""
        global _tool
        with _lock:
            if _tool is None:
                _tool = next((id for id in (4, 3) if sys.monitoring.get_tool(id) is None), None)
                if _tool is None:
                    return False
                sys.monitoring.use_tool_id(_tool, "devicestack")
                for event in (_EVENTS.PY_YIELD, _EVENTS.PY_RETURN, _EVENTS.PY_UNWIND):
                    sys.monitoring.register_callback(_tool, event, _on_event)
                sys.monitoring.set_events(_tool, _EVENTS.PY_UNWIND)  # it has no local form
            _watchers[code] = _watchers.get(code, 0) + 1
            sys.monitoring.set_local_events(_tool, code, _EVENTS.PY_YIELD | _EVENTS.PY_RETURN)
        return True

    def _on_event(code: CodeType, offset: int, value: object) -> None:
        global _tool
        if code not in _watchers or not _ended(sys._getframe(1)):
            return
        with _lock:
            _watchers[code] -= 1
            if _tool is None or _watchers[code]:
                return
            del _watchers[code]
            sys.monitoring.set_local_events(_tool, code, 0)
            if not _watchers:
                sys.monitoring.set_events(_tool, 0)
                sys.monitoring.free_tool_id(_tool)
                _tool = None

else:

    def _monitor(code: CodeType) -> bool:
        return False
