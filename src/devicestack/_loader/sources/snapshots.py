"""Copy what a user's code has just given, because that code may then refill its buffers."""

from __future__ import annotations

import array
import copy
from collections import deque
from typing import Any

from ..._arrays.find_kind import GPU, is_host_array, kind_of
from ..._arrays.kind import Kind
from ..._arrays.move_leaf import move
from ..._checks import import_numpy
from ..._core.handoff import finish
from ..._trees import tree as trees
from ..._trees.location import SCALARS
from ..batch.split import is_plain_list


def snapshot(item: Any, all_gpus: set[int]) -> Any:
    """A finished copy. `all_gpus` gains the GPUs that hold its arrays."""
    if type(item) in SCALARS:
        return item
    queued: list[tuple[Kind, Any]] = []
    kept = _copy_tree(item, queued)
    # The user's code is suspended, so the stream on which it made the item is still current.
    gpus = {each.device.id for kind, each in queued if kind is GPU}
    for gpu in gpus:
        finish(gpu)
    for kind, each in queued:
        if kind is not GPU:
            kind.finish(each)
    all_gpus.update(gpus)
    return kept


def _copy_tree(item: Any, queued: list[tuple[Kind, Any]]) -> Any:
    """`queued` gains the copies that a GPU may not have made yet."""
    try:
        leaves, shape = trees.flatten(item, is_plain_list)
    except ValueError:  # it has a cycle, and only a transform can make a batch of it
        return item
    copies = [_copy_leaf(leaf, queued) for leaf in leaves]
    try:
        return trees.rebuild(shape, copies)
    except TypeError:  # a container that cannot be built again, such as an open file's
        return item


def _copy_leaf(leaf: Any, queued: list[tuple[Kind, Any]], look_inside: bool = True) -> Any:
    if type(leaf) in SCALARS:
        return leaf
    if is_host_array(leaf):
        return leaf.copy(order="K")
    if isinstance(leaf, (bytearray, array.array, set, list)):
        return copy.copy(leaf)
    if isinstance(leaf, memoryview):
        return import_numpy().array(leaf).data
    if isinstance(leaf, deque):
        return deque(_copy_tree(list(leaf), queued), leaf.maxlen)
    if (kind := kind_of(leaf)) is not None and kind.library is not None:
        queued.append((kind, move(leaf, kind.locate(leaf))))
        return queued[-1][1]
    if kind is not None:  # a sparse matrix or a frame. An image may not have been read yet.
        duplicate = getattr(leaf, "clone", None) or getattr(leaf, "copy", None)
        return leaf if duplicate is None or hasattr(leaf, "getexif") else duplicate()
    # Any other object is copied only where it holds arrays, and no resource.
    held = getattr(leaf, "__dict__", {}) if look_inside and not hasattr(leaf, "__del__") else {}
    if isinstance(leaf, type) or not any(map(kind_of, held.values())):
        return leaf
    new = copy.copy(leaf)
    if new is not leaf:
        vars(new).update({name: _copy_leaf(value, queued, False) for name, value in held.items()})
    return new
