"""The wrappers that go on other code's threads, pools and loops. Each takes the original first.

They are installed when a program first chooses a GPU, and change only the device: a thread or a job
has the scopes and the default that Python gives it, and CUDA is made to follow those.
`patch_threads()` uses the same wrappers, and adds `carrying`: a thread or a job that Python would
give no scopes then gets its starter's or its submitter's.

Tracers wrap the same methods, before us or after. So no wrapper here reads a signature or expects
to see a particular function: it goes by an argument's position, and passes the rest on.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from .. import _backends
from .._core import loops
from .._core.background import starting, without_scopes
from .._core.device import from_id
from .._core.handoff import (
    Job,
    context_of,
    initializers_default,
    running,
    runs_in_other_interpreters,
    stack_in,
)
from .._core.stack import ScopeEntry, chosen_in, process, variable, wanted
from .._core.thread import followers, local
from .starting import start_carrying, start_matched

Method = Callable[..., Any]
Wrapper = Callable[..., Any]

carrying = threading.Event()  # set while `patch_threads()` is in force


def _job(function: Any) -> Any:
    """Make a job for a pool that copies its submitter's context, as AnyIO's and Trio's do."""
    return Job(function) if callable(function) and type(function) is not Job else function


def _standard_job(function: Any) -> Any:
    """Make a job for a pool that copies no context. A `context.run` brings a context along."""
    if carrying.is_set() or context_of(function) is not None:
        return _job(function)
    if process.id is None or not callable(function) or type(function) is Job:
        return function
    return functools.partial(_on_the_default, function)


