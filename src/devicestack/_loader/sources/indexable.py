"""Read the rows of an indexable source, a whole batch at once where its type allows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..._arrays.find_kind import GPU, HOST, MASKED, SPARSE, kind_of, of_library
from ..._arrays.kind import native
from ..._checks import import_numpy
from ..._core.device import DummyDevice
from ..._errors import quote, type_name
from ..._trees import tree as trees
from ..batch.collate import Allocate, Leaves, has_numbers
from ..order.samplers import Sampled
from ..per_worker import own
from . import tables
from .source import PLAIN_CONTAINERS, code_in, library_of, pytorch_class

# These libraries' arrays give the same rows for an array of indices as for one index at a time.
_INDEXED_BY_ARRAYS = frozenset("dask h5py jax jaxlib netCDF4 tables torch xarray zarr".split())


class Rows:
    """Any source that has `source[i]`. The subclasses have shorter ways to read a batch."""

    samples: Any = None  # `samples(indices)` reads them all at once
    batch: Any = None  # `batch(indices, allocate)` gives them collated too, or None if it cannot

    def __init__(self, data: Any) -> None:
        self.data = data
        self.sample: Callable[[Any], Any] = getattr(data, "__getitem__", self._one_of_many)

    def _one_of_many(self, index: Any) -> Any:
        return self.samples([index])[0]


class _Container(Rows):
    def samples(self, indices: Sequence[Any]) -> Any:
        return list(map(self.sample, indices))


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
    """An HDF5, netCDF or Zarr dataset, or another library's array that NumPy can convert."""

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


class _Tensor(Rows):
    """A dense tensor with no gradient. A batch has the type that stacking its rows would give."""

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        kind = of_library("torch")
        view, unknown_to_numpy = kind.host_view(data) if data.is_cpu else (None, None)
        self._as_numpy = None if view is None or unknown_to_numpy else _NumPy(view)

    def batch(self, indices: Sequence[Any], allocate: Allocate) -> Leaves | None:
        if self._as_numpy is not None:
            return self._as_numpy.batch(indices, allocate)
        return [self.data[_positions(indices, len(self.data))]], None


class _TensorDataset(Rows):
    def __init__(self, data: Any, fields: list[Rows]) -> None:
        super().__init__(data)
        self._fields, self._length = fields, len(data)
        self._shape = trees.flatten((0,) * len(fields))[1]

    def batch(self, indices: Sequence[Any], allocate: Allocate) -> Leaves | None:
        rows = _positions(indices, self._length)
        return [field.batch(rows, allocate)[0][0] for field in self._fields], self._shape


class _Subset(Rows):
    def __init__(self, data: Any, whole: Rows) -> None:
        super().__init__(data)
        self._whole, self._whole_length = whole, len(data.dataset)

    def batch(self, indices: Sequence[Any], allocate: Allocate) -> Leaves | None:
        chosen, length = self.data.indices, self._whole_length
        rows = _positions(indices, len(chosen))
        picked = chosen[rows].tolist() if kind_of(chosen) else [chosen[at] for at in rows.tolist()]
        rows = import_numpy().array(picked)
        if rows.dtype.kind != "i" or rows.ndim != 1 or rows.min() < -length or rows.max() >= length:
            return None  # the dataset itself must say what such an index means
        return self._whole.batch(rows, allocate)  # type: ignore[no-any-return]


class _Concatenation(Rows):
    def __init__(self, data: Any, parts: list[Rows]) -> None:
        super().__init__(data)
        self._parts, self._starts = parts, import_numpy().array([0, *data.cumulative_sizes])

    def batch(self, indices: Sequence[Any], allocate: Allocate) -> Leaves | None:
        numpy, starts = import_numpy(), self._starts
        rows = _positions(indices, starts[-1]) % starts[-1]
        which = starts.searchsorted(rows, "right") - 1
        masks = {at: which == at for at in set(which.tolist())}
        pieces = [
            self._parts[at].batch(rows[mask] - starts[at], None) for at, mask in masks.items()
        ]
        if None in pieces or not _have_one_form(pieces):
            return None  # the default collate finds a common form, or says why there is none
        (first, shape), empty = pieces[0], allocate or numpy.empty
        leaves = [empty((len(rows), *each.shape[1:]), each.dtype) for each in first]
        for mask, (piece, _) in zip(masks.values(), pieces, strict=True):
            for leaf, values in zip(leaves, piece, strict=True):
                leaf[mask] = values
        return leaves, shape


def _have_one_form(batches: list[Leaves]) -> bool:
    """Whether they hold only NumPy's arrays, and differ only in their number of rows."""
    if any(kind_of(leaf) is not HOST for leaves, _ in batches for leaf in leaves):
        return False
    forms = {
        (shape is None, *((leaf.shape[1:], leaf.dtype) for leaf in leaves))
        for leaves, shape in batches
    }
    return len(forms) == 1


class _SparseRows(Rows):
    def __init__(self, data: Any) -> None:
        super().__init__(data.tocsr())  # the one format that every version can index by row

    def batch(self, indices: Sequence[Any], allocate: Allocate) -> Leaves | None:
        return [self.data[_positions(indices, self.data.shape[0])]], None


class _TableRows(Rows):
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
    if type(data) in PLAIN_CONTAINERS:
        return _Container(data)
    if tables.is_table(data):
        return _TableRows(data)
    if (kind := kind_of(data)) is SPARSE:
        return _SparseRows(data)
    if _reads_batches(data):
        return _Batched(data)
    if (numbers := _open_numbers(data)) is not None:
        return numbers
    libraries = {library_of(cls) for cls in type(data).__mro__ if hasattr(cls, "__array__")}
    on_host = kind is not None and kind is not GPU and kind.locate(data) is DummyDevice
    is_array = on_host and hasattr(data, "shape") and libraries & _INDEXED_BY_ARRAYS
    return _OtherArray(data) if is_array else Rows(data)


def _open_numbers(data: Any) -> Rows | None:
    """Open an array or a tensor of numbers, or a PyTorch dataset that holds only those."""
    if kind_of(data) in (HOST, MASKED):
        numbers = data.dtype.kind in "biufcV" and not isinstance(data, import_numpy().matrix)
        return _NumPy(data) if numbers else None
    if (library_of(type(data)), type(data).__name__) == ("torch", "Tensor"):
        is_dense = str(data.layout) == "torch.strided" and not (data.is_quantized or data.is_nested)
        return _Tensor(data) if is_dense and not data.requires_grad else None
    wrapper = pytorch_class(data)
    if wrapper is None or next(code_in(data), None) is not None:
        return None
    held = getattr(data, "tensors", None) or getattr(data, "datasets", None) or [data.dataset]
    parts = [rows for each in held if (rows := _open_numbers(each)) is not None]
    if len(parts) < len(held):
        return None
    if wrapper == "Subset":
        return _Subset(data, parts[0])
    return (_TensorDataset if wrapper == "TensorDataset" else _Concatenation)(data, parts)


def _reads_batches(data: Any) -> bool:
    """Whether to call its `__getitems__`. A subclass may have overridden `__getitem__` alone."""
    for cls in type(data).__mro__:
        if callable(vars(cls).get("__getitems__")):
            # PyTorch's `Subset` always has one, which may only loop over the samples.
            loops = (library_of(cls), cls.__name__) == ("torch", "Subset")
            return not loops or _reads_batches(own(data.dataset))
        if vars(cls).keys() & {"__getitem__", "__getitems__"}:
            break
    return False
