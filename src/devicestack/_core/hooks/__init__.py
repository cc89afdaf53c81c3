"""Event-loop hooks: bind a task's GPU before each of its steps, and put the thread back after.

They go on a loop when a GPU is first chosen there. This module finds the running loop without
importing its library; each kind of loop has a file of its own.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..._backends.protocol import Backend
    from .step import Hook

VARIABLE = "DEVICESTACK_HOOKS"
ATTRIBUTE = "_devicestack_hook"


def chose(backend: Backend, previous: int | None, new_home: int | None = None) -> bool:
    """Tell the running loop that its thread has just left `previous`. False if no loop runs.

    After this step the thread goes back, or to `new_home` if that is given.
    """
    hook: Hook | None
    if "trio" in sys.modules and _in_trio_task():
        from .trio import hook_running_loop

        hook = hook_running_loop()
    elif (loop := _asyncio_loop()) is not None:
        hook = getattr(loop, ATTRIBUTE, None)
        if hook is None and enabled():
            from .asyncio import install

            hook = install(loop)
    else:
        return False
    if hook is not None:
        hook.moved(backend, previous, new_home)
    return True


def enabled() -> bool:
    return os.environ.get(VARIABLE, "").strip().lower() not in ("0", "false", "no", "off")


def in_task() -> bool:
    return _asyncio_loop() is not None or ("trio" in sys.modules and _in_trio_task())


def _asyncio_loop() -> Any:
    find = getattr(sys.modules.get("asyncio"), "_get_running_loop", None)
    return None if find is None else find()


def _in_trio_task() -> bool:
    lowlevel: Any = getattr(sys.modules["trio"], "lowlevel", None)
    if hasattr(lowlevel, "in_trio_task"):
        return bool(lowlevel.in_trio_task())
    try:
        return lowlevel is not None and lowlevel.current_task() is not None
    except RuntimeError:
        return False
