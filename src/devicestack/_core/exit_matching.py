"""Which entry an exit closes, when that is not simply the top of the stack.

A `with` statement's exit comes from the call that entered, so it closes that call's entry. But
`ExitStack` enters in one call and exits in another, so an exit that finds no entry of its own must
take someone else's. It must never take one that a `with` is still going to close:

    with contextlib.ExitStack() as exits:
        exits.enter_context(gpu(1))
        with gpu(2), gpu(1):
            exits.close()        # this ends the older entry of gpu(1)
"""

from __future__ import annotations

import sys
from contextvars import Context

from .._checks import users_frame
from .._errors import ScopeWarning
from . import abandoned, py311
from .entry import leave
from .exits import close_anywhere
from .owner import by_hand, has_same_self, has_with, is_call
from .pop import owns, release
from .stack import CLOSED, PAUSED, ScopeEntry, entries, variable, wanted
from .thread import local

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from types import FrameType
    from typing import Any

_RESUMABLE_CODE = 0x20 | 0x80 | 0x200  # CO_GENERATOR, CO_COROUTINE, CO_ASYNC_GENERATOR
_OUT_OF_ORDER = (
    "A scope for {!r} closed while a newer one was still open, which stays in force. The usual"
    " cause is a generator that yields inside `with device(...)`, which leaks the scope to its"
    " caller. Use @device(...) as a decorator on the generator instead."
)
_OTHER_CONTEXT = (
    "A device scope was closed in another context than the one that opened it, so it did not cover"
    " the code in between, and the opening thread may still be on its GPU. The usual cause is a"
    " generator that yields inside `with device(...)` and is advanced by a pool of threads. If it"
    " streams a response, decorate the generator with @device(...) instead. If it is a FastAPI"
    " dependency, make it `async def`."
)


def close(scope: Any, caller: FrameType) -> None:
    """Close the entry of `scope` that belongs to `caller`, wherever it is."""
    collected = isinstance(sys.exception(), GeneratorExit)  # the collector may be the cause
    if collected:
        py311.protect_context()
    # `bind(generator.close)()` ends a scope of the stack that the bound call has hidden.
    for top in (variable.get(), *reversed(local.thread.hidden)):
        entry = _find(entries(top), scope, caller, collected)
        if entry is not None and owns(entry):
            break
    else:
        _close_elsewhere(scope, caller, collected)
        return
    close_anywhere(entry)
    if entry is not top:
        _warn(_OUT_OF_ORDER.format(entry.device))
    elif collected:
        py311.keep_closed(entry)


def _close_elsewhere(scope: Any, caller: FrameType, collected: bool) -> None:
    """The entry is not in this context's stack, so look in the scope's own table."""
    listed = list(scope._entries.copy())
    local_ones = [entry for entry in listed if _moved_this_thread(entry)]
    entry = _find(reversed(listed + local_ones), scope, caller, collected)
    if entry is None:  # it was entered in a task, whose loop restores the thread, or never
        abandoned.close_for_reader(lambda top: _find(entries(top), scope, caller, collected=True))
        return
    if leave(entry):  # it is this context's after all: asgiref had copied another stack over it
        return
    was_paused = entry.state is PAUSED
    scope._entries.pop(entry, None)
    entry.state = CLOSED
    entry.owner = entry.token = None
    if was_paused and collected:  # the collector may close a generator before its wrapper
        return
    if not was_paused and _moved_this_thread(entry):
        Context().run(release, entry)  # an inherited stack would put the entry's stream back
        here = local.thread.match_anyway(variable.get())
        # The job that chose the program's first GPU had no wrapper to take the thread off it. So
        # the running job found the thread there, and must not go back.
        if (undo := local.thread.job_undo) is not None and wanted(variable.get()) is None:
            undo.gpu, undo.torch_gpu = here.gpu, here.torch_gpu
    _warn(_OTHER_CONTEXT)


def _moved_this_thread(entry: ScopeEntry) -> bool:
    return entry.undo is not None and entry.undo.thread is local.thread


def _find(
    among: Iterable[ScopeEntry], scope: object, caller: FrameType, collected: bool
) -> ScopeEntry | None:
    """The first entry of `scope` that `caller` made, or may close for another."""
    for entry in among:
        if entry.scope is scope and (
            is_call(entry.owner, caller) or _may_close(caller, entry.owner, collected)
        ):
            return entry
    return None


def _may_close(caller: FrameType, entered: Any, collected: bool) -> bool:
    if not by_hand(entered):
        return False
    # A generator's `with` may have been entered in another context. It must not take ours.
    if caller.f_code.co_flags & _RESUMABLE_CODE and has_with(caller, "__exit__"):
        return False
    # The collector may close an `ExitStack` anywhere, so that must be the one that entered.
    return not collected or has_same_self(entered, caller)


def _warn(message: str) -> None:
    if sys.is_finalizing():  # generators then close in any order
        return
    import warnings

    warnings.warn(message, ScopeWarning, stacklevel=users_frame()[1])
