"""Take the top entry off the stack, and give back what entering took.

Every exit ends here. The calls go `pop`, `release`, `go_back`, and last the thread's `restore`.
"""

from __future__ import annotations

from .stack import CLOSED, ScopeEntry, process, variable
from .thread import followers, local

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .thread import Undo


def pop(entry: ScopeEntry) -> bool:
    """Return False, with nothing changed, if this context only inherited `entry`."""
    if not _reset(entry):
        return False
    entry.state = CLOSED
    entry.owner = None  # a child task may keep the entry, and must not keep the caller's locals
    entry.token = None
    release(entry)
    return True


def _reset(entry: ScopeEntry) -> bool:
    """Make the entry's parent the top. Python allows that only in the context that entered it."""
    try:
        variable.reset(entry.token)
    except (TypeError, ValueError, RuntimeError):  # no token, another context's, or a used one
        return False
    return True


def release(entry: ScopeEntry) -> None:
    """Give back what an entry took: its row in its scope's table, the thread, and its stream."""
    if entry.scope is not None:
        entry.scope._entries.pop(entry, None)
    if entry.undo is not None:
        go_back(entry.undo)
    elif followers:  # `steer` was called inside this CPU scope
        local.thread.announce(variable.get())
    stream, entry.own_stream = entry.own_stream, None
    if stream is not None:
        stream.close()


def go_back(undo: Undo) -> None:
    """Restore the thread. But a default GPU that was set inside the scope takes over now."""
    local.thread.restore(undo)
    if undo.default_gpu != process.gpu and variable.get().gpu is None:
        local.thread.match_anyway(variable.get())


def owns(entry: ScopeEntry) -> bool:
    """Whether this context entered `entry`, and did not just inherit it."""
    top = variable.get()
    if not _reset(entry):  # trying the token is the only way to find out
        return False
    entry.token = variable.set(top)  # the stack is as it was, and the new token pops as the old did
    return True
