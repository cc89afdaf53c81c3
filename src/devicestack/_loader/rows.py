"""Read the samples of an indexable source. There is one class for each kind of source."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._arrays import move
from .._checks import import_numpy
from .._data import tree as trees
from .._data.location import host_types
from .._errors import quote, type_name
from .collate import Allocate, Leaves
from .tables import Table


class Rows:
    """Any source that has `source[i]`."""

    def __init__(self, data: Any) -> None:
        self.data = data

    def items(self, samples: Sequence[Any]) -> Any:
        """The samples, from one read. None where each must be read as `data[i]`."""
        return None

    def batch(self, samples: Sequence[Any], allocate: Allocate | None) -> Leaves | None:
        """What the default collation would make of them, where there is a shorter way."""
        return None


class _Batched(Rows):
    """A source that has `__getitems__`, as PyTorch's and Hugging Face's may."""

    def items(self, samples: Sequence[Any]) -> Any:
        return self.data.__getitems__(list(samples))


class _Array(Rows):
    def __init__(self, data: Any) -> None:
        super().__init__(data)
        numpy, flags = import_numpy(), data.flags
        # `take` writes straight into pinned memory, but would copy a strided source whole.
        plain = type(data) in (numpy.ndarray, numpy.memmap) and data.dtype.isnative
        self._take = (
            numpy.asarray(data).take if plain and flags.c_contiguous and flags.aligned else None
        )

    def batch(self, samples: Sequence[Any], allocate: Allocate | None) -> Leaves | None:
        data = self.data
        rows = _positions(samples, len(data))
        if self._take is not None:
            out = allocate((len(rows), *data.shape[1:]), data.dtype) if allocate else None
            return [self._take(rows, 0, out, "wrap")], None  # "raise" would add a copy
        batch = data[rows] if hasattr(data, "_mask") else import_numpy().asarray(data[rows])
        return [batch.astype(move.native(batch.dtype), copy=False)], None


class _OtherArray(Rows):
    """An HDF5 or Zarr dataset, a tensor, or any other array that NumPy can convert."""

    def batch(self, samples: Sequence[Any], allocate: Allocate | None) -> Leaves | None:
        numpy, shape = import_numpy(), tuple(self.data.shape)
        # HDF5 takes only rising indices.
        rows, order = numpy.unique(_positions(samples, shape[0]) % shape[0], return_inverse=True)
        try:
            found = numpy.asarray(self.data[rows])
        except (TypeError, ValueError, IndexError, NotImplementedError):
            return None  # it takes one index at a time, which will also show any true error
        if found.shape != (len(rows), *shape[1:]) or found.dtype.kind not in "biufcV":
            return None
        return [found[order].astype(move.native(found.dtype), copy=False)], None


class _Sparse(Rows):
    def __init__(self, data: Any) -> None:
        super().__init__(data.tocsr())  # the one format that every version can index by row

    def batch(self, samples: Sequence[Any], allocate: Allocate | None) -> Leaves | None:
        return [self.data[_positions(samples, self.data.shape[0])]], None


class _TableRows(Rows):
    def __init__(self, data: Any) -> None:
        self._table, self._length = Table(data), len(data)
        self.data = self

    def __getitem__(self, index: Any) -> Any:
        return self.items([index])[0]

    def items(self, samples: Sequence[Any]) -> Any:
        return self._table.items(self._rows(samples))

    def batch(self, samples: Sequence[Any], allocate: Allocate | None) -> Leaves | None:
        columns = [_unpacked(each) for each in self._table.columns(self._rows(samples))]
        if (names := self._table.names) is None:
            return columns, None
        return columns, trees.flat_dict(names)

    def _rows(self, samples: Sequence[Any]) -> Any:
        return _positions(samples, self._length) % self._length


def _unpacked(column: Any) -> Any:
    """A column of arrays, such as embeddings, is numbers and not objects, and must move too."""
    if column.dtype.kind != "O" or not all(map(move.is_host_array, column)):
        return column
    alike = len({(each.shape, each.dtype) for each in column}) == 1
    return import_numpy().stack(list(column)) if alike else [each.copy() for each in column]


class Sampled(list[Any]):
    """Indices that came from a sampler, and so may be anything."""


def _positions(samples: Sequence[Any], length: int) -> Any:
    if type(samples) in host_types:
        return samples
    numpy = import_numpy()
    if type(samples) is range:
        return numpy.arange(samples.start, samples.stop, samples.step)
    for index in samples if type(samples) is Sampled else ():
        if type(index) is not int:
            raise TypeError(
                f"The sampler gave {type_name(index)} {quote(index)}, not a row number."
            )
        if not -length <= index < length:
            raise IndexError(f"The sampler gave index {index}, but the source has {length} rows.")
    return numpy.asarray(samples)


def is_sparse(data: Any) -> bool:
    return hasattr(type(data), "tocsr") and hasattr(data, "shape")


def open_rows(data: Any) -> Rows:
    if Table.fits(data):
        return _TableRows(data)
    if is_sparse(data):
        return _Sparse(data)
    # A subclass that overrides `__getitem__` alone would be bypassed by the other.
    readers = (vars(cls) for cls in type(data).__mro__)
    nearest: Any = next(
        (each for each in readers if each.keys() & {"__getitem__", "__getitems__"}), {}
    )
    if callable(nearest.get("__getitems__")):
        return _Batched(data)
    if move.is_host_array(data):
        numbers = data.dtype.kind in "biufcV" and not isinstance(data, import_numpy().matrix)
        return _Array(data) if numbers else Rows(data)
    array_like = hasattr(type(data), "__array__") and hasattr(data, "shape")
    return _OtherArray(data) if array_like and not move.is_gpu_array(data) else Rows(data)
