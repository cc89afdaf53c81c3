"""Decide what a thread has when it starts: what its starter had, or nothing."""

from __future__ import annotations

import contextvars
import functools
import sys
import threading
import types
from collections.abc import Callable

from .._core.background import without_scopes
from .._core.handoff import Handoff, context_of, stack_in
from .._core.stack import ScopeEntry, variable, wanted
from .._core.thread import followers, local

Run = Callable[[], None]


def start_carrying(
    thread: threading.Thread, start: Run, *, whole: bool, holds_slots: bool = False
) -> None:
    """Call `start`, so that the thread gets the caller's scopes.

    With `whole`, the thread gets the caller's other context variables too. With `holds_slots`, the
    caller's leases keep their slots until the thread ends.
    """
    # Python 3.14's `Thread(context=...)` beats the caller's.
    own = getattr(thread, "_context", None) if sys.version_info >= (3, 14) else None
    own = own if isinstance(own, contextvars.Context) else None
    whole = whole and own is None
    handoff = Handoff(contextvars.copy_context() if whole else own)
    if holds_slots:
        handoff.hold_slots()

    def around(run: Run) -> None:
        if holds_slots:
            run = functools.partial(handoff.call_holding, run)
        (_run_in_context if whole else _run_in_scopes)(handoff, run)

    _start_around(thread, functools.partial(without_scopes, start) if whole else start, around)


def start_matched(thread: threading.Thread, start: Callable[[], None]) -> None:
    """Call `start`, so that CUDA follows whatever the thread gets from Python: nothing is added."""
    context = context_of(getattr(thread, "_target", None))
    _start_around(thread, start, lambda run: _run_matched(stack_in(context), run))


def _start_around(thread: threading.Thread, start: Run, around: Callable[[Run], None]) -> None:
    # `run` is replaced on the instance, so that a subclass's own is covered too.
    attributes, run = vars(thread), thread.run
    before = {"run": attributes["run"]} if "run" in attributes else {}

    def put_back() -> None:
        attributes.pop("run", None)
        attributes.update(before)

    def run_once(self: threading.Thread) -> None:
        put_back()
        around(run)

    # A bound method, as other libraries expect: Sentry calls its `__func__` with the thread.
    attributes["run"] = types.MethodType(run_once, thread)
    try:
        start()
    except RuntimeError:
        put_back()
        raise


def _run_in_context(handoff: Handoff, run: Run) -> None:
    handoff.run(functools.partial(_with_variables, contextvars.copy_context(), run))


def _run_in_scopes(handoff: Handoff, run: Run) -> None:
    variable.set(handoff.top)
    undo = handoff.begin(handoff.top, anyway=True)
    try:
        run()
    finally:
        handoff.end()
        local.thread.restore_but_stay(undo)


def _run_matched(top: ScopeEntry, run: Run) -> None:
    if wanted(top) is None and not followers:
        return run()
    undo = local.thread.match_anyway(top)
    try:
        run()
    finally:
        local.thread.restore_but_stay(undo)


def _with_variables(wrappers: contextvars.Context, run: Callable[[], None]) -> None:
    """Keep the variables that a tracer has set on the new thread. They beat the starter's."""
    for each, value in wrappers.items():
        if each is not variable:
            each.set(value)
    run()
