"""`per_worker`: a proxy for an object that each thread and process must open for itself."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

from .._checks import check_callable
from . import sample
from .randomness import call_at

T = TypeVar("T")


class _EpochCall(NamedTuple):
    """A call of `set_epoch` that one of a proxy's objects has had, and the others must get."""

    number: int  # a later call has a higher one
    apply: Callable[[Any], object]


_call_numbers = itertools.count()
_opened = threading.local()  # in a loader's worker, `.closing` closes what the worker has opened
_with_epochs: weakref.WeakValueDictionary[int, PerWorker] = weakref.WeakValueDictionary()


class PerWorker:
    __slots__ = ("__weakref__", "_epoch_call", "_factory", "_local")

    def __init__(self, factory: Callable[[], Any]) -> None:
        object.__setattr__(self, "_factory", factory)
        object.__setattr__(self, "_local", threading.local())
        object.__setattr__(self, "_epoch_call", None)

    def __getattr__(self, name: str) -> Any:
        if name == "__deepcopy__":  # a copy must be a proxy too
            raise AttributeError(name)
        found = getattr(own(self), name)
        if name == "set_epoch":
            return functools.wraps(found)(functools.partial(_set_epoch, self))
        return found

    def __setattr__(self, name: str, value: Any = None) -> None:
        raise AttributeError(
            f"Cannot change {name!r} through a per_worker proxy, because each worker has an"
            " object of its own. Do it inside the factory, the function that you give to"
            " per_worker."
        )

    __delattr__ = __setattr__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return own(self)(*args, **kwargs)

    def __repr__(self) -> str:
        return f"per_worker({self._factory!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return per_worker, (self._factory,), self._epoch_call and self._epoch_call.apply

    def __setstate__(self, apply: Callable[[Any], object]) -> None:
        _note_epoch(self, apply)


# Python looks these up on the class, so `__getattr__` never sees them.
_OPERATIONS: dict[str, Any] = {
    "enter": lambda target: target.__enter__(),
    "exit": lambda target, *error: target.__exit__(*error),
    **{each.__name__: each for each in (bool, len, iter, next)},
    **{name: getattr(operator, name) for name in ("getitem", "setitem", "delitem", "contains")},
}
for _name, _operation in _OPERATIONS.items():
    setattr(PerWorker, f"__{_name}__", lambda self, *args, do=_operation: do(own(self), *args))


def per_worker(factory: Callable[[], T]) -> T:
    """A proxy that gives each thread and process an object of its own, such as an open file.

    Use it as a loader's source, or as an attribute of one. Attributes, calls, indexing and
    iteration are forwarded to the caller's own object. Only a call of `set_epoch` reaches the
    others too, so set the object up inside `factory`. The proxy pickles where `factory` does.

    Parameters
    ----------
    factory : callable
        Called with no argument, at each thread's first use. It must build a new object each time,
        with the same samples in the same order. If that object has a `close` method, the method is
        called when a loader's worker ends.

    Raises
    ------
    AttributeError
        Later, if an attribute is assigned to the proxy.

    Examples
    --------
    >>> notes = per_worker(list)
    >>> notes.append("this thread's")
    >>> len(notes)
    1
    """
    check_callable("factory", factory)
    return cast(T, PerWorker(factory))


def own(value: Any) -> Any:
    """The calling thread's object, if `value` is a proxy. Else `value` itself."""
    if type(value) is not PerWorker:
        return value
    local = value._local
    if getattr(local, "process", None) != os.getpid():  # a fork must not share a file's position
        local.object, local.epoch_number = _call_for(sample.OPEN, value._factory), -1
        local.process = os.getpid()
        if hasattr(_opened, "closing") and callable(getattr(local.object, "close", None)):
            _opened.closing.callback(local.object.close)
    if (call := value._epoch_call) is not None:
        at = sample.cursor.get()
        if at is not None and at.epoch_calls is not None:
            call = at.epoch_calls.get(value)
        if call is not None and call.number > local.epoch_number:
            local.epoch_number = call.number
            _call_for(sample.SAMPLER, call.apply, local.object)
    return local.object


def _call_for(purpose: int, function: Callable[..., Any], *args: Any) -> Any:
    """Which sample comes first on this thread must not change the call's random numbers."""
    if (at := sample.cursor.get()) is None:
        return function(*args)
    return call_at(at.sibling(purpose), function, *args)


def epoch_calls() -> dict[PerWorker, _EpochCall]:
    """Each iteration keeps these calls, or a slow worker would get a later one's epoch."""
    living = (reference() for reference in _with_epochs.valuerefs())
    return {each: each._epoch_call for each in living if each is not None}


def share_epoch(value: Any, origin: Any, /, *args: Any, **kwargs: Any) -> None:
    """If `value` is a proxy, its other objects get the `set_epoch` that `origin` has had."""
    if type(value) is PerWorker:
        number = _note_epoch(value, operator.methodcaller("set_epoch", *args, **kwargs))
        if getattr(value._local, "object", None) is origin:
            value._local.epoch_number = number


def _set_epoch(proxy: PerWorker, /, *args: Any, **kwargs: Any) -> Any:
    target = own(proxy)
    result = target.set_epoch(*args, **kwargs)
    share_epoch(proxy, target, *args, **kwargs)
    return result


def _note_epoch(proxy: PerWorker, apply: Callable[[Any], object]) -> int:
    call = _EpochCall(next(_call_numbers), apply)
    object.__setattr__(proxy, "_epoch_call", call)
    _with_epochs[id(proxy)] = proxy
    return call.number


@contextlib.contextmanager
def closing_opened() -> Iterator[None]:
    """At the block's end, close the objects that this thread has opened, the newest first."""
    with contextlib.ExitStack() as _opened.closing:
        yield
