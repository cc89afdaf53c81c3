"""`per_worker`: a stand-in for an object that each thread must open for itself."""

from __future__ import annotations

import functools
import inspect
import operator
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from .._checks import check_callable
from . import sample
from .isolation import call_at

T = TypeVar("T")
_opened = threading.local()  # in a loader's worker, `.objects` lists what it must close


class PerWorker:
    __slots__ = ("_assigned", "_calls", "_factory", "_local")

    def __init__(self, factory: Callable[[], Any]) -> None:
        object.__setattr__(self, "_factory", factory)
        object.__setattr__(self, "_local", threading.local())
        # What the program has done to its own thread's object, outside any loader's code.
        object.__setattr__(self, "_assigned", {})
        object.__setattr__(self, "_calls", set())  # the methods that changed its attributes

    def __getattr__(self, name: str) -> Any:
        if name == "__deepcopy__":  # a copy must be a stand-in too
            raise AttributeError(name)
        found = getattr(own(self), name)
        if inspect.ismethod(found) and sample.cursor.get() is None and name != "set_epoch":
            return functools.partial(_note_changes, found, self._calls)
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(own(self), name, value)
        if sample.cursor.get() is None:
            self._assigned[name] = value

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return own(self)(*args, **kwargs)

    def __repr__(self) -> str:
        return f"per_worker({self._factory!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return per_worker, (self._factory,)


# Python looks these up on the class, so `__getattr__` never sees them.
_OPERATIONS: dict[str, Any] = {
    "enter": lambda target: target.__enter__(),
    "exit": lambda target, *error: target.__exit__(*error),
    **{each.__name__: each for each in (delattr, bool, len, iter, next)},
    **{name: getattr(operator, name) for name in ("getitem", "setitem", "delitem", "contains")},
}
for _name, _operation in _OPERATIONS.items():
    setattr(PerWorker, f"__{_name}__", lambda self, *args, do=_operation: do(own(self), *args))


def per_worker(factory: Callable[[], T]) -> T:
    """A stand-in that gives each thread an object of its own, such as an open file.

    Use it as a loader's source, or as an attribute of one. Attributes, calls, indexing and
    iteration are passed on to the calling thread's object. An attribute that you assign is also
    set on the objects that a loader's workers make later. It pickles where `factory` does.

    Parameters
    ----------
    factory : callable
        Called with no argument, at each thread's first use. If the result has a `close` method,
        that is called when a loader's worker ends.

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
    """The calling thread's object, if `value` is a stand-in. Else `value` itself."""
    if type(value) is not PerWorker:
        return value
    local = value._local
    if getattr(local, "process", None) != os.getpid():  # a fork must not share a file's position
        if (at := sample.cursor.get()) is None:
            local.object = value._factory()
        else:  # which sample comes first on this thread must not change its random numbers
            opening = sample.Cursor(at.seed, at.epoch, sample.OPEN, at.isolated)
            local.object = call_at(opening, value._factory)
            for name, assigned in value._assigned.copy().items():
                setattr(local.object, name, assigned)
        local.process = os.getpid()
        getattr(_opened, "objects", []).append(local.object)
    return local.object


def _note_changes(method: Any, calls: set[str], /, *args: Any, **kwargs: Any) -> Any:
    held = getattr(method.__self__, "__dict__", {})
    before = dict(held)
    result = method(*args, **kwargs)
    if any(value is not before.get(name) for name, value in list(held.items())):
        calls.add(method.__name__)
    return result


def lost_call(value: Any) -> str | None:
    """A method by which the program has set up a stand-in's object, which workers would miss."""
    return min(value._calls, default=None) if type(value) is PerWorker else None


def opened_here() -> list[Any]:
    """Begin to list the objects that this thread opens."""
    objects: list[Any] = []
    _opened.objects = objects
    return objects
