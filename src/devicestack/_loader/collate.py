"""The default collation: stack arrays and numbers, and list the rest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .. import _backends
from .._arrays import move
from .._checks import import_numpy
from .._core.device import Device, DummyDevice
from .._core.resolve import device_of
from .._core.thread import on_gpu
from .._data import tree as trees
from .._errors import DeviceMismatchError, type_name

# Gives an empty host array of a shape and dtype, or None to let NumPy allocate.
Allocate = Callable[[tuple[int, ...], Any], Any]
Leaves = tuple[list[Any], trees.Shape]  # a flattened batch

_NUMBERS = frozenset((bool, int, float, complex))
_INTEGERS = frozenset((int,))


class Field:
    """One leaf of every sample in a batch, and what is needed to name it in an error."""

    __slots__ = ("position", "samples", "shape", "values")

    def __init__(
        self, values: Sequence[Any], samples: Sequence[int], shape: trees.Shape, position: int
    ) -> None:
        self.values = values
        self.samples = samples
        self.shape = shape
        self.position = position

    def differs(self, row: int, first: str, other: str) -> str:
        path = trees.path_of(self.shape, self.position, "item")
        return _difference(path, self.samples, row, first, other)


def _difference(path: str, samples: Sequence[int], row: int, first: str, other: str) -> str:
    return (
        f"Cannot collate {path}: sample {samples[0]} has {first}, but sample {samples[row]} has"
        f" {other}. Make them alike in transform=, or pass collate=."
    )


def collate(items: Sequence[Any], samples: Sequence[int], allocate: Allocate | None) -> Leaves:
    """The batch as leaves, each an array or a list with one row for each item, and their shape."""
    if trees.kind_of(items[0]) is None:
        return [_stack(Field(items, samples, None, 0), allocate)], None
    shape = trees.flatten(items[0])[1]
    try:
        columns = trees.columns(shape, items, "item")
    except trees.ShapeMismatchError as found:
        message = _difference(found.path, samples, found.position, found.expected, found.found)
        raise ValueError(message) from None
    fields = (Field(values, samples, shape, at) for at, values in enumerate(columns))
    return [_stack(field, allocate) for field in fields], shape


def _stack(field: Field, allocate: Allocate | None) -> Any:
    values = field.values
    types = set(map(type, values))
    if types <= _NUMBERS:
        batch = _numbers(field, types)
        pinned = (
            allocate(batch.shape, batch.dtype) if allocate and type(batch) is not list else None
        )
        if pinned is None:
            return batch
        pinned[...] = batch
        return pinned
    numpy = import_numpy()
    if types == {numpy.ndarray}:
        return _host_arrays(field, values, allocate)
    places = [_place(value, numpy) for value in values]
    for row, place in enumerate(places):
        if place != places[0] or trees.kind_of(values[row]) is not None:
            both = place is not None and places[0] is not None
            raise (DeviceMismatchError if both else ValueError)(
                field.differs(row, _describe(values[0], places[0]), _describe(values[row], place))
            )
    if places[0] is None:
        return list(values)
    if places[0] is not DummyDevice:
        return _gpu_arrays(field, places[0])
    if any(hasattr(cls, "mask") and issubclass(cls, numpy.ndarray) for cls in types):
        _dtype(field, [numpy.asanyarray(value) for value in values])
        return numpy.ma.stack(values)
    return _host_arrays(field, [numpy.asarray(value) for value in values], allocate)


def _place(value: Any, numpy: Any) -> Device | None:
    """Where a value that can be stacked lives. None for one that is listed."""
    if isinstance(value, (int, float, complex)):
        return DummyDevice
    if isinstance(value, numpy.generic):
        return DummyDevice if value.dtype.kind in "biufcV" else None
    return None if "sparse" in type(value).__module__ else device_of(value)


def _describe(value: object, place: Device | None) -> str:
    where = "" if place is None or place is DummyDevice else f" on {_backends.label(place.id)}"
    return f"a {type_name(value)}{where}"


def _numbers(field: Field, types: set[type]) -> Any:
    if types == _INTEGERS:
        try:  # faster than letting NumPy find the dtype
            return import_numpy().fromiter(field.values, "int64", len(field.values))
        except OverflowError:
            pass
    array = import_numpy().array(field.values)
    if array.dtype.kind == "O" or (array.dtype.kind == "f" and float not in types):
        # NumPy would round these, or keep them as objects. Only unsigned 64 bits might do.
        if types <= {int, bool} and 0 <= min(field.values) <= max(field.values) < 2**64:
            return import_numpy().array(field.values, "uint64")
        return list(field.values)
    if int in types and array.dtype.kind in "fc" and array.tolist() != list(field.values):
        pairs = zip(array.tolist(), field.values, strict=True)
        if any(type(old) is int and new != old for new, old in pairs):
            return list(field.values)
    return array


def _dtype(field: Field, arrays: Sequence[Any]) -> Any:
    """The batch's dtype, after checking that the shapes agree."""
    first = arrays[0]
    shape, dtype = first.shape, first.dtype
    for row, array in enumerate(arrays):
        if array.shape != shape:
            raise ValueError(field.differs(row, f"shape {shape}", f"shape {array.shape}"))
        if array.dtype != dtype:
            if _family(array.dtype) != _family(dtype):
                raise ValueError(field.differs(row, f"dtype {first.dtype}", f"dtype {array.dtype}"))
            dtype = import_numpy().promote_types(dtype, array.dtype)
    if any(array.dtype != dtype for array in arrays):
        _check_exact(field, arrays, dtype)
    return move.native(dtype)


def _family(dtype: Any) -> str:
    return "number" if dtype.kind in "biufc" else str(dtype.kind)


def _check_exact(field: Field, arrays: Sequence[Any], dtype: Any) -> None:
    """Large integers do not survive as floats, nor distant dates in a finer unit."""
    for array in arrays:
        integers = array.dtype.kind in "iu" and array.itemsize > 4 and dtype.kind in "fc"
        if integers or (array.dtype.kind in "Mm" and array.dtype != dtype):
            values = move.move(array, DummyDevice)
            if integers:
                exact = values.astype("float64").tolist() == values.tolist()
            else:
                exact = values.astype(dtype).astype(values.dtype).tobytes() == values.tobytes()
            if not exact:
                other = next(at for at, x in enumerate(arrays) if x.dtype != arrays[0].dtype)
                first, second = (f"dtype {arrays[at].dtype}" for at in (0, other))
                raise ValueError(field.differs(other, first, f"{second}, and one would be rounded"))


def _host_arrays(field: Field, arrays: Sequence[Any], allocate: Allocate | None) -> Any:
    dtype = _dtype(field, arrays)
    shape = (len(arrays), *arrays[0].shape)
    batch = allocate(shape, dtype) if allocate else None
    if batch is None:
        batch = import_numpy().empty(shape, dtype)
    for row, array in enumerate(arrays):
        batch[row, ...] = array
    return batch


def _gpu_arrays(field: Field, gpu: Device) -> Any:
    for value in field.values:
        if (reason := move.obstacle(value, gpu)) is not None:
            path = trees.path_of(field.shape, field.position, "item")
            raise TypeError(f"Cannot collate {path}: {reason}")
    with on_gpu(gpu.id) as memory:
        return memory.stack(field.values, _dtype(field, field.values))
