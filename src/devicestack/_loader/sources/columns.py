"""One column of pandas, Polars or Arrow data: take rows by position, and turn them into NumPy's.

Each library is known by its methods, and none is imported. A column's form is chosen once, from
its type and its nulls, so that it is the same in every batch.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ..._arrays.find_kind import HOST, kind_of
from ..._checks import import_numpy

Form = Callable[[Any], Any]  # turns some rows of a column into their batch
_ROWS_FOR_A_TAKE = 32  # one `take` from a chunk costs about as much as slicing so many rows


class _Library:
    """What is asked of a library's columns. These are the answers for NumPy's arrays."""

    def chunks(self, column: Any) -> list[Any]:
        return [column]

    def views(self, chunks: list[Any]) -> list[Any] | None:
        """The chunks as NumPy arrays, which are quick to index, or None if that needs a copy."""
        return None

    def take(self, chunk: Any, rows: Any) -> Any:
        return chunk[rows]

    def join(self, pieces: list[Any]) -> Any:
        return import_numpy().concatenate(pieces)

    def pick(self, chunks: list[Any], places: Any) -> Any:
        """Take one row for each `(chunk, row)` in `places`."""
        return import_numpy().array([chunks[at][row] for at, row in places], chunks[0].dtype)

    def form(self, chunks: list[Any]) -> Form:
        """A column of objects may hold arrays, such as embeddings, which are numbers and move."""
        column = chunks[0] if chunks[0].dtype == object else ()
        if kind_of(next(itertools.filterfalse(_is_null, column), None)) is not HOST:
            return lambda part: part
        if len({(getattr(x, "shape", None), getattr(x, "dtype", None)) for x in column}) == 1:
            return HOST.stack
        return lambda part: [None if _is_null(x) else import_numpy().array(x) for x in part]


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and value != value)


class _Nullable(_Library):
    """A library whose columns can have nulls."""

    def nulls(self, part: Any) -> Any:
        raise NotImplementedError

    def has_nulls(self, chunk: Any) -> bool:
        return bool(self.nulls(chunk).any())

    def values(self, part: Any) -> Any:
        """`part` as a NumPy array. Nulls become NaN, NaT or None, which rounds integers."""
        raise NotImplementedError

    def lengths(self, part: Any) -> Any:
        """The length of each row of a column of lists, 0 for a null. None for other columns."""
        return None

    def elements(self, part: Any) -> Any:
        """The elements of all the rows' lists, as one column."""
        raise NotImplementedError

    def fixed_shape(self, chunk: Any) -> tuple[int, ...] | None:
        """The shape of a row, where the column's type gives one."""
        return None

    def row_shape(self, chunks: list[Any]) -> tuple[int, ...] | None:
        """The shape that every row of a column of lists has, by its type or in fact."""
        if (shape := self.fixed_shape(chunks[0])) is not None or any(map(self.has_nulls, chunks)):
            return shape
        lengths = (self.lengths(chunk) for chunk in chunks if len(chunk))
        found = {int(end) for each in lengths for end in (each.min(), each.max())}
        return tuple(found) if len(found) == 1 else None

    def view(self, chunk: Any) -> Any:
        """A chunk with no nulls and no lists as a NumPy array. None if that needs a copy."""
        return None

    def views(self, chunks: list[Any]) -> list[Any] | None:
        if any(map(self.has_nulls, chunks)):
            return None
        if self.lengths(chunks[0][:0]) is None:
            found = [self.view(chunk) for chunk in chunks]
            return None if any(each is None for each in found) else found
        shape = self.row_shape(chunks)
        inner = shape and self.views([self.elements(chunk) for chunk in chunks])
        if not shape or not inner:
            return None
        pairs = zip(chunks, inner, strict=True)
        return [each.reshape(len(chunk), *shape, *each.shape[1:]) for chunk, each in pairs]

    def pick(self, chunks: list[Any], places: Any) -> Any:
        return self.join([chunks[at].slice(row, 1) for at, row in places])

    def form(self, chunks: list[Any]) -> Form:
        if self.lengths(chunks[0][:0]) is not None:
            return self._list_form(chunks)
        # Integers and booleans have no NaN, and as floats they would be rounded.
        if self.values(chunks[0][:0]).dtype.kind in "iub" and any(map(self.has_nulls, chunks)):
            return self._masked
        return self.values

    def _masked(self, part: Any) -> Any:
        numpy, nulls = import_numpy(), self.nulls(part)
        present = self.values(self.take(part, numpy.flatnonzero(~nulls)))
        values = numpy.zeros(len(part), present.dtype)
        values[~nulls] = present
        return numpy.ma.array(values, mask=nulls)

    def _list_form(self, chunks: list[Any]) -> Form:
        numpy = import_numpy()
        inner = self.form([self.elements(chunk) for chunk in chunks])
        shape, sample = self.row_shape(chunks), inner(self.elements(chunks[0][:0]))
        has_nulls = any(map(self.has_nulls, chunks))

        def as_list(part: Any) -> list[Any]:
            values, ends = inner(self.elements(part)), self.lengths(part).cumsum().tolist()
            rows = [values[start:end].copy() for start, end in itertools.pairwise([0, *ends])]
            if shape and not isinstance(sample, list):
                rows = [row.reshape(shape + row.shape[1:]) if len(row) else row for row in rows]
            return [None if null else row for row, null in zip(rows, self.nulls(part), strict=True)]

        if shape is None or isinstance(sample, list):
            return as_list
        whole = shape + sample.shape[1:]

        def as_array(part: Any) -> Any:
            values = inner(self.elements(part))
            if not has_nulls:
                return values.reshape(len(part), *whole)
            batch = numpy.full((len(part), *whole), numpy.nan, values.dtype)
            batch[~self.nulls(part)] = values.reshape(-1, *whole)
            return batch

        return as_list if has_nulls and sample.dtype.kind != "f" else as_array


