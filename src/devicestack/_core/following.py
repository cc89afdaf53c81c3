"""Call a function on each thread whenever the device or the stream in force there changes."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from . import loops
from .device import Device, from_id
from .stack import EMPTY, Frame, chosen_in, process, variable, wanted
from .thread import ThreadState, followers, local, read_default

_NOTHING = None, None


class Follower:
    """`function(device, stream)` gets None for what is not chosen, and never the same pair twice.

    The stream is the one that a scope put in force on the GPU in force, even under a CPU scope.
    """

    def __init__(self, function: Callable[[Device | None, Any], object]) -> None:
        self._function = function
        self._stopped = False
        # The last pair of each thread that has something chosen.
        self._told: weakref.WeakKeyDictionary[ThreadState, Any] = weakref.WeakKeyDictionary()

    def start(self) -> None:
        """Begin with the calling thread. If the function raises, it is not installed."""
        read_default()
        thread, top = local.thread, variable.get()
        followers.append(self)
        try:
            undo = thread.snapshot()
            thread.announce(top)
            if thread in self._told:
                loops.restore_at_step_end(undo)
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        """Tell this thread that nothing is chosen, and any other at its next change."""
        self._stopped = True
        self(EMPTY)

    def __call__(self, top: Frame) -> None:
        thread = local.thread
        pair = _NOTHING if self._stopped else _in_force(thread, top)
        before = self._told.get(thread, _NOTHING)
        if pair[0] is not before[0] or pair[1] is not before[1]:
            self._told[thread] = pair  # first, so that a failure is followed by the way back
            self._function(*pair)
            if pair[0] is None:
                self._told.pop(thread, None)
        if self._stopped and not self._told:
            with contextlib.suppress(ValueError):  # another thread was first
                followers.remove(self)
        if self._stopped and not followers:
            thread.announced = EMPTY


def _in_force(thread: ThreadState, top: Frame) -> tuple[Device | None, Any]:
    device = chosen_in(top)
    if device is None and process.id is not None:
        device = from_id(process.id)
    scoped = thread.scope_stream(wanted(top)) if thread.streams else None
    return device, None if scoped is None else scoped.stream
