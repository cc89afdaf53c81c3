"""Spread data over devices, and bring it together again."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral, Number
from typing import Any, TypeVar, overload

from .._argument_types import Array, DeviceLike, DevicesLike
from .._arrays import modules
from .._arrays.find_kind import FOREIGN, GPU, HOST, MASKED, kind_of
from .._arrays.kind import Kind, native
from .._arrays.move_leaf import move, must_move
from .._arrays.rows import cut, shape_of, shares
from .._arrays.transfer import dropping_on_failure, to_device, with_own_copies
from .._checks import as_integer, import_numpy
from .._core.choice import as_device, existing
from .._core.device import Device, DummyDevice
from .._core.resolve import device_of
from .._errors import quote, type_name
from .._hardware.device_lists import device_list
from .._trees import tree as trees
from .._trees.holders import is_holder, moves_itself
from .._trees.location import is_numpy_scalar

T = TypeVar("T")

_LARGEST_EXACT = 2**53  # a float64 holds every integer up to this


@overload
def split_and_load(
    array: Array | list[Any], devices: DevicesLike, axis: int = 0, even_split: bool = True
) -> list[Any]: ...
@overload
def split_and_load(
    array: T, devices: DevicesLike, axis: int = 0, even_split: bool = True
) -> list[T]: ...
def split_and_load(
    array: Any, devices: DevicesLike, axis: int = 0, even_split: bool = True
) -> list[Any]:
    """Cut an array, or each array of a tree, and put one slice on each device.

    Parameters
    ----------
    array
        An array, or a tuple, mapping or dataclass of them. A list is read as one array. Inside a
        tree, a list of text is cut too, and other values go to every device.
    devices : list of DeviceLike, or str
    axis : int
    even_split : bool
        If false, an uneven split follows `numpy.array_split`.

    Returns
    -------
    list
        One slice, or one tree of slices, for each device.

    Raises
    ------
    TypeError
        For an object whose rows cannot be cut safely: a module, a `PackedSequence`, a `TensorDict`,
        or a sparse array of PyTorch's or JAX's. Pass its dense arrays, or `replicate` it.
    ValueError
        If the split is uneven, or the arrays differ in length or lack the axis.

    Examples
    --------
    >>> split_and_load(numpy.arange(4), ["cpu", "cpu"])
    [array([0, 1]), array([2, 3])]
    """
    targets = device_list(devices)
    _check_axis(axis)
    if isinstance(array, list) or (type(array) is tuple and _only_numbers(array, tuple)):
        array = _as_array(array)
    leaves, shape = trees.flatten(array, _is_whole)
    leaves = [_as_array(x) if _only_numbers(x, list) else x for x in leaves]
    path = functools.partial(trees.path_of, shape, prefix="array")
    for at, leaf in enumerate(leaves):
        if _hides_rows(leaf):
            raise TypeError(
                f"Cannot cut {path(at)}: a {type_name(leaf)} does not show its rows."
                " Pass its arrays, or give each device the whole of it with replicate()."
            )
    sizes = {_length(x, axis, path, at): at for at, x in enumerate(leaves) if _has_rows(x)}
    if not sizes:
        raise TypeError(
            f"array must be an array or a tree of arrays, not {type_name(array)} {quote(array)}"
        )
    if len(sizes) > 1:
        found = " and ".join(f"{path(at)} has shape {_shape(leaves[at])}" for at in sizes.values())
        raise ValueError(f"Axis {axis} must have one length in every array, but {found}.")
    (size,) = sizes
    if even_split and size % len(targets):
        raise ValueError(
            f"Axis {axis} of length {size} does not split evenly over {len(targets)} devices."
            f" Use a multiple of {len(targets)}, or pass even_split=False."
        )
    parts: list[Any] = []
    with dropping_on_failure(parts, targets):
        for target, share in zip(targets, shares(leaves, size, len(targets), axis), strict=True):
            parts.append(to_device(trees.rebuild(shape, share), target))
    return parts


def _as_array(items: Any) -> Any:
    """A list as one array, in the library of its items, and with no value rounded."""
    kinds = set(map(kind_of, items))
    kind = kinds.pop() if len(kinds) == 1 else None
    if kind and kind.library not in (None, HOST.library) and len({x.dtype for x in items}) == 1:
        return kind.stack(items)
    numpy = import_numpy()
    array = numpy.asarray(items)
    if array.dtype.kind not in "fc" or not (abs(array) >= _LARGEST_EXACT).any():
        return array
    values = numpy.array(items, object).ravel().tolist()
    if all(isinstance(value, Integral) and int(value) >= 0 for value in values):
        return numpy.array([int(value) for value in values], "uint64").reshape(array.shape)
    for value, stored in zip(values, array.ravel().tolist(), strict=True):
        if isinstance(value, Integral) and int(value) != stored:
            raise ValueError(
                f"No dtype holds every number of this list: {value} would be rounded to {stored}."
                " Make it an array yourself, with the dtype that you want."
            )
    return array


@overload
def replicate(tree: Array, devices: DevicesLike) -> list[Any]: ...
@overload
def replicate(tree: T, devices: DevicesLike) -> list[T]: ...
def replicate(tree: Any, devices: DevicesLike) -> list[Any]:
    """Give each device a copy of its own, even where two of them are the CPU.

    Parameters
    ----------
    tree
        As in `to_device`. A module, and any other object that moves itself, is deep-copied first,
        because it may move in place.
    devices : list of DeviceLike, or str

    Returns
    -------
    list
        One tree for each device. No two share an array, with each other or with `tree`.

    Raises
    ------
    TypeError, DeviceUnavailableError, MemoryError
        As `to_device` does. Nothing is kept.

    Examples
    --------
    >>> first, second = replicate(numpy.zeros(1), ["cpu", "cpu"])
    >>> first is second
    False
    """
    targets = device_list(devices)
    leaves, shape = trees.flatten(tree, trees.moves_whole)
    replicas: list[Any] = []
    with dropping_on_failure(replicas, targets):
        for target in targets:
            own = with_own_copies(leaves, moves_itself)
            replicas.append(to_device(trees.rebuild(shape, own), target, copy=True))
    return replicas


@overload
def gather(parts: Iterable[Array], device: DeviceLike = None, axis: int = 0) -> Any: ...
@overload
def gather(parts: Iterable[T], device: DeviceLike = None, axis: int = 0) -> T: ...
def gather(parts: Iterable[Any], device: DeviceLike = None, axis: int = 0) -> Any:
    """Join trees of one shape, leaf by leaf, on one device: the inverse of `split_and_load`.

    Along the first axis, each part is copied once, straight into its slice of the result. Along
    another, a part that is on another device is copied twice.

    Parameters
    ----------
    parts : list
        Arrays or trees, on any devices. Arrays that have no axis, such as each device's sum, are
        stacked. Lists of text or numbers are joined. Any other value must be the same in every
        part.
    device : DeviceLike, optional
        By default, `get_device()`.
    axis : int

    Returns
    -------
    tree
        It shares no array with the parts.

    Raises
    ------
    ValueError
        If the parts do not match. It names the leaf, and both shapes or dtypes.

    Examples
    --------
    >>> gather([{"x": numpy.arange(2)}, {"x": numpy.arange(1)}], "cpu")
    {'x': array([0, 1, 0])}
    """
    target = existing(as_device(device))
    _check_axis(axis)
    if device_of(parts) or not isinstance(parts, Iterable) or hasattr(parts, "keys"):
        raise TypeError(f"parts must be a list with one item for each device, not {quote(parts)}")
    if not (parts := list(parts)):
        raise ValueError("parts is empty. Pass at least one.")
    shape = trees.shape_for_joining(parts[0], _is_whole)
    try:
        columns = trees.columns(shape, parts)
    except trees.ShapeMismatchError as found:
        raise _differs(found.path, found.position, found.expected, found.found) from None
    work = []
    for path, column in zip(trees.paths(shape), columns, strict=True):
        stacked = _with_axis(column)
        column, along = (column, axis) if stacked is None else (stacked, 0)
        _check_column(column, path, along, target)
        work.append((column, along))
    joined: list[Any] = []
    with dropping_on_failure(joined, [target]):
        joined.extend(_join(column, along, target) for column, along in work)
    return trees.rebuild(shape, joined)


def _with_axis(column: Sequence[Any]) -> Sequence[Any] | None:
    """Parts that have no axis, each with one of length 1. None for any other column."""
    first = column[0]
    if not all(_is_number(leaf) or shape_of(leaf) == () for leaf in column):
        return None
    numpy = import_numpy()
    shared = len(column) > 1 and all(leaf is first for leaf in column)
    if shared and _is_number(first) and not isinstance(first, numpy.bool_):
        return None  # `split_and_load` gives one scalar to every part, and this is its inverse
    arrays = [numpy.asarray(leaf) if _is_number(leaf) else leaf for leaf in column]
    return [_kind(array).add_axis(array) for array in arrays]


def _is_number(leaf: Any) -> bool:
    """NumPy reduces an array to a scalar, where the other libraries give a 0-d array."""
    return is_numpy_scalar(leaf) and not isinstance(leaf, (str, bytes))


def _check_column(column: Sequence[Any], path: str, axis: int, target: Device) -> None:
    first = column[0]
    for at, leaf in enumerate(column):
        name = f"parts[{at}]{path}"
        if (_is_array(leaf), _is_rows(leaf)) != (_is_array(first), _is_rows(first)):
            raise _differs(path, at, f"a {type_name(first)}", f"a {type_name(leaf)}")
        if _hides_rows(leaf):
            raise TypeError(f"Cannot gather {name}: a {type_name(leaf)} does not show its rows.")
        if _is_array(leaf):
            must_move(leaf, target, name.__str__, copy=True)
            if _kind(leaf).library != _kind(first).library:
                raise _differs(path, at, f"a {type_name(first)}", f"a {type_name(leaf)}")
            _length(leaf, axis, lambda _, name=name: name, at)  # type: ignore[misc]
            if _without(_shape(leaf), axis) != _without(_shape(first), axis):
                raise _differs(path, at, f"shape {_shape(first)}", f"shape {_shape(leaf)}")
            if native(leaf.dtype) != native(first.dtype):
                raise _differs(path, at, f"dtype {first.dtype}", f"dtype {leaf.dtype}")
        elif not _is_rows(leaf) and leaf is not first and leaf != first:
            raise _differs(path, at, quote(first), f"{quote(leaf)}, which is no array")


def _differs(path: str, at: int, first: str, other: str) -> ValueError:
    return ValueError(
        f"Cannot gather: parts[0]{path} has {first}, but parts[{at}]{path} has {other}."
        " Parts may differ only in their length along the axis."
    )


def _join(column: Sequence[Any], axis: int, target: Device) -> Any:
    first = column[0]
    if not _is_array(first):
        return list(itertools.chain(*column)) if _is_rows(first) else first
    axis %= first.ndim
    kinds = set(map(kind_of, column))
    if kinds <= {HOST, GPU} and math.prod(first.shape[:axis]) <= 1:
        return _copy_into_slices(column, axis, target)
    if kinds == {HOST} and target is not DummyDevice:
        return move(HOST.concatenate(column, axis), target)
    arrived = to_device(list(column), target)
    return (MASKED if MASKED in kinds else _kind(arrived[0])).concatenate(arrived, axis)


def _copy_into_slices(column: Sequence[Any], axis: int, target: Device) -> Any:
    """Where each part's slice of the result is contiguous, one copy takes it there."""
    first = column[0]
    ends = [0, *itertools.accumulate(each.shape[axis] for each in column)]
    shape = (*first.shape[:axis], ends[-1], *first.shape[axis + 1 :])
    whole = modules.run(target, "empty", (shape, native(first.dtype)), {})
    for each, (start, end) in zip(column, itertools.pairwise(ends), strict=True):
        if each.size:
            move(each, target, cut(whole, slice(start, end), axis))
    return whole


