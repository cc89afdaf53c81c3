"""Make loaders that share a dataset take turns in it, a batch at a time.

A training and a validation loader often share one. A call names all that it may use, and takes
them together, so there is no order of locks to get wrong. Nor is there a lock for Ctrl-C to leave
held: a call puts itself on a list, and steps back if an earlier one is in its way.

A dataset that reads from another loader keeps its turn while it waits. It lends that turn to the
one job that it is waiting for, so the two never run at once, and no third loader gets in.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from ..batch.job import BatchJob
from ..latch import Latch
from . import calls, forks
from .calls import Call, Wait

_RECHECK = 0.1  # seconds; a call that Ctrl-C ends may leave the list without waking its waiters
_blocked: dict[Call, Call] = {}  # each call that waits for a turn, and the call that has it
_sleepers: dict[Latch, None] = {}
if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=_blocked.clear)


def in_turn(
    shared: Mapping[object, str], stopped: Latch, function: Callable[..., Any], job: Any
) -> Any:
    """`function(job)`, once no other call uses any of `shared`. None if `stopped` comes first."""
    own_job = job if type(job) is BatchJob else None
    call, began = Call(own_job, threading.get_ident(), calls.current.get(), shared), 0.0
    token = calls.current.set(call)
    try:
        while True:
            try:
                calls.running[call] = None
                if (holder := _holder(call) if shared else None) is None:
                    return forks.run_call(call, function, job)
            finally:
                # This comes first, so that a Ctrl-C during the clean-up cannot keep the turn.
                calls.running.pop(call, None)
                if _sleepers:
                    _wake_all()
            began = began or time.monotonic()
            if not _wait_for_turn(call, holder, stopped, began):
                return None
    finally:
        call.job = None  # a context that has kept the call must not keep its batch
        calls.current.reset(token)


def _holder(call: Call) -> Call | None:
    """An earlier call that uses what `call` needs, and is not waiting for `call`."""
    for other in calls.running.copy():
        if other is call:
            break
        if other.shared.keys() & call.shared.keys() and other not in calls.held_up_by(call):
            return other
    return None


def _wait_for_turn(call: Call, holder: Call, stopped: Latch, began: float) -> bool:
    """Wait until `holder` has ended or has lent its turn. Return False if the epoch has stopped."""
    try:
        _blocked[call] = holder
        while not stopped.finished:
            _sleepers[changed := Latch()] = None  # first, so that no change is missed
            try:
                # Lending looks like a cycle too, and may begin at any moment. So it is asked last.
                is_cycle = _is_in_a_cycle(call, holder)
                if holder not in calls.running or holder in calls.held_up_by(call):
                    return True
                if is_cycle:
                    raise _deadlock(call, holder)
                if (limit := _given_up_after(holder)) is not None:
                    if time.monotonic() - began >= limit:
                        raise _still_stuck(call, holder, limit)
                changed.block(_RECHECK)
            finally:
                del _sleepers[changed]
        return False
    finally:
        _blocked.pop(call, None)


def _is_in_a_cycle(call: Call, holder: Call) -> bool:
    """A call that is listed but paused may be about to step back, so it holds nobody up."""
    blocked = {each: other for each, other in _blocked.copy().items() if not other.is_paused}
    return call in blocked and holder in calls.held_up_by(call, blocked)


def _wake_all() -> None:
    for sleeper in _sleepers.copy():
        sleeper.set()


class waiting_for:
    """In this block a consumer waits for `job`, and lends it any turn that the consumer has."""

    def __init__(self, job: BatchJob, in_a_task: bool = False) -> None:
        self._wait = Wait(job, None if in_a_task else threading.get_ident(), calls.current.get())

    def __enter__(self) -> None:
        calls.waits[self._wait] = None
        if _sleepers:
            _wake_all()

    def __exit__(self, *exception: object) -> None:
        calls.waits.pop(self._wait, None)


def earlier_timeout(job: BatchJob) -> TimeoutError | None:
    """The error for a job that is waiting for a call which an earlier time-out gave up."""
    for call, holder in _blocked.copy().items():
        if call.job is job and (limit := _given_up_after(holder)) is not None:
            return _still_stuck(call, holder, limit)
    return None


def _given_up_after(call: Call) -> float | None:
    return None if (job := call.job) is None else job.given_up_after


def _name_of_shared(call: Call, holder: Call) -> str:
    return next(name for key, name in call.shared.items() if key in holder.shared)


def _still_stuck(call: Call, holder: Call, limit: float) -> TimeoutError:
    return TimeoutError(
        f"An earlier epoch timed out after {limit} s, and its thread is still inside"
        f" {_name_of_shared(call, holder)}, which this loader needs. Python cannot stop a thread."
        " Make that object anew, and pass processes=True from the start: a stuck process is killed."
    )


def _deadlock(call: Call, holder: Call) -> RuntimeError:
    return RuntimeError(
        f"Loaders that read from each other are deadlocked over {_name_of_shared(call, holder)},"
        " which they share. Give each loader an object of its own, or pass thread_safe=True if"
        " several threads may use it at once."
    )
