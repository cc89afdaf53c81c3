"""`dev.use()`: replace the innermost scope's device, or set the context's default.

Other contexts may share a frame, so it is never changed in place. A new frame takes its place in
this context's stack, and takes over its exit.
"""

from __future__ import annotations

from . import loops
from .entry import enter
from .pop import go_back, owns, release
from .stack import CLOSED, OPEN, PAUSED, Frame, new_frame, new_root, variable, wanted
from .thread import followers, local

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .device import Device


def use(device: Device) -> None:
    top = old = variable.get()
    above = []  # the frames of `@device(None)` generators, which have no device to replace
    while old.scope is None and old.parent is not None:
        if owns(old):
            above.append(old)
        old = old.parent

    if old.parent is None:
        new = new_root(device)
        new.owner = local.thread  # `handoff.Job` knows a pool's initializer by this
    else:
        new = new_frame(old.parent, old.scope, device)
    if new.binds_gpu:
        new.streams = old.streams

    undo = None
    if new.binds_gpu or wanted(new) not in (None, wanted(top)) or followers:
        undo = local.thread.match(new)
        new.hook = loops.restore_at_step_end(undo)
    if owns(old):
        new.owner, new.state, new.token = old.owner, old.state, old.token
        new.undo = old.undo or undo
        new.own_stream = old.own_stream
        new.binds_gpu = new.binds_gpu or old.binds_gpu
        new.has_pending_below = old.has_pending_below
        _retire(old, new)
    variable.set(new)
    for frame in reversed(above):
        reopen(frame)


def lift(frame: Frame) -> bool:
    """Take the top frame off the stack and the thread. Return whether `reopen` is due for it."""
    variable.set(frame.parent)
    frame.token = None
    if frame.state is not OPEN:
        frame.state = CLOSED
        release(frame)
        return False
    frame.state = PAUSED
    if frame.undo is not None:
        go_back(frame.undo)
    return True


def reopen(old: Frame) -> None:
    """Open a copy of a frame on the present top, as this context's and this thread's own."""
    if old.scope is None:
        new = pass_through(variable.get())
    else:
        new = new_frame(variable.get(), old.scope, old.device, old.own_stream)
    if followers:
        new._notes = old.notes
    enter(new, old.owner)
    _retire(old, new)


def pass_through(parent: Frame) -> Frame:
    """The frame of a `@device(None)` generator: it chooses nothing, and binds what is in force."""
    frame = new_frame(parent, None, None)
    frame.binds_gpu = wanted(frame) is not None
    return frame


def _retire(old: Frame, new: Frame) -> None:
    old.state = CLOSED
    old.owner = old.token = None
    if old.scope is not None and old in old.scope._entries:
        old.scope._entries.pop(old, None)
        old.scope._entries[new] = None
