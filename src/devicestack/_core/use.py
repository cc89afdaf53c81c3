"""`dev.use()`: replace the innermost scope's device, or set the context's default.

Other contexts may share an entry, so it is never changed in place. A new entry takes its place in
this context's stack, and takes over its exit.
"""

from __future__ import annotations

from . import loops
from .entry import enter
from .pop import go_back, owns, release
from .stack import CLOSED, OPEN, PAUSED, ScopeEntry, new_entry, new_root, variable, wanted
from .thread import followers, local

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .device import Device


def use(device: Device) -> None:
    top = old = variable.get()
    above = []  # the entries of `@device(None)` generators, which have no device to replace
    while old.scope is None and old.parent is not None:
        if owns(old):
            above.append(old)
        old = old.parent

    if old.parent is None:
        new = new_root(device)
        new.owner = local.thread  # `handoff.Job` knows a pool's initializer by this
    else:
        new = new_entry(old.parent, old.scope, device)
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
    for entry in reversed(above):
        reopen(entry)


def lift(entry: ScopeEntry) -> bool:
    """Take the top entry off the stack and the thread. Return whether `reopen` is due for it."""
    variable.set(entry.parent)
    entry.token = None
    if entry.state is not OPEN:
        entry.state = CLOSED
        release(entry)
        return False
    entry.state = PAUSED
    if entry.undo is not None:
        go_back(entry.undo)
    return True


def reopen(old: ScopeEntry) -> None:
    """Open a copy of an entry on the present top, as this context's and this thread's own."""
    if old.scope is None:
        new = pass_through(variable.get())
    else:
        new = new_entry(variable.get(), old.scope, old.device, old.own_stream)
    if followers:
        new._notes = old.notes
    enter(new, old.owner)
    _retire(old, new)


def pass_through(parent: ScopeEntry) -> ScopeEntry:
    """The entry of a `@device(None)` generator: it chooses nothing, and binds what is in force."""
    entry = new_entry(parent, None, None)
    entry.binds_gpu = wanted(entry) is not None
    return entry


def _retire(old: ScopeEntry, new: ScopeEntry) -> None:
    old.state = CLOSED
    old.owner = old.token = None
    if old.scope is not None and old in old.scope._entries:
        old.scope._entries.pop(old, None)
        old.scope._entries[new] = None
