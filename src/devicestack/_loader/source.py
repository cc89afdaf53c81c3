"""Tell indexable sources from iterables, and notice an iterable that is used up."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from os import PathLike
from typing import Any

from .._errors import quote, type_name
from .order import Numbered
from .sample import Cursor

_USED_UP = (
    "The loader's source, a {kind}, is used up, so this pass would be empty or lack items. Pass"
    " a list, or an object whose __iter__ starts afresh, or build a new loader for each pass."
)


class Source:
    def __init__(self, data: Any) -> None:
        cls = type(data)
        # PyTorch's IterableDataset inherits a __getitem__ that only raises.
        streams = any(base.__name__ == "IterableDataset" for base in cls.__mro__)
        self.data = data
        self.indexable = hasattr(cls, "__getitem__") and hasattr(cls, "__len__") and not streams
        self._opened = self._gave_items = False
        if isinstance(data, (str, bytes, PathLike)):
            raise TypeError(f"source must hold the items, not name them: got {quote(data)}")
        if not (self.indexable or hasattr(cls, "__iter__")) or getattr(data, "shape", None) == ():
            hint = " Call it, and pass the result." if callable(data) else ""
            raise TypeError(
                "source must be iterable, or indexable with a length,"
                f" not {type_name(data)} {quote(data)}.{hint}"
            )
        if isinstance(data, Mapping) and len(data) and 0 not in data:
            raise TypeError(
                "source is a mapping, whose keys would have to be 0, 1, 2 and so on."
                " Pass a list of samples, such as list(zip(x, y))."
            )

    def __len__(self) -> int:
        if not hasattr(type(self.data), "__len__"):
            raise TypeError(f"This loader has no length: its source is a {type_name(self.data)}.")
        return len(self.data)

    def claim(self) -> None:
        """Begin a pass. An earlier one has read ahead, so even a rest would have gaps."""
        data = self.data
        restarts = inspect.isfunction(getattr(type(data), "__iter__", None))
        one_shot = isinstance(data, Iterator) and (
            not restarts or type(data).__iter__ is Iterator.__iter__
        )
        closed = inspect.isgenerator(data) and data.gi_frame is None
        if not self.indexable and (closed or (one_shot and self._opened)):
            raise RuntimeError(_USED_UP.format(kind=type_name(data)))
        self._opened = True

    def read(self, cursor: Cursor, stopped: list[bool]) -> Iterator[Numbered]:
        """The items of an iterable, numbered."""
        position = 0
        try:
            for item in self.data:
                self._gave_items = True
                yield position, item
                if stopped:
                    return
                cursor.sample = position = position + 1
        except Exception as error:
            error.add_note(f"DeviceLoader was reading sample {position} of epoch {cursor.epoch}")
            raise
        if self._gave_items and not position:
            raise RuntimeError(_USED_UP.format(kind=type_name(self.data)))