def _on_the_default(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The worker may be older than the process's default, or than its latest change."""
    with initializers_default():
        undo = local.thread.match_anyway(variable.get())
        try:
            return function(*args, **kwargs)
        finally:
            local.thread.restore_but_stay(undo)


def _initialize(initializer: Any, /, *args: Any) -> None:
    """Call a standard pool's initializer, and note whether it chose a GPU through CUDA itself."""
    found = _backends.active.peek() or 0
    initializer(*args)
    gpu = _backends.active.peek()
    if gpu is not None and gpu not in (found, process.gpu) and chosen_in(variable.get()) is None:
        running.initial = from_id(gpu)


def _watched(initializer: Any) -> Any:
    return functools.partial(_initialize, initializer) if callable(initializer) else initializer


def _worker(work: Method, pool: Any, queue: Any, initializer: Any, /, *args: Any) -> None:
    """The main function of an executor's thread. The executor may be older than this wrapper."""
    work(pool, queue, _watched(initializer), *args)


def _queued(make_job: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Make jobs that hold their slots while queued. The pool must call each job just once."""
    return lambda function: job.hold_slots() if type(job := make_job(function)) is Job else job


def _making_jobs(**arguments: tuple[int, Callable[[Any], Any]]) -> Wrapper:
    """Each argument, given by name or at its position, is replaced by what its function makes."""

    def wrapper(original: Method, /, *args: Any, **kwargs: Any) -> Any:
        listed = list(args)
        for name, (position, make_job) in arguments.items():
            if name in kwargs:
                kwargs[name] = make_job(kwargs[name])
            elif position < len(listed):
                listed[position] = make_job(listed[position])
        return without_scopes(original, *listed, **kwargs)

    return wrapper


def _start(start: Method, thread: threading.Thread, /, *args: Any, **kwargs: Any) -> None:
    begin = functools.partial(start, thread, *args, **kwargs)
    if thread.ident is not None:
        begin()  # raises the standard error
    elif carrying.is_set() and not starting.workers:
        start_carrying(thread, begin, whole=False)
    else:
        start_matched(thread, begin)


def _submit(submit: Method, pool: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not starting.workers and not runs_in_other_interpreters(pool):
        fn = _queued(_standard_job)(fn)
    return without_scopes(submit, pool, fn, *args, **kwargs)


def _map(map: Method, pool: Any, /, *args: Any, **kwargs: Any) -> Any:
    """With `buffersize`, later jobs are submitted by whoever reads the results."""
    if args and kwargs.get("buffersize") and carrying.is_set():
        if not runs_in_other_interpreters(pool):
            args = (_job(args[0]), *args[1:])
    return map(pool, *args, **kwargs)


def _needs_a_hook(top: ScopeEntry) -> bool:
    return wanted(top) is not None or bool(followers and chosen_in(top) is not None)


def _hooking_the_loop(name: str) -> Wrapper:
    """Wrap a method that gives a loop work to run in its caller's context.

    Django's `async_to_sync` and Zarr send work to a loop in which no scope is ever entered. So does
    `asyncio.run`, when it is called inside a scope.
    """

    def wrapper(original: Method, loop: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not loops.is_hooked(loop) and _needs_a_hook(stack_in(kwargs.get("context"))):
            loops.hook_of(loop)
            if loops.is_hooked(loop):  # the hook may have wrapped this very method
                return getattr(loop, name)(*args, **kwargs)
        return original(loop, *args, **kwargs)

    return wrapper


def _hook_trio(run_sync_soon: Method, token: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`trio.from_thread.run` gives its task the context of the thread that sent it."""
    if _needs_a_hook(variable.get()) and loops.enabled():
        from .._core.loops.trio import running_hook

        run_sync_soon(token, running_hook)
    return run_sync_soon(token, *args, **kwargs)


def _follow_copied_variables(copy: Method, /, *args: Any, **kwargs: Any) -> None:
    """asgiref copies each context variable into the task or thread that is already running."""
    before = variable.get()
    copy(*args, **kwargs)
    if (top := variable.get()) is not before and _needs_a_hook(top):
        loops.restore_at_step_end(local.thread.match_anyway(top))


def _loop_methods(owner: str) -> dict[str, Wrapper]:
    names = "call_soon_threadsafe", "create_task"
    return {f"{owner}.{name}": _hooking_the_loop(name) for name in names}


# By module, what is wrapped once that has been imported.
METHODS: dict[str, dict[str, Wrapper]] = {
    "threading": {"Thread.start": _start},
    "concurrent.futures.thread": {
        "ThreadPoolExecutor.submit": _submit,
        **(
            {"ThreadPoolExecutor.map": _map, "WorkerContext.initialize": _initialize}
            if sys.version_info >= (3, 14)
            else {"_worker": _worker}
        ),
    },
    "multiprocessing.pool": {  # callbacks are jobs too: joblib submits each next batch from one
        "ThreadPool.__init__": _making_jobs(initializer=(2, _watched)),
        "ThreadPool.apply_async": _making_jobs(
            func=(1, _queued(_standard_job)),
            callback=(4, _standard_job),
            error_callback=(5, _standard_job),
        ),
        "ThreadPool._map_async": _making_jobs(
            func=(1, _standard_job), callback=(5, _standard_job), error_callback=(6, _standard_job)
        ),
        "ThreadPool.imap": _making_jobs(func=(1, _standard_job)),
        "ThreadPool.imap_unordered": _making_jobs(func=(1, _standard_job)),
    },
    "asyncio.base_events": _loop_methods("BaseEventLoop"),
    "uvloop": _loop_methods("Loop"),
    "asgiref.sync": {"_restore_context": _follow_copied_variables},
    "anyio._backends._asyncio": {
        "WorkerThread.start": without_scopes,
        "AsyncIOBackend.run_sync_in_worker_thread": _making_jobs(func=(1, _job)),
    },
    # AnyIO's other back end uses this pool too.
    "trio._core._thread_cache": {
        "ThreadCache.start_thread_soon": _making_jobs(fn=(1, _queued(_job)))
    },
    "trio._core._entry_queue": {"TrioToken.run_sync_soon": _hook_trio},
}


def methods_of(name: str, module: Any) -> dict[str, Wrapper]:
    if name.startswith("anyio") and not hasattr(module, "AsyncIOBackend"):  # AnyIO 3
        to_thread = _making_jobs(func=(0, _job))
        return {"WorkerThread.start": without_scopes, "run_sync_in_worker_thread": to_thread}
    return METHODS.get(name, {})
