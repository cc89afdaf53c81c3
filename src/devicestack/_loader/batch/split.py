"""Cut a batch into one share for each device, each with its own samples' fields and no others."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..._arrays import rows
from ..._arrays.find_kind import kind_of
from ..._arrays.move_leaf import moves_itself
from ..._trees import tree as trees
from ..._trees.location import SCALARS
from .collate import Leaves


def cut_collated(batch: Leaves, size: int, count: int) -> list[Leaves]:
    """Every leaf that has `size` rows is cut, and each share gets the others whole."""
    if count == 1:
        return [batch]
    leaves, shape = batch
    return [(share, shape) for share in rows.shares(leaves, size, count)]


def collate_each(collate: Callable[[Any], Any], items: Any, count: int) -> list[Leaves]:
    """Call a custom `collate` once for each device, with that device's samples."""
    if count == 1:
        return [leaves_of(collate(items))]
    items, shares = list(items), []
    for part in rows.split_points(len(items), count):
        try:
            shares.append(leaves_of(collate(items[part])))
        except Exception:
            if part.start < part.stop:
                raise
            # There are more devices than samples, and `collate` cannot make an empty batch.
            leaves, shape = shares[0]
            empty = [x if _row_count(x) is None else rows.cut(x, slice(0)) for x in leaves]
            shares.append((empty, shape))
    return shares


def cut_given(batch: Any, count: int) -> list[Leaves]:
    """Cut an item that is a whole batch.

    Its arrays show how many rows it has. Arrays in lists are asked only if there is no other, and
    lists of plain values only if there is no array at all.
    """
    if count == 1:
        return [leaves_of(batch)]
    for stop_at, shows in (
        (lambda node: type(node) is list, _shows_rows),
        (is_plain_list, _shows_rows),
        (is_plain_list, is_plain_list),
    ):
        leaves, shape = trees.flatten(batch, stop_at)
        if sizes := {_row_count(x) or 0: at for at, x in enumerate(leaves) if shows(x)}:
            break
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
        if is_plain_list(node):
            return True
        lengths = {_row_count(each) for each in leaves_of(node)[0] if _shows_rows(each)}
        return lengths != {size} and not any(map(shows, trees.flatten(node, stop_at)[0]))

    whole = trees.flatten(batch, has_rows)
    for at, leaf in enumerate(whole[0]):
        if (moves_itself(leaf) or kind_of(leaf)) and rows.shape_of(leaf) != ():
            if _row_count(leaf) != size:
                raise ValueError(
                    f"devices= splits a batch by rows, but {trees.path_of(whole[1], at, 'batch')}"
                    f" does not have the {size} that the rest has. Set batch_size instead."
                )
    return cut_collated(whole, size, count)


def leaves_of(batch: Any) -> Leaves:
    return ([batch], None) if is_plain(batch) else trees.flatten(batch, _is_leaf)


def is_plain(leaf: Any) -> bool:
    """Whether `leaf` is a number or text, or a list of them, and so holds no array."""
    return type(leaf) in SCALARS or (
        type(leaf) in (list, tuple) and SCALARS.issuperset(map(type, leaf))
    )


def _is_leaf(node: Any) -> bool:
    # A packed sequence is a tuple, but one of its tensors must stay on the host.
    return is_plain_list(node) or moves_itself(node) or type(node).__name__ == "PackedSequence"


def is_plain_list(node: Any) -> bool:
    return type(node) is list and is_plain(node)


def _shows_rows(leaf: Any) -> bool:
    return kind_of(leaf) is not None and bool(rows.shape_of(leaf))


def _row_count(leaf: Any) -> int | None:
    shape = rows.shape_of(leaf)
    return shape[0] if shape else None
