"""Take the top frame off the stack, and give back what its entry took.

Every exit ends here. The calls go `pop`, `release`, `go_back`, and last the thread's `restore`.
"""

from __future__ import annotations

from .stack import CLOSED, Frame, process, variable
from .thread import followers, local

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .thread import Undo


def pop(frame: Frame) -> bool:
    """Return False, with nothing changed, if this context only inherited `frame`."""
    if not _reset(frame):
        return False
    frame.state = CLOSED
    frame.owner = None  # a child task may keep the frame, and must not keep the caller's locals
    frame.token = None
    release(frame)
    return True


def _reset(frame: Frame) -> bool:
    """Make the frame's parent the top. Python allows that only in the context that entered it."""
    try:
        variable.reset(frame.token)
    except (TypeError, ValueError, RuntimeError):  # no token, another context's, or a used one
        return False
    return True


def release(frame: Frame) -> None:
    """Give back what an entry took: its place in its scope's table, the thread, and its stream."""
    if frame.scope is not None:
        frame.scope._entries.pop(frame, None)
    if frame.undo is not None:
        go_back(frame.undo)
    elif followers:  # `steer` was called inside this CPU scope
        local.thread.announce(variable.get())
    stream, frame.own_stream = frame.own_stream, None
    if stream is not None:
        stream.close()


def go_back(undo: Undo) -> None:
    """Restore the thread. But a default GPU that was set inside the scope takes over now."""
    local.thread.restore(undo)
    if undo.default_gpu != process.gpu and variable.get().gpu is None:
        local.thread.match_anyway(variable.get())


def owns(frame: Frame) -> bool:
    """Whether this context entered `frame`, and did not just inherit it."""
    top = variable.get()
    if not _reset(frame):  # trying the token is the only way to find out
        return False
    frame.token = variable.set(top)  # the stack is as it was, and the new token pops as the old did
    return True
