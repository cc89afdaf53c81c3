"""Rows of pandas, Polars and Arrow data, by position and in their own dtypes.

Each library is known by its methods, and none is imported. A column that NumPy can view is read
through that view. Any other is converted a batch at a time, which keeps memory flat.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from .._checks import import_numpy


class Column:
    def __init__(self, data: Any) -> None:
        self._data = data
        self._view = self._numpy_view()
        self._masks = self._view is None and self._needs_mask()

    def take(self, rows: Any) -> Any:
        if self._view is not None:
            return self._view[rows]
        if not self._masks:
            return self._values(rows)
        # Integers and booleans have no NaN, and as floats they would be rounded.
        numpy, missing = import_numpy(), self._missing(rows)
        present = self._values(rows[~missing])
        values = numpy.zeros(len(rows), present.dtype)
        values[~missing] = present
        return numpy.ma.array(values, mask=missing)

    def _needs_mask(self) -> bool:
        no_rows = import_numpy().empty(0, "int64")
        return self._has_missing() and self._values(no_rows).dtype.kind in "iub"

    def _numpy_view(self) -> Any:
        raise NotImplementedError

    def _has_missing(self) -> bool:
        raise NotImplementedError

    def _missing(self, rows: Any) -> Any:
        raise NotImplementedError

    def _values(self, rows: Any) -> Any:
        raise NotImplementedError


class _Pandas(Column):
    def _numpy_view(self) -> Any:
        return self._data.to_numpy() if isinstance(self._data.dtype, import_numpy().dtype) else None

    def _has_missing(self) -> bool:
        return bool(self._data.hasnans)

    def _missing(self, rows: Any) -> Any:
        return self._data.iloc[rows].isna().to_numpy()

    def _values(self, rows: Any) -> Any:
        return self._data.iloc[rows].to_numpy()


class _Polars(Column):
    def _numpy_view(self) -> Any:
        try:
            return self._data.to_numpy(allow_copy=False)
        except RuntimeError:
            return None

    def _has_missing(self) -> bool:
        return bool(self._data.null_count())

    def _missing(self, rows: Any) -> Any:
        return self._data.gather(rows).is_null().to_numpy()

    def _values(self, rows: Any) -> Any:
        part = self._data.gather(rows)
        # NumPy would give a struct's fields one dtype, and drop their names.
        return (
            import_numpy().array(part.to_list())
            if hasattr(part.dtype, "fields")
            else part.to_numpy()
        )


class _Arrow(Column):
    def _numpy_view(self) -> Any:
        chunks = getattr(self._data, "chunks", [self._data])
        try:
            return chunks[0].to_numpy(zero_copy_only=True) if len(chunks) == 1 else None
        except ValueError:
            return None

    def _has_missing(self) -> bool:
        return bool(self._data.null_count)

    def _missing(self, rows: Any) -> Any:
        return self._part(rows).is_null().to_numpy(zero_copy_only=False)

    def _values(self, rows: Any) -> Any:
        return self._part(rows).to_numpy(zero_copy_only=False)

    def _part(self, rows: Any) -> Any:
        data = self._data
        if getattr(data, "num_chunks", 1) == 1 or not len(rows):
            return data.take(rows) if len(rows) else data.slice(0, 0)
        # `take` would first join every chunk of the column.
        pieces = [piece for row in rows.tolist() for piece in data.slice(row, 1).chunks]
        return sys.modules["pyarrow"].chunked_array(pieces, data.type)


def _kind_of_column(data: Any) -> type[Column] | None:
    cls = type(data)
    if hasattr(cls, "iloc") and hasattr(cls, "hasnans"):
        return _Pandas
    if hasattr(cls, "gather") and hasattr(cls, "is_null"):
        return _Polars
    return _Arrow if hasattr(cls, "to_pylist") and hasattr(cls, "null_count") else None


def _named_columns(data: Any) -> tuple[Sequence[Any], Sequence[Any]] | None:
    cls = type(data)
    if hasattr(cls, "iloc") and hasattr(cls, "columns"):
        return list(data.columns), [column for _, column in data.items()]
    if hasattr(cls, "get_columns"):
        return data.columns, data.get_columns()
    if hasattr(cls, "column_names") and hasattr(cls, "column") and hasattr(cls, "to_pylist"):
        return data.column_names, data.columns
    return None


class Table:
    """A data frame, whose batch is a dictionary of columns, or a single column."""

    def __init__(self, data: Any) -> None:
        named = None if _kind_of_column(data) else _named_columns(data)
        self.names = None if named is None else named[0]
        columns = [data] if named is None else named[1]
        if self.names is not None and len(set(self.names)) < len(self.names):
            twice = next(name for name in self.names if self.names.count(name) > 1)
            raise ValueError(f"source has two columns named {twice!r}. Rename one of them.")
        self._columns = [(_kind_of_column(each) or Column)(each) for each in columns]

    @staticmethod
    def fits(data: Any) -> bool:
        return _kind_of_column(data) is not None or _named_columns(data) is not None

    def columns(self, rows: Any) -> list[Any]:
        return [column.take(rows) for column in self._columns]

    def items(self, rows: Any) -> list[Any]:
        """One sample for each row. A missing integer is None."""
        masked = import_numpy().ma.masked
        columns = [[None if x is masked else x for x in each] for each in self.columns(rows)]
        if self.names is None:
            return columns[0]
        return [dict(zip(self.names, row, strict=True)) for row in zip(*columns, strict=True)]
