"""What kind of source a loader has, and how to read the rows of an indexable one."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any

from .._arrays.kind import native
from .._arrays.kinds import GPU, HOST, MASKED, SPARSE, kind_of
from .._checks import import_numpy
from .._core.device import DummyDevice
from .._errors import quote, type_name
from . import tables
from .collate import Allocate, Leaves, has_numbers
from .order import Sampled
from .per_worker import own, up_to_date

_TORCH_DATASETS = "torch.utils.data.dataset"


class Source:
    """The loader's source. If `data` is a stand-in, `own(data)` is the calling thread's object."""

    def __init__(self, given: Any, sampled: bool) -> None:
        self.data, data = given, own(given)
        cls = type(data)
        # PyTorch's IterableDataset inherits a __getitem__ that only raises.
        keyed = hasattr(cls, "__getitem__") or hasattr(cls, "__getitems__")
        keyed = keyed and not _inherits(data, "IterableDataset")
        sparse = kind_of(data) is SPARSE
        self.indexable = sparse or (keyed and (sampled or hasattr(cls, "__len__")))
        # A batch from other processes is in memory that nothing will refill, and may be pinned.
        self.fresh = _inherits(data, "DataLoader") and getattr(data, "num_workers", 0) > 0
        # Such a loader draws its order from PyTorch's generator, whatever the epoch.
        batcher = getattr(data, "_index_sampler", None) if _inherits(data, "DataLoader") else None
        sampler = getattr(batcher, "sampler", batcher)
        self.reshuffles = type(sampler).__name__.endswith("RandomSampler")
        # What earlier passes have done to an iterable.
        self.gave_items = self.unfinished = False
        self.reader: threading.Thread | None = None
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
        if isinstance(data, Mapping) and not (sampled or sparse) and data and 0 not in data:
            raise TypeError(
                "source is a mapping, whose keys would have to be 0, 1, 2 and so on."
                " Pass a list of samples, such as list(zip(x, y)), or a data frame."
            )
        self.is_table = tables.is_table(data)
        if self.is_table:
            tables.column_names(data)  # raises for columns that share a name

    def length(self) -> int | None:
        data = up_to_date(self.data)
        if kind_of(data) is SPARSE:
            return int(data.shape[0])
        try:
            return len(data)
        except (TypeError, AttributeError):  # Ray Data's has a __len__ that only raises
            if self.indexable and hasattr(type(data), "__len__"):
                raise
            return None


def _inherits(value: Any, name: str) -> bool:
    """`isinstance` for a class of PyTorch's, which this must not import."""
    return any(base.__name__ == name for base in type(value).__mro__)


def _reads_batches(data: Any) -> bool:
    """Whether to call its `__getitems__`. A subclass may have overridden `__getitem__` alone."""
    for cls in type(data).__mro__:
        if callable(vars(cls).get("__getitems__")):
            # PyTorch's `Subset` always has one, which may only loop over the samples.
            loops = (cls.__module__, cls.__name__) == (_TORCH_DATASETS, "Subset")
            return not loops or _reads_batches(own(data.dataset))
        if vars(cls).keys() & {"__getitem__", "__getitems__"}:
            break
    return False


class Rows:
    """Any source that has `source[i]`. The subclasses have shorter ways to read a batch."""

    samples: Any = None  # `samples(indices)` reads them all at once
    batch: Any = None  # `batch(indices, allocate)` gives them collated too, or None if it cannot

    def __init__(self, data: Any) -> None:
        self.data = data
        self.sample: Callable[[Any], Any] = getattr(data, "__getitem__", self._one_of_many)

    def _one_of_many(self, index: Any) -> Any:
        return self.samples([index])[0]


class _Batched(Rows):
    """A source that has `__getitems__`, as PyTorch's and Hugging Face's may."""

    def samples(self, indices: Sequence[Any]) -> Any:
        return self.data.__getitems__(list(indices))


