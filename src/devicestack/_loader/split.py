"""Cut a batch into one share for each device, each with its own samples' fields and no others."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._arrays.move import moves_itself
from .._core.resolve import device_of
from .._data import tree as trees
from .._parallel.data import split_points
from .collate import Leaves
from .tables import Table

PLAIN = frozenset((int, float, bool, complex, str, bytes, type(None)))


def cut(batch: Leaves, size: int, count: int) -> list[Leaves]:
    """Every leaf that has `size` rows is cut, and each share gets the others whole."""
    leaves, shape = batch
    cuts = split_points(size, count)
    return [([x[rows] if _rows(x) == size else x for x in leaves], shape) for rows in cuts]


def cut_collated(collate: Callable[[Any], Any], items: list[Any], count: int) -> list[Leaves]:
    """Cut a custom `collate`'s result, or where that is unsafe, collate each share by itself."""
    size = len(items)
    # It may take fields out of its items, and they may be needed again.
    copies = [trees.rebuild(shape, leaves) for leaves, shape in map(trees.flatten, items)]
    whole = trees.flatten(collate(copies), lambda node: _is_listed(node, size))
    if all(leaf is None or _shows_its_rows(leaf, size) for leaf in whole[0]):
        return cut(whole, size, count)
    shares = []
    for rows in split_points(size, count):
        try:
            shares.append(flatten(collate(items[rows])))
        except Exception:
            if items[rows]:
                raise
            # More devices than samples, and it cannot make an empty batch.
            shares.append(([x if _rows(x) is None else x[:0] for x in whole[0]], whole[1]))
    return shares


def cut_given(batch: Any, count: int) -> list[Leaves]:
    """Cut an item that is a whole batch. Its arrays must show how many rows it has."""
    for stop_at in (lambda node: type(node) is list, _is_plain_list):
        leaves, shape = trees.flatten(batch, stop_at)
        if sizes := {x.shape[0]: at for at, x in enumerate(leaves) if getattr(x, "shape", ())}:
            break
    showing = {id(x) for x in leaves if (getattr(x, "shape", ()) if sizes else type(x) is list)}
    sizes = sizes or {len(x): at for at, x in enumerate(leaves) if type(x) is list}
    if len(sizes) != 1:
        found = ", ".join(f"{trees.path_of(shape, at, 'batch')} has {n}" for n, at in sizes.items())
        raise ValueError(
            f"devices= splits a batch by rows, but {found or 'this one has no array'}."
            " Give every array one row for each sample, or set batch_size."
        )
    (size,) = sizes

    def has_rows(node: Any) -> bool:
        """A list with an entry for each row is one, unless its entries are fields of the batch."""
        if type(node) not in (list, tuple) or len(node) != size:
            return moves_itself(node)
        inside = [each for each in flatten(node)[0] if each is not node]
        lengths = {getattr(each, "shape", ())[:1] for each in inside} - {()}
        return lengths != {(size,)} and showing.isdisjoint(map(id, inside))

    whole = trees.flatten(batch, has_rows)
    for at, leaf in enumerate(whole[0]):
        if (moves_itself(leaf) or device_of(leaf)) and getattr(leaf, "shape", None) != ():
            if _rows(leaf) != size:
                raise ValueError(
                    f"devices= splits a batch by rows, but {trees.path_of(whole[1], at, 'batch')}"
                    f" does not have the {size} that the rest has. Set batch_size instead."
                )
    return cut(whole, size, count)


def flatten(batch: Any) -> Leaves:
    if _is_plain_list(batch):
        return [batch], None
    return trees.flatten(batch, lambda node: _is_plain_list(node) or moves_itself(node))


def is_plain(leaf: Any) -> bool:
    """Whether it is a number or text, or a list of them, which there is no need to look into."""
    return type(leaf) in PLAIN or (
        type(leaf) in (list, tuple) and PLAIN.issuperset(map(type, leaf))
    )


def _is_plain_list(node: Any) -> bool:
    return type(node) is list and PLAIN.issuperset(map(type, node))


def _is_listed(node: Any, size: int) -> bool:
    return (type(node) is list and len(node) == size) or _is_plain_list(node) or moves_itself(node)


def _rows(leaf: Any) -> int | None:
    if type(leaf) in (list, tuple):
        return len(leaf)
    is_array = device_of(leaf) is not None or Table.fits(leaf)
    return int(leaf.shape[0]) if is_array and len(getattr(leaf, "shape", ())) else None


def _shows_its_rows(leaf: Any, size: int) -> bool:
    """A list of containers may hold samples or fields, and a square array may go by column."""
    if type(leaf) is list:
        return len(leaf) == size and _is_plain_list(leaf)
    return _rows(leaf) == size and tuple(leaf.shape[1:2]) != (size,)
