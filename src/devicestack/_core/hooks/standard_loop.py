"""The standard library's loops: a stand-in for the queue of ready callbacks.

Everything that such a loop runs passes through that queue, so this covers timers, I/O and the
steps that were queued before the hook, and leaves every handle as asyncio made it. The queue is
private to asyncio, so `fits` admits only the versions that the tests run on.
"""

from __future__ import annotations

import asyncio
import itertools
import sys
from typing import Any

from ... import _backends
from ..._errors import DeviceUnavailableError
from ..default import process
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
        loop._ready = _Queue(self, loop._ready)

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
    """What the loop gets in place of each handle. Running it runs the next real one."""

    __slots__ = ("_cancelled", "_hook", "_loop", "_pop", "_shown")

    def __init__(self, hook: StandardHook, ready: Any) -> None:
        self._hook = hook
        self._loop = hook.loop
        self._pop = ready.popleft
        self._cancelled = False
        self._shown: Any = None

    def _run(self) -> None:
        # This runs for every step, so it spells out `Hook.before` and `Hook.after`.
        handle = self._pop()
        if self._loop._debug:
            self._shown = handle
        if handle._cancelled:
            return
        hook = self._hook
        if hook.running is not None:
            hook.nested(handle._callback, handle._context, handle._run)
            return
        if hook.backend is not None:  # left by the step that installed the hook
            hook.after()
        hook.running = handle._callback
        gpu = handle._context.get(variable, EMPTY).gpu
        if gpu is not None or (gpu := process.gpu) is not None:
            backend = _backends.active
            try:
                hook.home = backend.switch(gpu)
                hook.backend = backend
            except DeviceUnavailableError:
                pass
        try:
            handle._run()
        finally:
            hook.running = None
            if hook.backend is not None:
                hook.backend.restore(process.gpu or 0 if hook.home is None else hook.home)
                hook.backend = None

    # In debug mode the loop names the handle in its logs.

    @property
    def _callback(self) -> Any:
        return getattr(self._shown, "_callback", None)

    @property
    def _source_traceback(self) -> Any:
        return getattr(self._shown, "_source_traceback", None)

    def __repr__(self) -> str:
        return repr(self._shown)


class _Queue:
    """Shares the loop's own deque, so a callback that another thread adds meanwhile is kept.

    Its methods are slots that hold C functions, which saves three Python calls for each step.
    """

    _SHARED = ("__iter__", "__len__", "append", "appendleft", "clear", "extend", "remove")
    __slots__ = (*_SHARED, "popleft")

    def __init__(self, hook: StandardHook, ready: Any) -> None:
        for name in self._SHARED:
            setattr(self, name, getattr(ready, name))
        self.popleft = itertools.repeat(_Turn(hook, ready)).__next__
