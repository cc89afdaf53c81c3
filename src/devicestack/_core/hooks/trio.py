"""Trio: one instrument for each `trio.run`."""

from __future__ import annotations

import importlib
from typing import Any

from ..stack import EMPTY, variable
from . import enabled
from .step import Hook

_lowlevel = importlib.import_module("trio.lowlevel")
_hook = _lowlevel.RunVar("devicestack", default=None)


class _Instrument(Hook):
    def before_task_step(self, task: Any) -> None:
        self.before(task.context.get(variable, EMPTY))

    # Trio looks this up after each step, so it also ends the step that added the instrument.
    def after_task_step(self, task: Any) -> None:
        self.after()


def hook_running_loop() -> Hook | None:
    hook: Hook | None = _hook.get()
    if hook is None and enabled():
        hook = _Instrument()
        _lowlevel.add_instrument(hook)
        _hook.set(hook)
    return hook
