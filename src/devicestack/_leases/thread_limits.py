"""Keep the requests that wait for a slot from filling AnyIO's or Trio's default threads.

FastAPI takes each step of a `def` generator on one of AnyIO's 40 threads. If 40 requests waited
there for a slot, the generators that hold the slots would never get a thread for their next step.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from .._waiting import scheduler


@contextlib.contextmanager
def one_more_thread() -> Iterator[None]:
    """If this is a thread of AnyIO's or Trio's, raise that library's default limit for a block."""
    undo = _raise_limit_of("trio") or _raise_limit_of("anyio")
    try:
        yield
    finally:
        if undo is not None:
            undo()


def _raise_limit_of(name: str) -> Callable[[], None] | None:
    """Return a call that lowers the limit again, or None if this is not that library's thread."""
    if (library := sys.modules.get(name)) is None:
        return None

    def on_the_loop() -> Callable[[], None]:
        limiter = library.to_thread.current_default_thread_limiter()
        _add(limiter, 1)
        return functools.partial(scheduler(), functools.partial(_add, limiter, -1))

    try:
        undo: Callable[[], None] = library.from_thread.run_sync(on_the_loop)
    except RuntimeError:
        return None
    return undo


def _add(limiter: Any, threads: int) -> None:
    limiter.total_tokens = max(limiter.total_tokens + threads, 1)  # the program may have lowered it