class _NumPy(Rows):
    def __init__(self, data: Any) -> None:
        super().__init__(data)
        numpy, flags = import_numpy(), data.flags
        # `take` writes straight into pinned memory, but would copy a strided source whole.
        plain = type(data) in (numpy.ndarray, numpy.memmap) and data.dtype.isnative
        self._take = (
            numpy.asarray(data).take if plain and flags.c_contiguous and flags.aligned else None
        )

    def batch(self, indices: Sequence[Any], allocate: Allocate) -> Leaves | None:
        data = self.data
        rows = _positions(indices, len(data))
        if self._take is not None:
            out = allocate((len(rows), *data.shape[1:]), data.dtype) if allocate else None
            return [self._take(rows, 0, out, "wrap")], None  # "raise" would add a copy
        batch = data[rows] if kind_of(data) is MASKED else import_numpy().asarray(data[rows])
        return [batch.astype(native(batch.dtype), copy=False)], None


class _OtherArray(Rows):
    """An HDF5, netCDF or Zarr dataset, a tensor, or any other array that NumPy can convert."""

    def batch(self, indices: Sequence[Any], allocate: Allocate) -> Leaves | None:
        numpy, shape = import_numpy(), tuple(self.data.shape)
        # HDF5 takes only rising indices.
        rows, order = numpy.unique(_positions(indices, shape[0]) % shape[0], return_inverse=True)
        try:
            found = self.data[rows]
            # netCDF masks its missing values, which must not turn into its fill value.
            found = found if numpy.ma.is_masked(found) else numpy.asarray(found)
        except (TypeError, ValueError, IndexError, NotImplementedError, RuntimeError):
            return None  # it takes one index at a time, which will also show any true error
        if found.shape != (len(rows), *shape[1:]) or not has_numbers(found.dtype):
            return None
        return [found[order].astype(native(found.dtype), copy=False)], None


class _Sparse(Rows):
    def __init__(self, data: Any) -> None:
        super().__init__(data.tocsr())  # the one format that every version can index by row

    def batch(self, indices: Sequence[Any], allocate: Allocate) -> Leaves | None:
        return [self.data[_positions(indices, self.data.shape[0])]], None


class _Table(Rows):
    def __init__(self, data: Any) -> None:
        self._table, self._length = tables.Table(data), len(data)
        self.sample = self._one_of_many

    def samples(self, indices: Sequence[Any]) -> Any:
        return self._table.samples(self._rows(Sampled(indices)))

    def batch(self, indices: Sequence[Any], allocate: Allocate) -> Leaves | None:
        return self._table.columns(self._rows(indices)), self._table.shape

    def _rows(self, indices: Sequence[Any]) -> Any:
        return _positions(indices, self._length) % self._length


def _positions(indices: Sequence[Any], length: int) -> Any:
    numpy = import_numpy()
    if type(indices) is range:
        return numpy.arange(indices.start, indices.stop, indices.step)
    for index in indices if type(indices) is Sampled else ():
        if type(index) is not int:
            raise TypeError(
                f"The sampler gave {type_name(index)} {quote(index)}, not a row number."
            )
        if not -length <= index < length:
            raise IndexError(f"The sampler gave index {index}, but the source has {length} rows.")
    return numpy.asarray(indices)


def open_rows(data: Any) -> Rows:
    if tables.is_table(data):
        return _Table(data)
    if (kind := kind_of(data)) is SPARSE:
        return _Sparse(data)
    if _reads_batches(data):
        return _Batched(data)
    if kind in (HOST, MASKED):
        numbers = data.dtype.kind in "biufcV" and not isinstance(data, import_numpy().matrix)
        return _NumPy(data) if numbers else Rows(data)
    array_like = hasattr(type(data), "__array__") and hasattr(data, "shape")
    # The `__getitem__` of a PyTorch dataset is written for one sample, whatever else it has.
    array_like &= all(cls.__module__ != _TORCH_DATASETS for cls in type(data).__mro__)
    on_host = kind is not None and kind is not GPU and kind.locate(data) is DummyDevice
    return _OtherArray(data) if array_like and on_host else Rows(data)
