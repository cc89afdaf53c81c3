"""Data frames, Arrow tables and their columns, as sources and as whole batches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..._arrays.find_kind import HOST, kind_of
from ..._checks import import_numpy
from ..._trees import tree as trees
from .columns import Column

# The methods by which each library's classes are known.
_COLUMNS = (("iloc", "hasnans"), ("gather", "is_null"), ("to_pylist", "null_count"))
_FRAMES = (("iloc", "columns"), ("get_columns",), ("column_names", "column", "to_pylist"))


def is_table(data: Any) -> bool:
    return is_table_class(type(data))


def is_table_class(cls: type) -> bool:
    return _is_one_of(cls, _COLUMNS + _FRAMES)


def _is_one_of(cls: type, signs: Sequence[Sequence[str]]) -> bool:
    return any(all(hasattr(cls, name) for name in names) for names in signs)


def column_names(data: Any) -> list[Any] | None:
    """The names of a table's columns, or None if `data` is a single column."""
    if _is_one_of(type(data), _COLUMNS):
        return None
    names = list(data.column_names if hasattr(type(data), "column_names") else data.columns)
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"source has two columns named {twice!r}. Rename one of them.")
    return names


class Table:
    """A data frame, whose batch is a dictionary of columns, or a single column."""

    def __init__(self, data: Any) -> None:
        self._names = names = column_names(data)
        self.shape = None if names is None else trees.flat_dict(names)
        self._columns = [Column(data)] if names is None else [Column(data[n]) for n in names]

    def columns(self, rows: Any) -> list[Any]:
        return [column.take(rows) for column in self._columns]

    def samples(self, rows: Any) -> list[Any]:
        """Make a sample of each row. A missing integer is None."""
        masked = import_numpy().ma.masked
        columns = [[None if x is masked else x for x in each] for each in self.columns(rows)]
        if self._names is None:
            return columns[0]
        return [dict(zip(self._names, row, strict=True)) for row in zip(*columns, strict=True)]


def as_arrays(data: Any) -> Any:
    """A table that is a whole batch: one array if its columns are alike, else a dictionary."""
    numpy, table = import_numpy(), Table(data)
    columns = table.columns(numpy.arange(len(data)))
    flat = all(kind_of(each) is HOST and each.ndim == 1 for each in columns)
    if table.shape is not None and flat and len({each.dtype for each in columns}) == 1:
        return numpy.stack(columns, axis=1)
    return trees.rebuild(table.shape, columns)
