"""Cut the leaves of a tree by rows, for `split_and_load` and for the loader."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .find_kind import FOREIGN, kind_of


def split_points(size: int, parts: int) -> list[slice]:
    """Cut `size` rows as `numpy.array_split` does: the first parts are the longer ones."""
    each, extra = divmod(size, parts)
    ends = [part * each + min(part, extra) for part in range(parts + 1)]
    return [slice(ends[part], ends[part + 1]) for part in range(parts)]


def shape_of(leaf: Any) -> tuple[int, ...] | None:
    """An array's shape, or the length of a list or tuple as one. None for any other leaf."""
    if type(leaf) in (list, tuple):
        return (len(leaf),)
    return tuple(leaf.shape) if kind_of(leaf) is not None and hasattr(leaf, "shape") else None


def cut(leaf: Any, rows: slice, axis: int = 0) -> Any:
    """Some rows of a leaf that has `axis`. It is a view, where the leaf's library has views."""
    if axis < 0:
        axis += len(shape_of(leaf) or ())
    return (kind_of(leaf) or FOREIGN).cut(leaf, rows, axis)


def shares(leaves: Sequence[Any], size: int, count: int, axis: int = 0) -> list[list[Any]]:
    """The leaves of `count` shares. Those with `size` rows are cut, and the others go to each."""
    has_rows = [_length(leaf, axis) == size for leaf in leaves]
    pairs = list(zip(leaves, has_rows, strict=True))
    return [
        [cut(leaf, rows, axis) if is_cut else leaf for leaf, is_cut in pairs]
        for rows in split_points(size, count)
    ]


def _length(leaf: Any, axis: int) -> int | None:
    shape = shape_of(leaf) or ()
    return shape[axis] if -len(shape) <= axis < len(shape) else None
