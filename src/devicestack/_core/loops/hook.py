"""One step of a loop: match the thread to a callback's stack, run it, and restore the thread."""

from __future__ import annotations

import sys

from ..stack import ScopeEntry, process, variable
from ..thread import followers, local

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ..thread import ThreadState, Undo

EAGER_TASKS = sys.version_info >= (3, 12)
UNHOOKED = object()  # stands for the callback of a step that began outside the hook


class Hook:
    """Keeps one event loop's record of its running step."""

    def __init__(self) -> None:
        self.running: Any = None  # the step's callback, or None between steps
        # The task whose step this is, once it has moved. Any other that moves is an eager one.
        self.task: object = None
        self.current_task: Callable[[], object] = type(None)
        self.undo: Undo | None = None  # what the step's first `match` returned
        self.rest: int | None = None  # a new default, where the thread goes after this step
        self.at_close: dict[object, Callable[[], None]] = {}  # called if the loop closes

    def moved(self, thread: ThreadState, undo: Undo) -> None:
        """Code in the running step has moved the thread. The step's first undo is what counts."""
        if self.undo is None:
            self.undo = undo
        if self.running is None:
            self.running = UNHOOKED
        elif self.running is not UNHOOKED:
            thread.hook = self

    def begin(self, top: ScopeEntry) -> None:
        if top.gpu is not None or top.streams or process.gpu is not None or followers:
            self.undo = local.thread.match_anyway(top)

    def step(self, top: ScopeEntry, callback: Any, args: tuple[Any, ...]) -> Any:
        """Call `callback` with the thread matched to `top`."""
        if self.running is UNHOOKED:
            self.end()
        elif self.running is not None:
            return self.inner_step(top, callback, *args)
        self.begin(top)
        self.running = callback
        try:
            return callback(*args)
        finally:
            self.running = None
            if self.undo is not None:
                self.end()

    def wrap_call_soon(self, loop: Any, original: Any, wrapped: Any) -> Any:
        """The `call_soon` for a loop like uvloop. This is only here for `fast` to replace."""
        return wrapped

    def inner_step(self, top: ScopeEntry, callback: Any, *args: Any) -> Any:
        """A step inside another: an eager task's first, or one of a re-entered loop."""
        thread, default, outer = local.thread, process.gpu, (self.running, self.undo)
        self.running, self.undo, thread.hook = callback, None, None
        try:
            self.begin(top)
            return callback(*args)
        finally:
            undo, (self.running, self.undo) = self.undo, outer
            thread.hook = self.task = None
            if undo is not None:
                thread.restore(undo, idle=True)
            if default != process.gpu:  # a new default holds for the outer step too
                self.moved(thread, thread.match_anyway(variable.get()))

    def end(self) -> None:
        thread, undo, gpu = local.thread, self.undo, self.rest
        thread.hook = self.running = self.task = self.undo = self.rest = None
        if undo is not None:
            thread.restore(undo if gpu is None else undo.with_gpu(gpu), idle=True)


class _NoHook(Hook):
    def moved(self, thread: ThreadState, undo: Undo) -> None:
        """A thread with no hooked loop has no step to end."""


NO_HOOK = _NoHook()
