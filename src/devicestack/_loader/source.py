"""What kind of source a loader has, and what its earlier passes have done to it."""

from __future__ import annotations

import inspect
import sys
import threading
import weakref
from collections.abc import Generator, Iterator, Mapping
from os import PathLike
from typing import Any

from .._checks import as_integer
from .._errors import quote, type_name
from .rows import is_sparse
from .sample import Cursor
from .tables import Table

Numbered = tuple[int, Any]  # an item of an iterable, after its position there
_PATIENCE = 5  # seconds
USED_UP = (
    "The loader's {role}, a {kind}, is used up, so this pass would be empty or lack items. Pass"
    " a list, or an object whose __iter__ starts afresh, or build a new loader for each pass."
)


class Source:
    def __init__(self, data: Any, sampled: bool) -> None:
        cls = type(data)
        self.data = data
        # PyTorch's IterableDataset inherits a __getitem__ that only raises.
        streams = any(base.__name__ == "IterableDataset" for base in cls.__mro__)
        keyed = hasattr(cls, "__getitem__") or hasattr(cls, "__getitems__")
        sized = sampled or hasattr(cls, "__len__")
        self.indexable = (keyed and sized and not streams) or is_sparse(data)
        self._gave_items = False
        self._unfinished: Any = None  # the iterator of the latest pass, until it has ended
        self._reader: threading.Thread | None = None
        if isinstance(data, (str, bytes, PathLike)):
            raise TypeError(f"source must hold the items, not name them: got {quote(data)}")
        if not (self.indexable or hasattr(cls, "__iter__")) or getattr(data, "shape", None) == ():
            hint = " Call it, and pass the result." if callable(data) else ""
            raise TypeError(
                "source must be iterable, or indexable with a length,"
                f" not {type_name(data)} {quote(data)}.{hint}"
            )
        if sampled and not self.indexable:
            raise TypeError(
                f"A sampler needs a source that has source[i], not a {type_name(data)}."
            )
        if (
            isinstance(data, Mapping)
            and not (sampled or is_sparse(data))
            and data
            and 0 not in data
        ):
            raise TypeError(
                "source is a mapping, whose keys would have to be 0, 1, 2 and so on."
                " Pass a list of samples, such as list(zip(x, y)), or a data frame."
            )
        if Table.fits(data):
            Table(data)  # raises for columns that share a name

    def length(self) -> int | None:
        if is_sparse(self.data):
            return int(self.data.shape[0])
        try:
            return len(self.data)
        except (TypeError, AttributeError):  # Ray Data's has a __len__ that only raises
            if self.indexable and hasattr(type(self.data), "__len__"):
                raise
            return None

    def read(
        self, cursor: Cursor, stopped: list[bool], ahead: bool
    ) -> Generator[Numbered, None, None]:
        """The items of an iterable, numbered. Close it on the thread that reads it."""
        data, position, iterator = self.data, 0, None
        try:
            if inspect.isgenerator(data) and data.gi_frame is None:
                raise self._used_up()
            # An iterator that rewinds itself must not be under the last pass's reader still.
            if isinstance(data, Iterator) and ahead and self._reader is not None:
                self._reader.join(_PATIENCE)
            self._reader = threading.current_thread() if ahead else None
            iterator = iter(data)
            # An earlier pass has read ahead, so even the rest of this iterator would have a gap.
            if iterator is self._unfinished and not (iterator is data and _rewinds(data)):
                raise self._used_up()
            # One that nobody else holds cannot come back, and must be freed on this thread.
            alone = object()
            shared = sys.getrefcount(iterator) > sys.getrefcount(alone)
            self._unfinished = iterator if shared else None
            for item in iterator:
                self._gave_items = True
                yield position, item
                if stopped:
                    return
                cursor.sample = position = position + 1
            self._unfinished = None
        except Exception as error:
            error.add_note(f"DeviceLoader was reading sample {position} of epoch {cursor.epoch}")
            raise
        finally:
            # It may hold a lock or a connection that only this thread can release.
            if inspect.isgenerator(iterator) and (ahead or iterator is not data):
                iterator.close()
        if self._gave_items and not position:
            raise self._used_up()

    def _used_up(self) -> RuntimeError:
        return RuntimeError(USED_UP.format(role="source", kind=type_name(self.data)))


def _rewinds(iterator: Iterator[Any]) -> bool:
    """Whether its `__iter__` does more than `return self`."""
    code = getattr(type(iterator).__iter__, "__code__", None)
    return code is not None and bool(code.co_names)


# Each object, by its id and the epoch that any loader last gave it, so that loaders can share one.
_given: weakref.WeakValueDictionary[tuple[int, int], Any] = weakref.WeakValueDictionary()


class EpochSetter:
    """Passes each epoch on to an object that has `set_epoch`, unless the program does so."""

    def __init__(self, target: Any) -> None:
        self._target = target
        self._ours = callable(getattr(target, "set_epoch", None))
        self._last: int | None = None

    def set(self, epoch: int) -> None:
        target = self._target
        shown = as_integer(getattr(target, "epoch", None)) if self._ours else None
        if shown is not None and shown != self._last and (id(target), shown) not in _given:
            self._ours = shown <= 0 and self._last is None
        if self._ours:
            target.set_epoch(epoch)
            _given.pop((id(target), shown or 0), None)
            self._last = as_integer(getattr(target, "epoch", None))
            if self._last is not None and hasattr(target, "__weakref__"):
                _given[id(target), self._last] = target
