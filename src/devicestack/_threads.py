"""Take scopes along to other threads: `bind`, `Thread` and `ThreadPoolExecutor`."""

from __future__ import annotations

import concurrent.futures
import contextvars
import functools
import threading
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast

from . import _backends
from ._checks import check_callable
from ._core import carry
from ._core.choice import chosen
from ._core.decorators import finish_later, wrap_resumable
from ._core.device import Device
from ._core.stack import EMPTY, Frame, make
from ._core.steps import Carried

P = ParamSpec("P")
T = TypeVar("T")


def bind(fn: Callable[P, T]) -> Callable[P, T]:
    """Capture the scopes in force now. The result runs `fn` under them, in any thread.

    It may run many times at once, and each call restores its thread. It pickles where `fn` does,
    carrying the device alone. Binding does not start CUDA; a call under a GPU does.

    >>> with device("cpu"):
    ...     job = bind(device_stack)
    >>> job()
    (<Device cpu>,)
    """
    check_callable("fn", fn)
    return cast(Callable[P, T], _Bound(fn, carry.capture(), chosen()))


class _Bound:
    def __init__(self, function: Callable[..., Any], top: Frame, device: Device | None) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._device = device
        self._run = Carried(top)
        self._new_steps = functools.partial(Carried, top, may_await=True)
        self._resumable = wrap_resumable(function, self._new_steps)
        if self._resumable is not None:  # from these, `inspect` tells what kind of function it is
            for name in ("__name__", "__code__", "__defaults__", "__kwdefaults__"):
                setattr(self, name, getattr(self._resumable, name))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._resumable is not None:
            return self._resumable(*args, **kwargs)
        return finish_later(self._run(self._function, *args, **kwargs), self._new_steps)

    def __reduce__(self) -> tuple[Any, ...]:
        return _bound_to, (self._function, self._device)


def _bound_to(function: Callable[..., Any], device: Device | None) -> _Bound:
    return _Bound(function, make(EMPTY, device, None, None, None) if device else EMPTY, device)


def _as_submitted(function: Callable[..., T]) -> Callable[..., T]:
    """Give `function` the caller's context and real GPU, on a thread that is the library's own."""
    carry.capture()
    context, gpu = contextvars.copy_context(), _backends.active.peek()

    def run(*args: Any, **kwargs: Any) -> T:
        context.run(carry.settle, gpu)
        return context.run(function, *args, **kwargs)

    return run


class Thread(threading.Thread):
    """A `threading.Thread` that runs in the context, and on the GPU, of whoever calls `start`."""

    __module__ = "devicestack"

    if not TYPE_CHECKING:  # type checkers keep the standard signature

        @functools.wraps(threading.Thread.__init__)
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self._has_own_context = kwargs.get("context") is not None

    _has_own_context = False  # Python 3.14's `context=`, which beats the caller's

    def start(self) -> None:
        if self.ident is not None:
            super().start()  # raises the standard error
        # `run` is replaced on the instance, so that a subclass's own is covered too.
        attributes = vars(self)
        before = {"run": attributes["run"]} if "run" in attributes else {}
        has_own_context = self._has_own_context
        run = self.run if has_own_context else _as_submitted(self.run)

        def put_back() -> None:
            attributes.pop("run", None)
            attributes.update(before)

        def run_once() -> None:
            put_back()
            if has_own_context:
                carry.settle()
            run()

        attributes["run"] = run_once
        try:
            super().start()
        except RuntimeError:
            put_back()
            raise


class ThreadPoolExecutor(concurrent.futures.ThreadPoolExecutor):
    """A pool whose jobs get the context and GPU of whoever submits them, and nothing else."""

    __module__ = "devicestack"

    def submit(
        self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> concurrent.futures.Future[T]:
        return super().submit(_as_submitted(fn), *args, **kwargs)
