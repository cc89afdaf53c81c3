"""What every asyncio loop gets: `run_in_executor` and `create_task`, wrapped on the loop object."""

from __future__ import annotations

import asyncio
import functools
import inspect
import sys
import warnings
from typing import TYPE_CHECKING, Any

from ..._errors import ScopeWarning, type_name
from ..carry import ExecutorJob
from ..stack import EMPTY, variable
from . import ATTRIBUTE, suspension
from .step import Hook

if TYPE_CHECKING:
    from ..._backends.protocol import Backend


class LoopHook(Hook):
    def __init__(self, loop: Any) -> None:
        super().__init__()
        self.loop = loop
        self.running: object = None  # the callback or eager coroutine that the hook is running

    def moved(self, backend: Backend, previous: int | None, new_home: int | None) -> None:
        alone = self.running is None and self.backend is None
        super().moved(backend, previous, new_home)
        task = asyncio.current_task(self.loop)
        if task is None or self.covers(task):
            return
        if alone:
            suspension.when_suspended(task, self.after)
        else:  # `Task(eager_start=True)`, in the middle of a step that must get its GPU back
            inner = Hook()
            inner.moved(backend, previous, None)
            suspension.when_suspended(task, inner.after)

    def covers(self, task: asyncio.Task[Any]) -> bool:
        """Whether the thread will be put back when this task's step ends."""
        running = self.running
        return getattr(running, "__self__", None) is task or running is task.get_coro()

    def nested(self, running: object, context: Any, function: Any, /, *args: Any, **kw: Any) -> Any:
        """Run a step inside another: an eager task's first, or one of a re-entered loop."""
        outer = self.backend, self.home, self.running
        self.backend, self.running = None, running
        try:
            self.before(variable.get() if context is None else context.get(variable, EMPTY))
            return function(*args, **kw)
        finally:
            self.after()
            self.backend, self.home, self.running = outer


def install(loop: Any) -> Hook | None:
    from . import other_loops, standard_loop

    kind = standard_loop.StandardHook if standard_loop.fits(loop) else other_loops.WrappingHook
    if not type(loop).__dictoffset__:  # reading `loop.__dict__` would slow all its attributes
        warnings.warn(
            f"A {type_name(loop)} cannot be hooked, so `with device(...)` will not hold across"
            " await. Use @device(...) as a decorator on the coroutine instead.",
            ScopeWarning,
            stacklevel=2,
        )
        return None
    hook: LoopHook = kind(loop)
    _wrap_executor(loop)
    if sys.version_info >= (3, 12):
        _wrap_create_task(loop, hook)
    setattr(loop, ATTRIBUTE, hook)
    return hook


def _wrap_executor(loop: Any) -> None:
    original = loop.run_in_executor

    @functools.wraps(original)
    def run_in_executor(executor: Any, func: Any, *args: Any) -> Any:
        return original(executor, func if is_refused(func) else ExecutorJob(func), *args)

    loop.run_in_executor = run_in_executor


def _wrap_create_task(loop: Any, hook: LoopHook) -> None:
    original = loop.create_task

    @functools.wraps(original)
    def create_task(coro: Any, **options: Any) -> Any:
        if not options.get("eager_start") and loop.get_task_factory() is None:
            return original(coro, **options)
        if asyncio._get_running_loop() is not loop:
            return original(coro, **options)
        return hook.nested(coro, options.get("context"), original, coro, **options)

    loop.create_task = create_task


def is_refused(callback: Any) -> bool:
    """Whether the loop's own checks should see this callback, and refuse it."""
    return not callable(callback) or inspect.iscoroutinefunction(callback)
