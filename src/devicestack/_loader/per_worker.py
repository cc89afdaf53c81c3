"""`per_worker`: a stand-in for an object that each thread must open for itself."""

from __future__ import annotations

import functools
import inspect
import operator
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from .._checks import check_callable
from . import sample
from .isolation import call_at

T = TypeVar("T")
_opened = threading.local()  # in a loader's worker, `.objects` lists what it must close
# By `id`, the stand-ins that have settings for `all_settings` to copy.
_with_settings: weakref.WeakValueDictionary[int, PerWorker] = weakref.WeakValueDictionary()


@dataclass(eq=False)
class _Setting:
    """An assignment, or a call of `set_epoch`, that other threads' objects must get too."""

    apply: Callable[[Any], object]
    origin: Any  # the object that got it first
    value: Any = None  # what was assigned


class PerWorker:
    __slots__ = ("__weakref__", "_calls", "_factory", "_local", "_settings")

    def __init__(self, factory: Callable[[], Any]) -> None:
        object.__setattr__(self, "_factory", factory)
        object.__setattr__(self, "_local", threading.local())
        # What the program has done through it, other than to load a sample.
        object.__setattr__(self, "_settings", {})  # by name, the oldest first
        object.__setattr__(self, "_calls", set())  # the other methods that changed attributes

    def __getattr__(self, name: str) -> Any:
        if name == "__deepcopy__":  # a copy must be a stand-in too
            raise AttributeError(name)
        found = getattr(own(self), name)
        if inspect.ismethod(found) and _is_setting_up():
            return functools.wraps(found)(functools.partial(_call_and_note, self, found))
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(own(self), name, value)
        if _is_setting_up():
            _note(self, name, _Setting(lambda each: setattr(each, name, value), own(self), value))

    def __delattr__(self, name: str) -> None:
        delattr(own(self), name)
        self._settings.pop(name, None)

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
    **{each.__name__: each for each in (bool, len, iter, next)},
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
        local.object, local.applied = _call_for(sample.OPEN, value._factory), {}
        local.process = os.getpid()
        getattr(_opened, "objects", []).append(local.object)
        if (at := sample.cursor.get()) is not None:
            up_to_date(value, at.settings)
    return local.object


def all_settings() -> dict[PerWorker, dict[str, _Setting]]:
    """A pass keeps these, or a slow worker would get a setting that is meant for a later pass."""
    living = (reference() for reference in _with_settings.valuerefs())
    return {each: each._settings.copy() for each in living if each is not None}


def up_to_date(value: Any, kept: dict[PerWorker, dict[str, _Setting]] | None = None) -> Any:
    """`own(value)`, with the settings made on other threads' objects: those `kept`, or today's."""
    if (found := own(value)) is value:
        return value
    settings = value._settings.copy() if kept is None else kept.get(value, {})
    for name, setting in settings.items():
        if setting.origin is not found and value._local.applied.get(name) is not setting:
            value._local.applied[name] = setting
            _call_for(sample.SAMPLER, setting.apply, found)
    return found


def _call_for(purpose: int, function: Callable[..., Any], *args: Any) -> Any:
    """Which sample comes first on this thread must not change the call's random numbers."""
    if (at := sample.cursor.get()) is None:
        return function(*args)
    return call_at(at.sibling(purpose), function, *args)


def share_epoch(value: Any, origin: Any, /, *args: Any, **kwargs: Any) -> None:
    """If `value` is a stand-in, its other objects get the `set_epoch` that `origin` has had."""
    if type(value) is PerWorker:
        call = operator.methodcaller("set_epoch", *args, **kwargs)
        _note(value, "set_epoch", _Setting(call, origin))


def _is_setting_up() -> bool:
    """Whether the caller is the program, or a `set_epoch` that a loader has called."""
    return (at := sample.cursor.get()) is None or at.purpose == sample.SAMPLER


def _note(stand_in: PerWorker, name: str, setting: _Setting) -> None:
    stand_in._settings.pop(name, None)  # it must come after the others, as it did in the program
    stand_in._settings[name] = setting
    _with_settings[id(stand_in)] = stand_in


def _call_and_note(stand_in: PerWorker, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    held = getattr(method.__self__, "__dict__", {})
    before = dict(held)
    result = method(*args, **kwargs)
    if method.__name__ == "set_epoch":
        share_epoch(stand_in, own(stand_in), *args, **kwargs)
    elif any(value is not before.get(name) for name, value in list(held.items())):
        stand_in._calls.add(method.__name__)
    return result


def lost_call(value: Any) -> str | None:
    """A method by which the program has set up a stand-in's object, which workers would miss."""
    return min(value._calls, default=None) if type(value) is PerWorker else None


def opened_here() -> list[Any]:
    """Begin to list the objects that this thread opens."""
    objects: list[Any] = []
    _opened.objects = objects
    return objects