def _kind(array: Any) -> Kind:
    return kind_of(array) or FOREIGN


def _is_array(leaf: Any) -> bool:
    return kind_of(leaf) is not None and hasattr(leaf, "shape")


def _is_rows(node: Any) -> bool:
    """Whether `node` is a list with one entry for each row, and not a container of arrays."""
    return type(node) is list and not any(map(_is_array, trees.look_inside(node)[0]))


def _hides_rows(node: Any) -> bool:
    """Whether `node` holds arrays whose rows may not be its own, as a module does."""
    if trees.form_of(node) is None:
        return is_holder(node) or moves_itself(node)
    # A PackedSequence interleaves its samples, and a TensorDict keeps a shape of its own.
    if hasattr(type(node), "batch_sizes") or hasattr(type(node), "__torch_function__"):
        return is_holder(node)
    return trees.is_foreign(node) and hasattr(type(node), "todense")


def _is_whole(node: Any) -> bool:
    return _is_rows(node) or _hides_rows(node)


def _has_rows(leaf: Any) -> bool:
    return type(leaf) is list or _is_array(leaf)


def _only_numbers(node: Any, kind: type) -> bool:
    items: Any = node
    return type(node) is kind and all(
        isinstance(x, Number) or _only_numbers(x, kind) for x in items
    )


def _shape(leaf: Any) -> tuple[int, ...]:
    return shape_of(leaf) or ()


def _without(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return (*shape[: axis % len(shape)], *shape[axis % len(shape) + 1 :])


def _length(leaf: Any, axis: int, path: Callable[[int], str], at: int) -> int:
    shape = _shape(leaf)
    if not -len(shape) <= axis < len(shape):
        fix = "" if shape else " Give it one, with [None]."
        raise ValueError(f"axis={axis} is out of range for {path(at)}, of shape {shape}.{fix}")
    return shape[axis]


def _check_axis(axis: object) -> None:
    if as_integer(axis) is None:
        raise TypeError(f"axis must be an integer, not {type_name(axis)} {quote(axis)}")
