"""Let a task wait for a thread, under asyncio or Trio."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
import sys
from collections.abc import Callable
from typing import Any


def _running_trio() -> Any:
    return sys.modules.get("trio") if asyncio._get_running_loop() is None else None


async def next_turn() -> None:
    """Let the loop's other tasks run."""
    await (_running_trio() or asyncio).sleep(0)


def scheduler() -> Callable[[Callable[[], None]], None]:
    """A function through which any thread can queue a call on the loop that is running now."""
    if trio := _running_trio():
        call_soon = trio.lowlevel.current_trio_token().run_sync_soon
    else:
        call_soon = asyncio.get_running_loop().call_soon_threadsafe

    def schedule(callback: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has ended
            call_soon(callback)

    return schedule


async def until(subscribe: Callable[[Callable[[], None]], bool], timeout: float | None) -> None:
    """Wait until another thread calls what `subscribe` is given, or the time is up.

    `subscribe` returns True if there is nothing left to wait for. Other tasks run even then.
    """
    trio = _running_trio()
    event = trio.Event() if trio else asyncio.Event()
    if subscribe(functools.partial(scheduler(), event.set)):
        await next_turn()
    elif trio:
        with trio.move_on_after(math.inf if timeout is None else timeout):
            await event.wait()
    else:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await event.wait()
