"""What `patch_threads` does to each library. Each wrapper takes the original method first.

Tracers wrap the same methods, before us or after. So no wrapper here reads a signature or expects
to see a particular function: it goes by an argument's position, and passes the rest on.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

from .._core import loops
from .._core.carry import Job, runs_in_other_interpreters
from .._core.stack import EMPTY, chosen_in, variable, wanted
from .._core.thread import followers
from .starting import bare, start_carrying, starting

Method = Callable[..., Any]
Wrapper = Callable[..., Any]


def _job(function: Any) -> Any:
    return Job(function) if callable(function) and type(function) is not Job else function


def _carrying(**positions: int) -> Wrapper:
    """Makes jobs of these arguments, given by name or at that position."""

    def wrapper(original: Method, /, *args: Any, **kwargs: Any) -> Any:
        listed = list(args)
        for name, position in positions.items():
            if name in kwargs:
                kwargs[name] = _job(kwargs[name])
            elif position < len(listed):
                listed[position] = _job(listed[position])
        return bare(original, *listed, **kwargs)

    return wrapper


def _start(start: Method, thread: threading.Thread, /, *args: Any, **kwargs: Any) -> None:
    if starting.workers or thread.ident is not None:
        start(thread, *args, **kwargs)
    else:
        start_carrying(thread, functools.partial(start, thread, *args, **kwargs), whole=False)


def _submit(submit: Method, pool: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    carried = starting.workers or type(fn) is Job
    if carried or not callable(fn) or runs_in_other_interpreters(pool):
        return bare(submit, pool, fn, *args, **kwargs)
    return bare(submit, pool, Job(fn, args, kwargs))


def _map(map: Method, pool: Any, /, *args: Any, **kwargs: Any) -> Any:
    """With `buffersize`, later jobs are submitted by whoever reads the results."""
    if args and kwargs.get("buffersize") and not runs_in_other_interpreters(pool):
        args = (_job(args[0]), *args[1:])
    return map(pool, *args, **kwargs)


def _hook_loop(call_soon_threadsafe: Method, loop: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Django's `async_to_sync` sends a view to a loop in which no scope may ever be entered."""
    context = kwargs.get("context")
    top = variable.get() if context is None else context.get(variable, EMPTY)
    chooses = wanted(top) is not None or (followers and chosen_in(top) is not None)
    if chooses and not loops.is_hooked(loop):
        loops.hook_of(loop)
        if loops.is_hooked(loop):  # the hook may have wrapped this very method
            return loop.call_soon_threadsafe(*args, **kwargs)
    return call_soon_threadsafe(loop, *args, **kwargs)


# By module, what is wrapped once that has been imported.
METHODS: dict[str, dict[str, Wrapper]] = {
    "threading": {"Thread.start": _start},
    "concurrent.futures.thread": {
        "ThreadPoolExecutor.submit": _submit,
        "ThreadPoolExecutor.map": _map,
    },
    "multiprocessing.pool": {  # callbacks are jobs too: joblib submits each next batch from one
        "ThreadPool.__init__": bare,
        "ThreadPool.apply_async": _carrying(func=1, callback=4, error_callback=5),
        "ThreadPool._map_async": _carrying(func=1, callback=5, error_callback=6),
        "ThreadPool.imap": _carrying(func=1),
        "ThreadPool.imap_unordered": _carrying(func=1),
    },
    "asyncio.base_events": {"BaseEventLoop.call_soon_threadsafe": _hook_loop},
    "uvloop": {"Loop.call_soon_threadsafe": _hook_loop},
    "anyio._backends._asyncio": {
        "WorkerThread.start": bare,
        "AsyncIOBackend.run_sync_in_worker_thread": _carrying(func=1),
    },
    # AnyIO's other back end uses this pool too.
    "trio._core._thread_cache": {"ThreadCache.start_thread_soon": _carrying(fn=1)},
}


def methods_of(name: str, module: Any) -> dict[str, Wrapper]:
    if name.startswith("anyio") and not hasattr(module, "AsyncIOBackend"):  # AnyIO 3
        return {"WorkerThread.start": bare, "run_sync_in_worker_thread": _carrying(func=0)}
    return METHODS.get(name, {})