class _Pandas(_Nullable):
    """Reads the extension arrays of pandas, except those that Arrow backs."""

    def take(self, chunk: Any, rows: Any) -> Any:
        return chunk.take(rows)

    def nulls(self, part: Any) -> Any:
        return import_numpy().asarray(part.isna())

    def values(self, part: Any) -> Any:
        values = part.to_numpy()
        return (
            import_numpy().where(self.nulls(part), None, values)
            if values.dtype == object
            else values
        )


class _Polars(_Nullable):
    def chunks(self, column: Any) -> list[Any]:
        return list(column.get_chunks())

    def view(self, chunk: Any) -> Any:
        dtype = chunk.dtype
        if not (dtype.is_numeric() or dtype.is_temporal()) or _is_wide(dtype):
            return None
        try:
            return chunk.to_numpy(allow_copy=False)
        except RuntimeError:
            return None

    def take(self, chunk: Any, rows: Any) -> Any:
        return chunk.gather(rows)

    def join(self, pieces: list[Any]) -> Any:
        return sys.modules["polars"].concat(pieces, rechunk=True)

    def nulls(self, part: Any) -> Any:
        return part.is_null().to_numpy()

    def has_nulls(self, chunk: Any) -> bool:
        return bool(chunk.null_count())

    def values(self, part: Any) -> Any:
        # NumPy would give a struct's fields one dtype, and has no integers of 128 bits.
        exact = hasattr(part.dtype, "fields") or _is_wide(part.dtype) or str(part.dtype) == "Null"
        return _objects(part.to_list()) if exact else part.to_numpy(writable=True)

    def lengths(self, part: Any) -> Any:
        if not hasattr(part.dtype, "inner"):
            return None
        lists = part.arr if hasattr(part.dtype, "shape") else part.list
        return lists.len().fill_null(0).to_numpy().astype("int64")

    def elements(self, part: Any) -> Any:
        return part.explode(empty_as_null=False, keep_nulls=False)

    def fixed_shape(self, chunk: Any) -> tuple[int, ...] | None:
        return chunk.dtype.shape[:1] if hasattr(chunk.dtype, "shape") else None


def _is_wide(dtype: Any) -> bool:
    return str(dtype).endswith("Int128")


