"""The default collation: stack arrays and numbers, and list the rest."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ... import _backends
from ..._arrays.find_kind import GPU, HOST, MASKED, SPARSE, kind_of
from ..._arrays.kind import Kind, native
from ..._arrays.move_leaf import move
from ..._checks import import_numpy
from ..._core.device import Device, DummyDevice
from ..._core.thread import on_gpu
from ..._errors import DeviceMismatchError, type_name
from ..._trees import tree as trees

# Gives an empty array of a shape and dtype, in pinned or shared memory. None leaves that to NumPy.
Allocate = Callable[[tuple[int, ...], Any], Any] | None
Leaves = tuple[list[Any], trees.Shape]  # a flattened batch

_NUMBERS = frozenset((bool, int, float, complex))


class Field(NamedTuple):
    """One leaf of every sample in a batch, and what is needed to name it in an error."""

    values: Sequence[Any]
    samples: Sequence[Any]
    shape: trees.Shape
    position: int

    def differs(self, row: int, first: str, other: str) -> str:
        path = trees.path_of(self.shape, self.position, "item")
        return _difference(path, self.samples, row, first, other)


def _difference(path: str, samples: Sequence[Any], row: int, first: str, other: str) -> str:
    return (
        f"Cannot collate {path}: sample {samples[0]} has {first}, but sample {samples[row]} has"
        f" {other}. Make them alike in transform=, or pass collate=."
    )


def collate(
    items: Sequence[Any], samples: Sequence[Any], allocate: Allocate, keep: Kind | None
) -> Leaves:
    """The batch as leaves, each an array or a list with one row for each item, and their shape.

    Host arrays become NumPy's, from `allocate`, but for those of the kind `keep`.
    """
    if type(items[0]) in _NUMBERS and (types := set(map(type, items))) <= _NUMBERS:
        return [_stack_numbers(items, types)], None
    if trees.form_of(items[0]) is None:
        return [_stack(Field(items, samples, None, 0), allocate, keep)], None
    shape = trees.shape_for_joining(items[0], trees.is_foreign)
    columns = enumerate(_fields_of(items, samples, shape))
    leaves = [_stack(Field(each, samples, shape, at), allocate, keep) for at, each in columns]
    if not _is_builtin(shape):
        try:
            trees.rebuild(shape, leaves)
        except Exception as error:
            raise TypeError(
                f"Cannot collate a {type_name(items[0])}: its containers cannot hold a batch of"
                " their values. Turn it into arrays in transform=, or pass collate=."
            ) from error
    return leaves, shape


def _is_builtin(shape: trees.Shape) -> bool:
    if shape is None:
        return True
    is_flat = not any(shape.children)
    return type(shape.node) in (tuple, list, dict) and (
        is_flat or all(map(_is_builtin, shape.children))
    )


def _fields_of(items: Sequence[Any], samples: Sequence[Any], shape: trees.Shape) -> Iterable[Any]:
    """For each leaf of `shape`, that leaf of every item."""
    if shape is not None and not any(shape.children) and set(map(type, items)) == {tuple}:
        if len(set(map(len, items))) == 1:  # `(x, y)` is by far the most common sample
            return zip(*items, strict=True)
    try:
        return trees.columns(shape, items, "item")
    except trees.ShapeMismatchError as found:
        message = _difference(found.path, samples, found.position, found.expected, found.found)
        raise ValueError(message) from None


def has_numbers(dtype: Any) -> bool:
    """Whether a dtype is numeric. Text, dates and objects are not, and stay on the host."""
    if dtype.names:
        return all(has_numbers(dtype[name].base) for name in dtype.names)
    return dtype.kind not in "OSUTMm"


def _stack(field: Field, allocate: Allocate, keep: Kind | None) -> Any:
    values = field.values
    types = set(map(type, values))
    if types <= _NUMBERS:
        return _stack_numbers(values, types)
    kind = kind_of(values[0])
    if kind is not None and kind is not keep and "sparse" in str(getattr(values[0], "layout", "")):
        raise TypeError(
            f"Cannot collate {trees.path_of(field.shape, field.position, 'item')}: it is a sparse"
            " tensor. Pass collate= with a function that joins them, such as torch.stack, or call"
            " .to_dense() in transform=."
        )
    if len(types) == 1 and kind is not None and kind.library and _are_alike(values, kind):
        try:
            return _stack_alike(values, kind, allocate, keep)
        except RuntimeError:
            if len(set(map(_form, values))) == 1 and _common_device(field):
                raise
    device = _common_device(field)
    if device is None:
        return list(values)
    if device is DummyDevice:
        arrays = [_as_numpy(value) for value in values]
        dtype = _common_dtype(field, arrays)
        if any(kind_of(each) is MASKED for each in arrays):
            return MASKED.stack(arrays)
        return _stack_alike(
            [each.astype(dtype, copy=False) for each in arrays], HOST, allocate, None
        )
    if kind is GPU and all(kind_of(each) is GPU for each in values):
        with on_gpu(device.id) as memory:
            return memory.stack(values, _common_dtype(field, values))
    row = next((at for at, x in enumerate(values) if _form(x) != _form(values[0])), None)
    if row is not None:
        raise ValueError(field.differs(row, _form(values[0]), _form(values[row])))
    assert kind is not None
    if (reason := kind.obstacle(values[0], device)) is not None:
        path = trees.path_of(field.shape, field.position, "item")
        raise TypeError(f"Cannot collate {path}: {reason}")
    return kind.stack(values)


def _are_alike(arrays: Sequence[Any], kind: Kind) -> bool:
    """Whether they can be stacked as they are. They are all of one class."""
    # A tensor's shape and device are slow to read, and PyTorch raises if they differ.
    names = ["dtype"] if kind.library == "PyTorch" else ["dtype", "shape"]
    if kind is GPU:
        names.append("device")
    forms = list(map(operator.attrgetter(*names), arrays))
    return forms.count(forms[0]) == len(forms)


def _stack_alike(arrays: Sequence[Any], kind: Kind, allocate: Allocate, keep: Kind | None) -> Any:
    first = arrays[0]
    if kind is MASKED or kind is keep or kind.locate(first) is not DummyDevice:
        return kind.stack(arrays)
    view, unknown_to_numpy = (first, None) if kind is HOST else kind.host_view(first)
    if unknown_to_numpy:
        return kind.stack(arrays)
    empty = allocate or import_numpy().empty
    return kind.stack(arrays, empty((len(arrays), *view.shape), native(view.dtype)))


def _common_device(field: Field) -> Device | None:
    values = field.values
    devices = [_stacking_device(value) for value in values]
    for row, device in enumerate(devices):
        is_tree = trees.form_of(values[row]) is not None and not trees.is_foreign(values[row])
        if device != devices[0] or is_tree:
            both = device is not None and devices[0] is not None
            raise (DeviceMismatchError if both else ValueError)(
                field.differs(
                    row,
                    _type_and_device(values[0], devices[0]),
                    _type_and_device(values[row], device),
                )
            )
    return devices[0]


def _stacking_device(value: Any) -> Device | None:
    """Where a value that can be stacked lives. None for one that is listed."""
    if isinstance(value, (int, float, complex)):
        return DummyDevice
    if isinstance(value, import_numpy().generic):
        return DummyDevice if value.dtype.kind in "biufcV" else None
    kind = kind_of(value)
    return None if kind is None or kind is SPARSE else kind.locate(value)


def _type_and_device(value: object, device: Device | None) -> str:
    where = "" if device is None or device is DummyDevice else f" on {_backends.label(device.id)}"
    return f"a {type_name(value)}{where}"


def _form(array: Any) -> str:
    shape, dtype = getattr(array, "shape", ()), getattr(array, "dtype", None)
    return f"a {type_name(array)} of shape {tuple(shape)} and dtype {dtype}"


def _as_numpy(value: Any) -> Any:
    """A host array of any kind, or a number, for stacking with others that differ from it."""
    kind = kind_of(value)
    if kind is MASKED:
        return value
    if kind is None or kind is HOST:
        return import_numpy().asarray(value)
    view, name = kind.host_view(value)
    # A record stands for a dtype that NumPy lacks, so that it is never promoted as an integer.
    return view if name is None else view.view([(name, view.dtype)])


def _stack_numbers(values: Sequence[Any], types: set[type]) -> Any:
    numpy = import_numpy()
    if types == {int}:
        try:  # faster than letting NumPy find the dtype
            return numpy.fromiter(values, "int64", len(values))
        except OverflowError:
            pass
    array = numpy.array(values)
    if array.dtype.kind == "O" or (array.dtype.kind == "f" and float not in types):
        # NumPy would round these, or keep them as objects. Only unsigned 64 bits might do.
        if types <= {int, bool} and 0 <= min(values) <= max(values) < 2**64:
            return numpy.array(values, "uint64")
        return list(values)
    if int in types and array.dtype.kind in "fc":
        pairs = zip(array.tolist(), values, strict=True)
        if any(type(old) is int and new != old for new, old in pairs):
            return list(values)
    return array


def _common_dtype(field: Field, arrays: Sequence[Any]) -> Any:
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
    if not all(_survives(array, dtype) for array in arrays):
        other = next(at for at, x in enumerate(arrays) if x.dtype != first.dtype)
        second = f"dtype {arrays[other].dtype}, and one would be rounded"
        raise ValueError(field.differs(other, f"dtype {first.dtype}", second))
    return native(dtype)


def _family(dtype: Any) -> object:
    return "number" if dtype.kind in "biufc" else (dtype.kind, dtype.names)


def _survives(array: Any, dtype: Any) -> bool:
    """Large integers do not survive as floats, nor distant dates in a finer unit."""
    if array.dtype.kind in "iu" and array.itemsize > 4 and dtype.kind in "fc":
        values = move(array, DummyDevice)
        return bool(values.astype("float64").tolist() == values.tolist())
    if array.dtype.kind in "Mm" and array.dtype != dtype:
        return bool(array.astype(dtype).astype(array.dtype).tobytes() == array.tobytes())
    return True
