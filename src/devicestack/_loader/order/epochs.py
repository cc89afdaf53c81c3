"""Forward each epoch to a source's or a sampler's `set_epoch`, unless the program calls it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from dataclasses import dataclass, field
from typing import Any

from ..._checks import as_integer
from .. import sample
from ..per_worker import own, share_epoch


@dataclass
class _EpochRecord:
    """What is known about one object, shared by every loader that has it."""

    shown: int = 0  # its `.epoch`, as a loader last left it
    by_program: bool = False
    watched: bool = False  # whether a loader has had it yet
    # Setters that got the object from a `per_worker` proxy. They forward its calls to the workers.
    setters: weakref.WeakSet[EpochSetter] = field(default_factory=weakref.WeakSet)


_records: weakref.WeakValueDictionary[int, _EpochRecord] = weakref.WeakValueDictionary()


def _record_of(target: Any) -> _EpochRecord:
    if (record := _records.get(id(target))) is None:
        record = _records[id(target)] = _EpochRecord()
        with contextlib.suppress(TypeError):  # without weak references, only a setter keeps it
            weakref.finalize(target, id, record)  # keeps it for as long as the target lives
    return record


def _note_call(target: Any, /, *args: Any, **kwargs: Any) -> None:
    record, epoch = _record_of(target), next(iter((*args, *kwargs.values())), None)
    # A cursor means that a loader is calling. Constructors often call `self.set_epoch(0)`.
    if sample.cursor.get() is None and (record.watched or as_integer(epoch) != 0):
        record.by_program = True
    for setter in list(record.setters):
        share_epoch(setter.given, setter.target, *args, **kwargs)


def _watch(method: Any) -> None:
    """Make the method's class report its calls.

    Nothing else shows them. After `next(iter(loader))`, a program's `sampler.set_epoch(0)` leaves
    the sampler just as the loader had. Wrapping the class leaves objects fit to copy and pickle.
    """
    cls = type(method.__self__)
    original = inspect.getattr_static(cls, "set_epoch", None)
    if not inspect.isfunction(original) or hasattr(original, "reports_to_loaders"):
        return

    @functools.wraps(original)
    def set_epoch(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        _note_call(self, *args, **kwargs)
        return result

    vars(set_epoch)["reports_to_loaders"] = True
    cls.set_epoch = set_epoch


class EpochSetter:
    def __init__(self, given: Any) -> None:
        """`given` has `set_epoch`, perhaps by forwarding it to another object."""
        self.given = given
        self.target = target = own(given)
        # A batch sampler may forward the call to its sampler, which the program may call directly.
        inner = getattr(target, "sampler", None)
        methods: list[Any] = [target.set_epoch, getattr(inner, "set_epoch", None)]
        methods = [each for each in methods if inspect.ismethod(each)]
        self._owners = [each.__self__ for each in methods] or [target]
        self._records = [_record_of(each) for each in self._owners]
        for method in methods:
            _watch(method)
        for record in self._records:
            record.watched = True
        if target is not given:
            self._records[0].setters.add(self)

    def is_called_by_program(self) -> bool:
        """Whether the program has called the method, or has changed `.epoch` in another way."""
        for owner, record in zip(self._owners, self._records, strict=True):
            record.by_program |= _shown(owner) != record.shown
        return any(record.by_program for record in self._records)

    def set(self, epoch: int) -> None:
        """Call it under a cursor."""
        if not self.is_called_by_program():
            self.target.set_epoch(epoch)
            share_epoch(self.given, self.target, epoch)  # `_watch` cannot wrap every kind of method
            self.accept()

    def accept(self) -> None:
        """Take note that the target's present `.epoch` is a loader's doing."""
        for owner, record in zip(self._owners, self._records, strict=True):
            record.shown = _shown(owner)


def setter_for(target: Any) -> EpochSetter | None:
    """The setter for `target`, or None unless its `set_epoch` needs only the epoch."""
    try:
        inspect.signature(own(target).set_epoch).bind(0)
    except (AttributeError, TypeError):
        return None
    except ValueError:  # it is written in C, and shows no signature
        pass
    return EpochSetter(target)


def _shown(owner: Any) -> int:
    return max(as_integer(getattr(owner, "epoch", getattr(owner, "_epoch", 0))) or 0, 0)
