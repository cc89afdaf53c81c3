"""Spread data over devices, and bring it together again."""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from numbers import Number
from typing import Any, TypeVar, overload

from .._arrays import creation
from .._arrays.move import is_host_array, move, moves_itself, must_move, native
from .._arrays.transfer import dropping_on_failure, to_device
from .._checks import as_integer, import_numpy
from .._core.choice import as_device, existing
from .._core.device import Device, DummyDevice
from .._core.resolve import device_of
from .._data import tree as trees
from .._data.location import is_numpy_scalar
from .._errors import quote, type_name
from .._hardware.lists import device_list
from .._typing import Array, DeviceLike, DevicesLike

T = TypeVar("T")


def split_points(size: int, parts: int) -> list[slice]:
    """As `numpy.array_split` cuts: the first parts are the longer ones."""
    each, extra = divmod(size, parts)
    ends = [part * each + min(part, extra) for part in range(parts + 1)]
    return [slice(ends[part], ends[part + 1]) for part in range(parts)]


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
        array = import_numpy().asarray(array)
    leaves, shape = trees.flatten(array, _is_rows)
    leaves = [import_numpy().asarray(x) if _only_numbers(x, list) else x for x in leaves]
    path = functools.partial(trees.path_of, shape, prefix="array")
    sizes = {_length(x, axis, path, at): at for at, x in enumerate(leaves) if _has_rows(x)}
    if not sizes or any(map(moves_itself, leaves)):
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
        for target, cut in zip(targets, split_points(size, len(targets)), strict=True):
            slices = [_cut(x, axis, cut) if _has_rows(x) else x for x in leaves]
            parts.append(to_device(trees.rebuild(shape, slices), target))
    return parts


@overload
def replicate(tree: Array, devices: DevicesLike) -> list[Any]: ...
@overload
def replicate(tree: T, devices: DevicesLike) -> list[T]: ...
def replicate(tree: Any, devices: DevicesLike) -> list[Any]:
    """Give each device a copy of its own, even where two of them are the CPU.

    Parameters
    ----------
    tree
        As in `to_device`. An object that has `__to_device__` is deep-copied first, because that
        method may move it in place.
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
    leaves, shape = trees.flatten(tree, moves_itself)
    replicas: list[Any] = []
    with dropping_on_failure(replicas, targets):
        for target in targets:
            memo: dict[int, Any] = {}
            own = [copy.deepcopy(x, memo) if moves_itself(x) else x for x in leaves]
            replicas.append(to_device(trees.rebuild(shape, own), target, copy=True))
    return replicas


def gather(parts: Iterable[Any], device: DeviceLike = None, axis: int = 0) -> Any:
    """Join trees of one shape, leaf by leaf, on one device: the inverse of `split_and_load`.

    Along the first axis, each part is copied once, straight to its place in the result.

    Parameters
    ----------
    parts : list
        Arrays or trees, on any devices. Lists of text or numbers are joined too. Any other value
        must be the same in every part.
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
    shape = trees.flatten(parts[0], _is_rows)[1]
    try:
        columns = trees.columns(shape, parts)
    except trees.ShapeMismatchError as found:
        raise _differs(found.path, found.position, found.expected, found.found) from None
    for path, column in zip(trees.paths(shape), columns, strict=True):
        _check_column(column, path, axis, target)
    joined: list[Any] = []
    with dropping_on_failure(joined, [target]):
        joined.extend(_join(column, axis, target) for column in columns)
    return trees.rebuild(shape, joined)


def _check_column(column: Sequence[Any], path: str, axis: int, target: Device) -> None:
    first = column[0]
    for at, leaf in enumerate(column):
        name = f"parts[{at}]{path}"
        if (_is_array(leaf), _is_rows(leaf)) != (_is_array(first), _is_rows(first)):
            raise _differs(path, at, f"a {type_name(first)}", f"a {type_name(leaf)}")
        if _is_array(leaf):
            must_move(leaf, target, name.__str__, copy=True)
            _length(leaf, axis, lambda _, name=name: name, at)  # type: ignore[misc]
            if _without(leaf.shape, axis) != _without(first.shape, axis):
                raise _differs(path, at, f"shape {first.shape}", f"shape {leaf.shape}")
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
    if any(hasattr(each, "_mask") for each in column):
        return import_numpy().ma.concatenate(to_device(list(column), target), axis)
    if math.prod(first.shape[:axis]) > 1:  # a part's place in the result is not contiguous
        if target is not DummyDevice and all(map(is_host_array, column)):
            return move(import_numpy().concatenate(column, axis), target)
        return creation.run(target, "concatenate", (to_device(list(column), target), axis), {})
    ends = [0, *itertools.accumulate(each.shape[axis] for each in column)]
    shape = (*first.shape[:axis], ends[-1], *first.shape[axis + 1 :])
    whole = creation.run(target, "empty", (shape, native(first.dtype)), {})
    for each, (start, end) in zip(column, itertools.pairwise(ends), strict=True):
        if each.size:
            move(each, target, _cut(whole, axis, slice(start, end)))
    return whole


def _is_array(leaf: Any) -> bool:
    return device_of(leaf) is not None and hasattr(leaf, "shape") and not is_numpy_scalar(leaf)


def _is_rows(node: Any) -> bool:
    """Whether it is a list with one entry for each row, and not a container of arrays."""
    return type(node) is list and not any(map(_is_array, trees.flatten(node)[0]))


def _has_rows(leaf: Any) -> bool:
    return type(leaf) is list or _is_array(leaf)


def _only_numbers(node: Any, kind: type) -> bool:
    items: Any = node
    return type(node) is kind and all(
        isinstance(x, Number) or _only_numbers(x, kind) for x in items
    )


def _shape(leaf: Any) -> tuple[int, ...]:
    return (len(leaf),) if type(leaf) is list else tuple(leaf.shape)


def _without(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return (*shape[: axis % len(shape)], *shape[axis % len(shape) + 1 :])


def _length(leaf: Any, axis: int, path: Callable[[int], str], at: int) -> int:
    shape = _shape(leaf)
    if not -len(shape) <= axis < len(shape):
        cure = "" if shape else " Give it one, with [None]."
        raise ValueError(f"axis={axis} is out of range for {path(at)}, of shape {shape}.{cure}")
    return shape[axis]


def _cut(leaf: Any, axis: int, cut: slice) -> Any:
    lead = (slice(None),) * (axis % len(_shape(leaf)))
    return leaf[(*lead, cut)] if lead else leaf[cut]


def _check_axis(axis: object) -> None:
    if as_integer(axis) is None:
        raise TypeError(f"axis must be an integer, not {type_name(axis)} {quote(axis)}")
