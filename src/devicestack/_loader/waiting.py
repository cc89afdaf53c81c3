"""Wait for a job, in a thread or in a task. Both return when it has finished or the time is up."""

from __future__ import annotations

import contextlib
import math
import sys
from typing import Any

from .workers import Job

# A Ctrl-C that comes just as a wait begins does not interrupt it, so no single wait is long.
_SLICE = 0.1


def block(job: Job, timeout: float | None) -> None:
    left = math.inf if timeout is None else timeout
    while left > 0 and not job.signal.acquire(timeout=min(left, _SLICE)):
        left -= _SLICE


async def suspend(job: Job, timeout: float | None) -> None:
    """Lets other tasks run, even if the job has finished already."""
    import asyncio

    trio: Any = sys.modules.get("trio")
    if trio is not None and asyncio._get_running_loop() is None:
        event, token = trio.Event(), trio.lowlevel.current_trio_token()
        job.on_finish = lambda: token.run_sync_soon(event.set)
        if job.finished:
            event.set()
        with trio.move_on_after(math.inf if timeout is None else timeout):
            await event.wait()
        return

    loop, done = asyncio.get_running_loop(), asyncio.Event()
    job.on_finish = lambda: loop.call_soon_threadsafe(done.set)
    if job.finished:
        await asyncio.sleep(0)
        return
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await done.wait()
