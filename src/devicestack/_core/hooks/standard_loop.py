"""The standard library's loops: a stand-in for the queue of ready callbacks.

Everything that such a loop runs passes through that queue, so this covers timers, I/O and the
steps that were queued before the hook, and leaves every handle as asyncio made it. The queue is
private to asyncio, so `fits` admits only the versions that the tests run on.
"""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Iterator
from typing import Any

from ..stack import EMPTY, variable
from .asyncio import LoopHook

_OWN_METHODS = ("_run_once", "_call_soon", "call_soon", "call_at", "_set_coroutine_origin_tracking")


def fits(loop: Any) -> bool:
    return (
        sys.version_info < (3, 15)
        and isinstance(loop, asyncio.BaseEventLoop)
        and all(
            getattr(getattr(type(loop), name), "__module__", None) == "asyncio.base_events"
            for name in _OWN_METHODS
        )
    )


class StandardHook(LoopHook):
    def __init__(self, loop: Any) -> None:
        super().__init__(loop)
        loop._ready = _Queue(loop._ready, _Turn(self))

        # If the loop stops right after the step that hooked it, no later step puts the thread
        # back. `run_forever` makes this call on its way out.
        on_leaving = loop._set_coroutine_origin_tracking

        def set_coroutine_origin_tracking(enabled: bool) -> None:
            if not loop.is_running():
                self.after()
            on_leaving(enabled)

        loop._set_coroutine_origin_tracking = set_coroutine_origin_tracking

    def covers(self, task: asyncio.Task[Any]) -> bool:
        # The step that installed the hook is ended by the next. Only an eager task, which 3.11
        # does not have, returns to its parent before that.
        return sys.version_info < (3, 12) or super().covers(task)


class _Turn:
    """Stands in for the handle that the loop is about to run."""

    __slots__ = ("_cancelled", "_handle", "_hook")

    _cancelled: bool
    _handle: Any

    def __init__(self, hook: StandardHook) -> None:
        self._hook = hook
        self._handle = None
        self._cancelled = False

    def _run(self) -> None:
        hook, handle = self._hook, self._handle
        if hook.running is not None:
            hook.nested(handle._callback, handle._context, handle._run)
            return
        if hook.backend is not None:  # left by the step that installed the hook
            hook.after()
        hook.running = handle._callback
        hook.before(handle._context.get(variable, EMPTY))
        try:
            handle._run()
        finally:
            hook.running = self._handle = None
            if hook.backend is not None:
                hook.after()


class _DebugTurn(_Turn):
    """In debug mode the loop also prints the handle, after it has run."""

    __slots__ = ("_shown",)

    def __init__(self, hook: StandardHook, handle: Any) -> None:
        super().__init__(hook)
        self._handle = self._shown = handle

    def __getattr__(self, name: str) -> Any:
        return getattr(self._shown, name)

    def __repr__(self) -> str:
        return repr(self._shown)


class _Queue:
    """Shares the loop's own deque, so a callback that another thread adds meanwhile is kept."""

    def __init__(self, ready: Any, turn: _Turn) -> None:
        self._ready = ready
        self._turn = turn
        self._loop = turn._hook.loop
        self.append = ready.append

    def popleft(self) -> Any:
        handle = self._ready.popleft()
        if handle._cancelled:
            return handle
        turn = self._turn
        if self._loop._debug:
            return _DebugTurn(turn._hook, handle)
        turn._handle = handle
        return turn

    def __len__(self) -> int:
        return len(self._ready)

    def __iter__(self) -> Iterator[Any]:
        yield from self._ready

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ready, name)
