"""Exits that may not be of the top frame.

An exit can come out of order, because a generator's scope stays open while it is suspended:

    def batches():
        with device(1):
            yield

    running = batches()
    next(running)            # the stack is [1]
    with device(2):          # the stack is [1, 2]
        running.close()      # 1 exits, under 2

The thread must stay on GPU 2, so `close_anywhere` only marks the frame for GPU 1 as PENDING. When
the frame for GPU 2 leaves, its undo takes the thread to GPU 1. `settle` then pops the pending frame
too, and that frame's undo takes the thread to where it was before both.
"""

from __future__ import annotations

from .pop import go_back, owns, pop, release
from .stack import OPEN, PENDING, Frame, frames, variable
from .thread import local


def close_anywhere(frame: Frame) -> None:
    """Close a frame that this context entered, wherever it lies in the stack."""
    for top in (variable.get(), *local.thread.hidden):
        for newer in _frames_above(frame, top):
            newer.has_pending_below = True
    frame.state = PENDING
    frame.owner = None
    settle()


def _frames_above(frame: Frame, top: Frame) -> list[Frame]:
    """The frames from `top` down to `frame`. The list is empty if that stack lacks `frame`."""
    above: list[Frame] = []
    for each in frames(top):
        if each is frame:
            return above
        above.append(each)
    return []


def settle() -> None:
    """Finish the exits of PENDING frames, as far as the frames that are still open allow."""
    first = top = variable.get()
    while top.state is PENDING and pop(top):
        # After a race with the garbage collector, the undo of `first` is applied once more (see
        # `finish_below`). It must then lead to where this whole loop has left the thread.
        first.undo = top.undo or first.undo
        _unlink_ended_parents(top)
        top = variable.get()
    _release_under_cpu_scopes(top)


def _release_under_cpu_scopes(top: Frame) -> None:
    """Take the thread off a pending frame's GPU, if only CPU scopes lie above that frame.

    Put `device("cpu")` in place of `device(2)` in the example at the top. A CPU scope leaves the
    GPU around it bound, so CuPy would go on using GPU 1, whose scope has closed. The pending frame
    cannot be popped yet, but its undo can be applied.
    """
    above: list[Frame] = []  # those passed on the way down, lowest first
    for frame in frames(top):
        is_pending = frame.state is PENDING and owns(frame)
        is_cpu_scope_on_the_way = (
            frame.state is OPEN and not frame.binds_gpu and frame.has_pending_below
        )
        if not is_pending and not is_cpu_scope_on_the_way:
            return
        if is_pending and frame.undo is not None:
            _release_early(frame, above)
        above.insert(0, frame)


def _release_early(pending: Frame, above: list[Frame]) -> None:
    for frame in above:  # they took these from the pending frame
        frame.gpu = pending.parent.gpu
        frame.streams = pending.parent.streams
    release(pending)
    pending.undo = None  # so that popping it later does not move the thread again
    for frame in above:
        if frame.undo is not None:  # a CPU scope has one under `steer`, and it is out of date
            frame.undo = local.thread.snapshot()
            local.thread.announce(frame)


def finish_below(frame: Frame) -> None:
    """`frame` has just left, and something below it had closed first, so `settle` that.

    Rarely, the garbage collector has closed a generator in the very middle of this exit:

    1. We pop `frame`, so the generator's frame, `below`, is on top.
    2. The collector closes it. `settle` pops it and applies its undo.
    3. We apply the undo of `frame`, and that puts the thread back on the generator's GPU.

    So the undo of step 2 is applied once more.
    """
    below = frame.parent
    if variable.get() is not below and below.undo is not None:
        go_back(below.undo)
    _unlink_ended_parents(frame)
    settle()


def _unlink_ended_parents(frame: Frame) -> None:
    """Keep the stack short for tasks that inherited `frame`, which has been popped.

    If each task started the next inside a scope, their stack would otherwise grow for ever. This
    does not change what is popped next, because that goes by tokens and not by `parent`. A PAUSED
    frame has ended too: its generator's next step opens a copy.
    """
    while frame.parent.state is not OPEN:
        if frame.scope is None and frame.parent.scope is not None:
            return  # `detached` and `use()` look below such a frame for the innermost scope's
        frame.parent = frame.parent.parent
