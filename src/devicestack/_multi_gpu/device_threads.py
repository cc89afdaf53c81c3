"""The threads of `map_devices`. Each stays with one device, and sleeps between calls."""

from __future__ import annotations

import os
import sysconfig
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

from .._core.device import Device
from .._threads.starting import bare

Call = Callable[[], None]
Inbox = SimpleQueue[tuple[Call, threading.Event]]

_MAX_IDLE = 32  # for each device
_SLICE = 0.1  # a Ctrl-C that comes just as a wait begins does not end it, so no wait is long
# Free-threaded Python leaves a dropped result for the thread that made it to free, when it runs.
_NAP = 0.1 if sysconfig.get_config_var("Py_GIL_DISABLED") else None
_idle: dict[Device, list[Inbox]] = {}
if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=_idle.clear)


def run_side_by_side(calls: list[tuple[Device, Call]]) -> None:
    """Run each call, which must not raise, on a thread of its device, and wait for them all.

    No call waits for a busy thread, so calls can nest. After a Ctrl-C they run on unwatched.
    """
    inboxes = [_take(device) for device, _ in calls]
    ended = [threading.Event() for _ in calls]
    for inbox, (_, call), event in zip(inboxes, calls, ended, strict=True):
        inbox.put((call, event))
    for event in ended:
        while not event.wait(_SLICE):
            pass


def _take(device: Device) -> Inbox:
    try:
        return _idle[device].pop()
    except LookupError:
        inbox: Inbox = SimpleQueue()
        name = f"map_devices-{device}"
        bare(threading.Thread(None, _serve, name, (device, inbox), daemon=True).start)
        return inbox


def _serve(device: Device, inbox: Inbox) -> None:
    stays = True
    while stays:
        try:
            call, ended = inbox.get(timeout=_NAP)
        except Empty:
            continue
        call()
        del call  # an idle thread must not keep arrays alive
        idle = _idle.setdefault(device, [])
        stays = len(idle) < _MAX_IDLE
        if stays:
            idle.append(inbox)  # before the caller goes on, so that its next call finds this thread
        ended.set()
