"""Exits that may not be of the top entry.

An exit can come out of order, because a generator's scope stays open while it is suspended:

    def batches():
        with device(1):
            yield

    running = batches()
    next(running)            # the stack is [1]
    with device(2):          # the stack is [1, 2]
        running.close()      # 1 exits, under 2

The thread must stay on GPU 2, so `close_anywhere` only marks the entry for GPU 1 as PENDING. When
the entry for GPU 2 leaves, its undo takes the thread to GPU 1. `settle` then pops the pending entry
too, and that entry's undo takes the thread to where it was before both.
"""

from __future__ import annotations

from .pop import go_back, owns, pop, release
from .stack import OPEN, PENDING, ScopeEntry, entries, variable
from .thread import local


def close_anywhere(entry: ScopeEntry) -> None:
    """Close an entry that this context entered, wherever it lies in the stack."""
    for top in (variable.get(), *local.thread.hidden):
        for newer in _entries_above(entry, top):
            newer.has_pending_below = True
    entry.state = PENDING
    entry.owner = None
    settle()


def _entries_above(entry: ScopeEntry, top: ScopeEntry) -> list[ScopeEntry]:
    """The entries from `top` down to `entry`. The list is empty if that stack lacks `entry`."""
    above: list[ScopeEntry] = []
    for each in entries(top):
        if each is entry:
            return above
        above.append(each)
    return []


def settle() -> None:
    """Finish the exits of PENDING entries, as far as the entries that are still open allow."""
    first = top = variable.get()
    while top.state is PENDING and pop(top):
        # After a race with the garbage collector, the undo of `first` is applied once more (see
        # `finish_below`). It must then lead to where this whole loop has left the thread.
        first.undo = top.undo or first.undo
        _unlink_ended_parents(top)
        top = variable.get()
    _release_under_cpu_scopes(top)


def _release_under_cpu_scopes(top: ScopeEntry) -> None:
    """Take the thread off a pending entry's GPU, if only CPU scopes lie above that entry.

    Put `device("cpu")` in place of `device(2)` in the example at the top. A CPU scope leaves the
    GPU around it bound, so CuPy would go on using GPU 1, whose scope has closed. The pending entry
    cannot be popped yet, but its undo can be applied.
    """
    above: list[ScopeEntry] = []  # those passed on the way down, lowest first
    for entry in entries(top):
        is_pending = entry.state is PENDING and owns(entry)
        is_cpu_scope_on_the_way = (
            entry.state is OPEN and not entry.binds_gpu and entry.has_pending_below
        )
        if not is_pending and not is_cpu_scope_on_the_way:
            return
        if is_pending and entry.undo is not None:
            _release_early(entry, above)
        above.insert(0, entry)


def _release_early(pending: ScopeEntry, above: list[ScopeEntry]) -> None:
    for entry in above:  # they took these from the pending entry
        entry.gpu = pending.parent.gpu
        entry.streams = pending.parent.streams
    release(pending)
    pending.undo = None  # so that popping it later does not move the thread again
    for entry in above:
        if entry.undo is not None:  # a CPU scope has one under `steer`, and it is out of date
            entry.undo = local.thread.snapshot()
            local.thread.announce(entry)


def finish_below(entry: ScopeEntry) -> None:
    """`entry` has just left, and something below it had closed first, so `settle` that.

    Rarely, the garbage collector has closed a generator in the very middle of this exit:

    1. We pop `entry`, so the generator's entry, `below`, is on top.
    2. The collector closes it. `settle` pops it and applies its undo.
    3. We apply the undo of `entry`, and that puts the thread back on the generator's GPU.

    So the undo of step 2 is applied once more.
    """
    below = entry.parent
    if variable.get() is not below and below.undo is not None:
        go_back(below.undo)
    _unlink_ended_parents(entry)
    settle()


def _unlink_ended_parents(entry: ScopeEntry) -> None:
    """Keep the stack short for tasks that inherited `entry`, which has been popped.

    If each task started the next inside a scope, their stack would otherwise grow for ever. This
    does not change what is popped next, because that goes by tokens and not by `parent`. A PAUSED
    entry has ended too: its generator's next step opens a copy.
    """
    while entry.parent.state is not OPEN:
        if entry.scope is None and entry.parent.scope is not None:
            return  # `detached` and `use()` look below such an entry for the innermost scope's
        entry.parent = entry.parent.parent