class _Arrow(_Nullable):
    def chunks(self, column: Any) -> list[Any]:
        return list(getattr(column, "chunks", [column])) or [column.combine_chunks()]

    def view(self, chunk: Any) -> Any:
        if not sys.modules["pyarrow"].types.is_primitive(chunk.type):
            return None
        try:
            return chunk.to_numpy(zero_copy_only=True)
        except (ValueError, NotImplementedError):
            return None

    def take(self, chunk: Any, rows: Any) -> Any:
        try:
            return _decoded(chunk.take(rows))
        except NotImplementedError:  # as for `string_view`
            return self.join([chunk[:0], *(chunk.slice(row, 1) for row in rows.tolist())])

    def join(self, pieces: list[Any]) -> Any:
        # Joining encoded pieces would first unite their whole dictionaries.
        encoded = hasattr(pieces[0], "dictionary")
        return sys.modules["pyarrow"].concat_arrays(
            list(map(_decoded, pieces)) if encoded else pieces
        )

    def nulls(self, part: Any) -> Any:
        return _decoded(part).is_null().to_numpy(zero_copy_only=False)

    def has_nulls(self, chunk: Any) -> bool:
        return bool(chunk.null_count or getattr(chunk, "dictionary", chunk).null_count)

    def values(self, part: Any) -> Any:
        part = _decoded(part)
        if sys.modules["pyarrow"].types.is_nested(part.type):  # `to_numpy` would round integers
            return _objects(part.to_pylist())
        return part.to_numpy(zero_copy_only=False, writable=True)

    def lengths(self, part: Any) -> Any:
        part = getattr(part, "storage", part)
        if not hasattr(part, "value_lengths") or hasattr(part, "keys"):  # a map is no list
            return None
        return part.value_lengths().fill_null(0).to_numpy()

    def elements(self, part: Any) -> Any:
        return getattr(part, "storage", part).flatten()

    def fixed_shape(self, chunk: Any) -> tuple[int, ...] | None:
        kind = chunk.type
        if getattr(kind, "extension_name", None) != "arrow.fixed_shape_tensor":
            return (kind.list_size,) if hasattr(kind, "list_size") else None
        if (kind.permutation or []) != sorted(kind.permutation or []):
            raise TypeError(f"Cannot load a column of {kind}. Store it without a permutation.")
        return tuple(kind.shape)


def _decoded(part: Any) -> Any:
    if hasattr(part, "run_ends"):
        return sys.modules["pyarrow"].compute.run_end_decode(part)
    return part.dictionary_decode() if hasattr(part, "dictionary") else part


def _objects(values: Sequence[Any]) -> Any:
    return import_numpy().fromiter(values, object, len(values))


def _open_column(column: Any) -> tuple[_Library, Any]:
    if not hasattr(column, "iloc"):
        return (_Polars() if hasattr(column, "gather") else _Arrow()), column
    if isinstance(column.dtype, import_numpy().dtype):
        return _Library(), column.to_numpy()
    if hasattr(column.array, "_pa_array"):  # pandas would join its chunks for every `take`
        return _Arrow(), column.array.__arrow_array__()
    return _Pandas(), column.array


class Column:
    """No chunk is copied or joined, so time and memory for a batch do not grow with the column."""

    def __init__(self, column: Any) -> None:
        library, column = _open_column(column)
        chunks = library.chunks(column) or [column]
        if (views := library.views(chunks)) is not None:
            library, chunks = _Library(), views
        self._library, self._chunks, self._form = library, chunks, library.form(chunks)
        self._starts = import_numpy().cumsum([0, *map(len, chunks)])

    def take(self, rows: Any) -> Any:
        """The batch for an array of positions, none of them negative."""
        library, chunks = self._library, self._chunks
        if len(chunks) == 1:
            return self._form(library.take(chunks[0], rows))
        which = self._starts.searchsorted(rows, "right") - 1
        within, touched = rows - self._starts[which], sorted(set(which.tolist())) or [0]
        if len(touched) == 1:
            part = library.take(chunks[touched[0]], within)
        elif len(rows) < _ROWS_FOR_A_TAKE * len(touched):
            part = library.pick(chunks, zip(which.tolist(), within.tolist(), strict=True))
        else:
            joined = library.join([library.take(chunks[at], within[which == at]) for at in touched])
            part = library.take(joined, which.argsort(kind="stable").argsort())
        return self._form(part)
