"""The library's own threads. They have none of their starter's scopes.

A thread that has finished its work waits a little for more work of the same name, because a busy
server soon has some. The threads are daemons, so one that is stuck cannot keep the program alive.
But PyTorch can abort the process if the interpreter ends while a thread is inside it, so the exit
first gives running work a few seconds to finish.
"""

from __future__ import annotations

import atexit
import contextvars
import functools
import math
import os
import sys
import sysconfig
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

from .stack import EMPTY, variable

Work = Callable[[], object]
Inbox = SimpleQueue[tuple[Work, Work | None]]

_MAX_IDLE = 32  # threads of one name
_IDLE_SECONDS = 0.05
_EXIT_SECONDS = 2.0
# Free-threaded Python leaves a dropped object for the thread that made it to free, when it runs.
_LONGEST_SLEEP = _IDLE_SECONDS if sysconfig.get_config_var("Py_GIL_DISABLED") else 3600

exiting = threading.Event()  # set when the interpreter begins to exit
_idle: dict[str, list[Inbox]] = {}
_busy: set[object] = set()


class _Starting(threading.local):
    workers = False  # whether this thread is inside `without_scopes`


starting = _Starting()


def without_scopes(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that may start a pool's workers, which must keep nothing of this caller."""
    before, starting.workers = starting.workers, True
    token = variable.set(EMPTY) if sys.version_info >= (3, 14) else None  # threads may inherit it
    try:
        return function(*args, **kwargs)
    finally:
        starting.workers = before
        if token is not None:
            variable.reset(token)


def run(
    name: str, work: Work, *, then: Work | None = None, idle_seconds: float = _IDLE_SECONDS
) -> None:
    """Start `work`, which must not raise, on an idle thread of this name or on a new one.

    `then` is called once that thread is free again. The thread ends after `idle_seconds` without
    work, which may be 0 or infinite.
    """
    try:
        inbox = _idle[name].pop()
    except LookupError:
        inbox = SimpleQueue()
        thread = threading.Thread(None, _serve, name, (name, inbox, idle_seconds), daemon=True)
        contextvars.Context().run(without_scopes, thread.start)
    _busy.add(inbox)
    inbox.put((work, then))


async def in_thread(work: Work | None) -> None:
    """Await `work` on a thread of its own. Cancelling ends the wait at once, but not the work."""
    from .._waiting import until  # which imports asyncio

    errors: list[BaseException] = []

    def keeping_errors(work: Work) -> None:
        try:
            work()
        except BaseException as error:
            errors.append(error)

    def start(wake: Work) -> bool:
        if work is not None:
            call = functools.partial(keeping_errors, work)
            run("devicestack-call", call, then=wake, idle_seconds=0)
        return work is None

    await until(start, None)
    if errors:
        raise errors.pop()


def _serve(name: str, inbox: Inbox, idle_seconds: float) -> None:
    idle = _idle.setdefault(name, [])
    while True:
        try:
            work, then = inbox.get(timeout=min(idle_seconds or _IDLE_SECONDS, _LONGEST_SLEEP))
        except Empty:
            if idle_seconds < math.inf and _remove(idle, inbox):  # otherwise work is on its way
                return
            continue
        work()
        del work  # an idle thread must not keep arrays alive
        _busy.discard(inbox)
        if stays := idle_seconds > 0 and len(idle) < _MAX_IDLE:
            idle.append(inbox)
        if then is not None:
            then()
        if not stays:
            return


def _remove(idle: list[Inbox], inbox: Inbox) -> bool:
    try:
        idle.remove(inbox)
    except ValueError:
        return False
    return True


@atexit.register
def _wait_for_running_work() -> None:
    exiting.set()
    deadline = time.monotonic() + _EXIT_SECONDS
    while _busy and time.monotonic() < deadline:
        time.sleep(0.005)


def _forget_after_fork() -> None:
    _idle.clear()
    _busy.clear()


if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=_forget_after_fork)
