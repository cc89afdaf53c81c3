"""End an abandoned async generator's scopes for the task that was reading it.

    async def tokens():
        with device(1):
            yield

    async for token in tokens():     # the scope is now open in this task's stack
        break

The event loop later closes the generator in a task of its own. That task's exit cannot pop the
reader's stack, so the reader would stay on GPU 1 for good. The exit therefore looks for its entry
in the loop's other tasks, and removes it in the reader's own context. Only this rare exit pays for
the search: no entry and no step keeps a record for it.
"""

from __future__ import annotations

from sys import _getframe

from . import loops
from .entry import leave
from .loops.hook import NO_HOOK
from .pop import owns
from .stack import EMPTY, ScopeEntry, variable
from .thread import local
from .use import lift, reopen

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType

_ASYNC_GENERATOR = 0x200  # CO_ASYNC_GENERATOR


def close_for_reader(find: Callable[[ScopeEntry], ScopeEntry | None]) -> bool:
    """Close the entry that `find` picks out of some task's stack. False if no task has it."""
    if not _is_in_async_generator():
        return False
    for context in loops.task_contexts():
        entry = find(context.get(variable, EMPTY))
        try:
            is_readers = entry is not None and context.run(owns, entry)
        except RuntimeError:  # this context is the running one
            continue
        if entry is not None and is_readers:
            context.run(_take_out, entry)
            return True
    return False


def _is_in_async_generator() -> bool:
    caller: FrameType | None = _getframe()
    while caller is not None and not caller.f_code.co_flags & _ASYNC_GENERATOR:
        caller = caller.f_back
    return caller is not None


def _take_out(entry: ScopeEntry) -> None:
    """Close `entry` at once, wherever it lies in the stack, and leave the thread as it was.

    It cannot wait for the newer scopes to close, as other exits that are out of order do. A reader
    that abandons one generator after another always has a newer scope open.
    """
    thread = local.thread
    hook, thread.hook = thread.hook, NO_HOOK  # the closing task's step must not hear of these moves
    undo = thread.match_anyway(variable.get())
    try:
        newer = []
        while (top := variable.get()) is not entry:
            if lift(top):
                newer.append(top)
        leave(entry)
        for each in reversed(newer):
            reopen(each)
            variable.get().hook = each.hook
    finally:
        thread.restore(undo, idle=True)
        thread.hook = hook
