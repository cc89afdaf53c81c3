"""`Thread` and `ThreadPoolExecutor`: the standard ones, with the caller's scopes."""

from __future__ import annotations

import concurrent.futures
import contextvars
import copy
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from .. import _backends
from .._argument_types import DevicesLike
from .._core.background import without_scopes
from .._core.device import from_id
from .._core.handoff import Job, context_of
from .._core.stack import ScopeEntry, chosen_in, detached, new_root, process, variable, worker
from .._core.thread import local
from .._hardware.device_lists import device_list
from .starting import start_carrying

P = ParamSpec("P")
T = TypeVar("T")


class Thread(threading.Thread):
    """A `threading.Thread` with the context, the GPU and the streams of whoever calls `start`.

    Started inside a lease, it holds that lease's slot until it ends. A thread that is to live for
    ever needs `daemon=True`, and then holds no slot.
    """

    __module__ = "devicestack"
    # A thread inherits `daemon` from its creator, and the workers of AnyIO and Trio are daemons.
    __daemon_is_inherited = False

    if not TYPE_CHECKING:  # a type checker then sees the standard signature

        def __init__(self, *args, daemon=None, **kwargs):
            super().__init__(*args, daemon=daemon, **kwargs)
            self.__daemon_is_inherited = daemon is None

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "daemon":
            self.__daemon_is_inherited = False

    def start(self) -> None:
        if self.ident is not None:
            super().start()  # raises the standard error
        holds_slots = self.__daemon_is_inherited or not self.daemon
        start_carrying(self, super().start, whole=True, holds_slots=holds_slots)


class _Initialized(threading.local):
    top: ScopeEntry | None = None  # what this worker's initializer chose, through this library
    gpu: int | None = None  # or through raw CuPy


_initialized = _Initialized()


class ThreadPoolExecutor(concurrent.futures.ThreadPoolExecutor):
    """A pool whose jobs get the context, the GPU and the streams of whoever submits them.

    A job gets nothing from an earlier one. Where the submitter has no scope or `use()` of its own,
    a device that `initializer` chose stands. As with `asyncio.to_thread`, a job has a copy of all
    its submitter's context variables, and so shares the objects in them, such as Sentry's scope.

    Parameters
    ----------
    max_workers, thread_name_prefix, initializer, initargs
        As in `concurrent.futures`.
    devices : list of DeviceLike or str, optional
        Give each worker one of these, in turn; by default there is one worker for each. A job
        runs in a scope for its worker's device, and its GPU work has ended when its result comes.
        That device is also the default on the worker, for code that runs in an empty `Context`.

    Raises
    ------
    DeviceUnavailableError
        If one of `devices` is missing.
    ValueError
        If `max_workers` would leave one of `devices` without a worker.
    """

    __module__ = "devicestack"

    def __init__(
        self,
        max_workers: int | None = None,
        thread_name_prefix: str = "",
        initializer: Callable[..., object] | None = None,
        initargs: tuple[Any, ...] = (),
        *,
        devices: DevicesLike | None = None,
    ) -> None:
        found = [] if devices is None else device_list(devices)
        if found and max_workers is not None and max_workers < len(found):
            raise ValueError(
                f"max_workers={max_workers} would leave some of the {len(found)} devices idle."
                " Leave it out, or name fewer devices."
            )
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        turns = itertools.cycle(found or [None])
        super().__init__(
            len(found) or None if max_workers is None else max_workers,
            thread_name_prefix,
            functools.partial(_set_up, turns, threading.Lock(), initializer, initargs),
        )

    def submit(
        self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> concurrent.futures.Future[T]:
        return without_scopes(super().submit, _run, _as_job(fn, args, kwargs).hold_slots())  # type: ignore[no-any-return]

    def map(self, fn: Callable[..., T], *iterables: Iterable[Any], **options: Any) -> Iterator[T]:
        # With `buffersize`, later jobs are submitted by whoever reads the results.
        return super().map(Job(fn, context=contextvars.copy_context()), *iterables, **options)


def _as_job(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Job:
    """A job that has a whole context, and takes no further argument."""
    if type(function) is Job and function.context is not None:  # from `map` or `to_thread`
        job, function = copy.copy(function), function.__wrapped__
    else:
        function = function.__wrapped__ if type(function) is Job else function
        own = context_of(function)
        job = Job(function, context=contextvars.copy_context() if own is None else own)
    # `context.run`, which `to_thread` submits, would leave the worker's scope inside the job.
    if context_of(function) is not None:
        call = functools.partial(function, *args, **kwargs)  # which unwraps a partial
        if call.args:
            function, args, kwargs = call.args[0], call.args[1:], call.keywords
    job.__wrapped__ = lambda: function(*args, **kwargs)
    return job


def _set_up(turns: Any, lock: threading.Lock, initializer: Any, initargs: tuple[Any, ...]) -> None:
    with lock:
        worker.device = next(turns)
    if initializer is None:
        return
    if worker.device is not None:
        worker.device.use()
    elif process.gpu is not None and not _backends.active.forked:
        local.thread.move(process.gpu)
    before = _backends.active.peek()
    initializer(*initargs)
    if chosen_in(variable.get()) is not None:
        _initialized.top = detached(variable.get())
    elif (gpu := _backends.active.peek()) is not None and gpu != before:
        _initialized.gpu = gpu


def _run(job: Job) -> Any:
    if worker.device is None and chosen_in(job.top) is None:
        if _initialized.top is not None:
            job.top = _initialized.top
        elif _initialized.gpu is not None and process.gpu is not None:
            job.top = new_root(from_id(_initialized.gpu))  # `get_device()` must not say the default
        elif _initialized.gpu is not None:
            job.gpu = _initialized.gpu
    return job.run(functools.partial(job.call_holding, job.__wrapped__), worker.device)
