"""Make a fork wait until the loaders' threads are between samples.

A child process gets every lock of its parent, but only the thread that forked. A lock that another
thread held, such as that of `numpy.random`, stays held in the child for ever.
"""

from __future__ import annotations

import _thread
import concurrent.futures.thread  # noqa: F401 (see the end of this file)
import contextlib
import logging  # noqa: F401
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from ..warning import warn_caller
from . import calls
from .calls import Call, Wait

PATIENCE = 3.0  # the most seconds that a fork waits
_POLL = 0.001
_TOO_LONG = (
    "This process forks while a loader's thread has been in one sample for over {} s. If your code"
    " there holds a lock, the child may hang. Start processes with 'spawn' instead."
)

pending: list[int] = []  # the threads that are about to fork
overdue: set[Call] = set()  # the calls whose present sample a fork has waited for in vain
_interrupted: set[int] = set()  # the threads that caught a Ctrl-C inside the hook


def run_call(call: Call, function: Callable[..., Any], argument: Any) -> Any:
    call.is_paused = False
    try:
        if pending:
            between_samples()
        return function(argument)
    finally:
        if overdue:
            overdue.discard(call)


def between_samples() -> None:
    """Pause for any fork. A loop over samples calls this `if pending or overdue`."""
    if (call := calls.current.get()) is None:
        return
    overdue.discard(call)
    # The flag is down whenever `pending` is read, so a fork cannot miss a call that goes on.
    while pending and not _is_needed(call):
        call.is_paused = True
        while pending and not _is_needed(call):
            time.sleep(_POLL)
        call.is_paused = False


def _is_needed(call: Call) -> bool:
    """Whether a sample that is under way, or a thread that forks, is waiting for this call."""
    threads = {each.thread for each in (call, *calls.waits_for(call.job))}
    return len(calls.held_up_by(call)) > 1 or not threads.isdisjoint(pending)


def _in_a_sample() -> list[Call]:
    """The calls that can reach the end of a sample without the fork, and have not yet."""
    forking = [Wait(None, thread, None) for thread in pending.copy()]
    forking.append(Wait(None, None, calls.current.get()))
    stuck = {call for each in forking for call in calls.held_up_by(each)} | overdue
    return [call for call in calls.running.copy() if not call.is_paused and call not in stuck]


def _wait_for_samples() -> None:
    deadline = time.monotonic() + PATIENCE
    while calls.running and (busy := _in_a_sample()):
        if time.monotonic() > deadline:
            overdue.update(busy)
            warn_caller(_TOO_LONG.format(PATIENCE))
            return
        time.sleep(_POLL)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Our own loaders fork in this block. Unlike a hook's wait, this one can raise."""
    try:
        pending.append(threading.get_ident())
        _wait_for_samples()
        yield
    finally:
        _resume()


def _resume() -> None:
    with contextlib.suppress(ValueError):  # this is the child, which has forgotten it
        pending.remove(threading.get_ident())


def _before_fork() -> None:
    try:
        pending.append(threading.get_ident())
        _wait_for_samples()
    except KeyboardInterrupt:  # Python would drop it, as it does any error of a fork hook
        _interrupted.add(threading.get_ident())


def _after_fork_in_parent() -> None:
    _resume()
    if threading.get_ident() in _interrupted:
        _interrupted.clear()
        threading.Timer(0.05, _thread.interrupt_main).start()  # once the other hooks have run


def _after_fork_in_child() -> None:
    for record in (pending, overdue, _interrupted):
        record.clear()


# Python calls the newest `before` hook first. Those of `logging` and `concurrent.futures` take
# locks that a sample may need, so both modules were imported above, and this hook precedes theirs.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )
