"""uvloop and any other asyncio loop: wrap the public methods that schedule a callback."""

from __future__ import annotations

import functools
from typing import Any

from ..stack import variable
from .asyncio import LoopHook, is_refused


class WrappingHook(LoopHook):
    def __init__(self, loop: Any) -> None:
        super().__init__(loop)
        for name in ("call_soon", "call_soon_threadsafe"):
            setattr(loop, name, self._wrap_soon(getattr(loop, name)))
        for name in ("call_later", "call_at"):
            setattr(loop, name, self._wrap_timer(getattr(loop, name)))

    def _wrap_soon(self, original: Any) -> Any:
        @functools.wraps(original)
        def call_soon(callback: Any, *args: Any, context: Any = None) -> Any:
            # Tasks and futures pass a context, and never a callback that the loop would refuse.
            if context is not None or not is_refused(callback):
                step = _Step()
                step.hook = self
                step.__wrapped__ = callback
                callback = step
            if args:
                return original(callback, *args, context=context)
            return original(callback, context=context)

        return call_soon

    def _wrap_timer(self, original: Any) -> Any:
        @functools.wraps(original)
        def call_timed(when: float, callback: Any, *args: Any, context: Any = None) -> Any:
            if not is_refused(callback):
                step = _Step()
                step.hook = self
                step.__wrapped__ = callback
                callback = step
            return original(when, callback, *args, context=context)

        return call_timed


class _Step:
    """A callback that binds its context's GPU, and that looks like the original in logs."""

    __slots__ = ("__wrapped__", "hook")

    hook: LoopHook
    __wrapped__: Any

    def __call__(self, *args: Any) -> Any:
        hook, callback = self.hook, self.__wrapped__
        if type(callback) is _Step:  # one scheduling method called another
            return callback(*args)
        if hook.running is not None:
            return hook.nested(callback, None, callback, *args)
        if hook.backend is not None:  # left by a callback that the hook did not wrap
            hook.after()
        hook.running = callback
        hook.before(variable.get())
        try:
            return callback(*args)
        finally:
            hook.running = None
            if hook.backend is not None:
                hook.after()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)
