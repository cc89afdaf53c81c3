"""`patch_threads`: carry scopes to the threads and pools that other code owns."""

from __future__ import annotations

import concurrent.futures.thread
import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any, Self

from .._core.carry import Job
from . import greenlets
from .importing import ImportWatcher
from .starting import bare, start_carrying, starting

Method = Callable[..., Any]
_POOL_WORKER = concurrent.futures.thread._worker
_lock = threading.RLock()


class ThreadPatches:
    """The patches in force, and how many calls of `patch_threads` want them."""

    def __init__(self) -> None:
        self.holders = 0
        self._undos: list[Callable[[], None]] = []
        self._watcher = ImportWatcher(_LIBRARIES, self._patch_module)

    def hold(self) -> None:
        self.holders += 1
        if self.holders == 1:
            self.wrap(threading.Thread, "start", _start)
            self.wrap(concurrent.futures.ThreadPoolExecutor, "submit", _submit)
            self._undos.append(greenlets.follow())
            self._watcher.start()

    def release(self) -> None:
        self.holders -= 1
        if not self.holders:
            self._watcher.stop()
            while self._undos:
                self._undos.pop()()

    def _patch_module(self, name: str, module: Any) -> None:
        if self.holders:
            _LIBRARIES[name](self, module)

    def on_undo(self, action: Callable[[], None]) -> None:
        self._undos.append(action)

    def wrap(self, owner: Any, name: str, wrapper: Callable[[Method], Method]) -> None:
        """Replace a method. If another library wraps it later, ours stays, and does nothing."""
        own = vars(owner).get(name)

        def inherited(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(super(owner, self), name)(*args, **kwargs)

        original = getattr(own, "__func__", own) or functools.wraps(getattr(owner, name))(inherited)
        ours: Any = functools.wraps(original)(wrapper(original))
        ours = classmethod(ours) if isinstance(own, classmethod) else ours

        def undo() -> None:
            if vars(owner).get(name) is ours:
                delattr(owner, name) if own is None else setattr(owner, name, own)

        setattr(owner, name, ours)
        self._undos.append(undo)


def _job(function: Any) -> Any:
    wraps = _patches.holders and type(function) is not Job and callable(function)
    return Job(function) if wraps else function


def _start(start: Method) -> Method:
    def carrying(self: threading.Thread) -> None:
        if not _patches.holders or starting.workers or self.ident is not None:
            start(self)
        elif getattr(self, "_target", None) is _POOL_WORKER:  # cheaper than a `bare` submit
            bare(start, self)
        else:
            start_carrying(self, functools.partial(start, self), whole=False)

    return carrying


def _starts_workers(method: Method) -> Method:
    return lambda *args, **kwargs: bare(method, *args, **kwargs)


def _submit(submit: Method) -> Method:
    def carrying(self: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _patches.holders and type(fn) is not Job and not starting.workers:
            fn = Job(fn)
        return submit(self, fn, *args, **kwargs) if args or kwargs else submit(self, fn)

    return carrying


def _submit_and_start(submit: Method) -> Method:
    return lambda self, fn, *args, **kwargs: bare(submit, self, _job(fn), *args, **kwargs)


def _carry_named(submit: Method) -> Method:
    """Callbacks are jobs too: joblib submits each next batch from one."""
    signature = inspect.signature(submit)

    def carrying(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        for name in bound.arguments.keys() & {"func", "callback", "error_callback"}:
            bound.arguments[name] = _job(bound.arguments[name])
        return submit(*bound.args, **bound.kwargs)

    return carrying


def _multiprocessing(patches: ThreadPatches, module: Any) -> None:
    patches.wrap(module.ThreadPool, "__init__", _starts_workers)
    for name in ("apply_async", "_map_async", "imap", "imap_unordered"):
        patches.wrap(module.ThreadPool, name, _carry_named)


def _anyio(patches: ThreadPatches, module: Any) -> None:
    patches.wrap(module.AsyncIOBackend, "run_sync_in_worker_thread", _carry_named)
    patches.wrap(module.WorkerThread, "start", _starts_workers)


def _trio(patches: ThreadPatches, module: Any) -> None:
    """AnyIO's other back end uses this pool too."""
    patches.wrap(module.ThreadCache, "start_thread_soon", _submit_and_start)


def _gevent(patches: ThreadPatches, module: Any) -> None:
    greenlets.watch()
    module.Greenlet.add_spawn_callback(greenlets.inherit)
    patches.on_undo(lambda: module.Greenlet.remove_spawn_callback(greenlets.inherit))


_LIBRARIES = {
    "multiprocessing.pool": _multiprocessing,
    "anyio._backends._asyncio": _anyio,
    "trio._core._thread_cache": _trio,
    "greenlet": lambda patches, module: greenlets.watch(),
    "gevent.greenlet": _gevent,
}
_patches = ThreadPatches()


class Patch:
    """One call of `patch_threads`. The patches come off when every such call has been undone."""

    def __init__(self) -> None:
        with _lock:
            _patches.hold()
        self._held = True

    def undo(self) -> None:
        """Take the patches off. Those of other libraries keep working."""
        with _lock:
            if self._held:
                self._held = False
                _patches.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch_threads() -> Patch:
    """Make scopes reach every thread of the process. It is the application's call to make.

    A `threading.Thread` then starts with the scopes of whoever calls `start`. A job gets its
    submitter's in `concurrent.futures`, `multiprocessing.pool.ThreadPool`, AnyIO and Trio, and
    greenlets keep their own GPU across a switch. That holds for pools made earlier and libraries
    imported later. No other context variable is carried, and it does not start CUDA.

    Returns
    -------
    object
        Its `undo()`, or the end of a `with`, takes the patches off again. After several calls
        they stay on until each has been undone.

    Examples
    --------
    >>> from concurrent.futures import ThreadPoolExecutor as Standard
    >>> with patch_threads(), Standard() as pool, device("cpu"):
    ...     pool.submit(device_stack).result()
    (<Device cpu>,)
    """
    return Patch()
