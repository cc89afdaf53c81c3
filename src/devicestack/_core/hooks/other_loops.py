"""uvloop and any other asyncio loop: wrap the public methods that schedule a callback."""

from __future__ import annotations

import functools
from types import BuiltinMethodType
from typing import Any

from ... import _backends
from ..._errors import DeviceUnavailableError
from ..default import process
from ..stack import variable
from .asyncio import LoopHook, is_refused

_get = variable.get
_task_steps: set[type] = set()  # asyncio does not export the type of a task's step


class WrappingHook(LoopHook):
    def __init__(self, loop: Any) -> None:
        super().__init__(loop)
        for name in ("call_soon", "call_soon_threadsafe"):
            setattr(loop, name, self._wrap_soon(getattr(loop, name)))
        for name in ("call_later", "call_at"):
            setattr(loop, name, self._wrap_timer(getattr(loop, name)))

    def _wrap_soon(self, original: Any) -> Any:
        run, is_debugging = self.run, self.loop.get_debug

        @functools.wraps(original)
        def call_soon(callback: Any, *args: Any, context: Any = None) -> Any:
            # A task's own step raises nothing, so only debug mode ever shows its name.
            if type(callback) in _task_steps and not is_debugging():
                return original(run, callback, context=context)
            return original(self._named(callback), *args, context=context)

        return call_soon

    def _wrap_timer(self, original: Any) -> Any:
        @functools.wraps(original)
        def call_timed(when: float, callback: Any, *args: Any, context: Any = None) -> Any:
            return original(when, self._named(callback), *args, context=context)

        return call_timed

    def _named(self, callback: Any) -> Any:
        cls = type(callback)
        if cls.__name__ == "TaskStepMethWrapper":
            _task_steps.add(cls)
        # One scheduling method may call another, and the loop must see what it would refuse.
        if cls is _Named or (cls is not BuiltinMethodType and is_refused(callback)):
            return callback
        return _Named(self, callback)

    def run(self, callback: Any, args: tuple[Any, ...] = ()) -> Any:
        # This runs for every step, so it spells out `Hook.before` and `Hook.after`.
        if self.running is not None:
            return self.nested(callback, None, callback, *args)
        if self.backend is not None:  # left by a callback that the hook did not wrap
            self.after()
        self.running = callback
        if (gpu := _get().gpu) is not None or (gpu := process.gpu) is not None:
            backend = _backends.active
            try:
                self.home = backend.switch(gpu)
                self.backend = backend
            except DeviceUnavailableError:
                pass
        try:
            return callback(*args) if args else callback()
        finally:
            self.running = None
            if self.backend is not None:
                self.backend.restore(process.gpu or 0 if self.home is None else self.home)
                self.backend = None


class _Named:
    """A callback that runs through the hook, and that looks like the original in logs."""

    __slots__ = ("__wrapped__", "_hook")

    def __init__(self, hook: WrappingHook, callback: Any) -> None:
        self._hook = hook
        self.__wrapped__ = callback

    def __call__(self, *args: Any) -> Any:
        return self._hook.run(self.__wrapped__, args)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)
