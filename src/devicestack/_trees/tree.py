"""The tree walker: tuples, named tuples, lists, mappings and records, nested in any way.

A record is a dataclass, an attrs class or a namespace. Its children are its fields, and any other
attribute that holds arrays. Other libraries' containers are in `nodes`.
"""

from __future__ import annotations

import sys
from _collections_abc import Mapping  # `collections.abc` would import all of `collections`

from .._errors import type_name
from . import holders, nodes
from .location import array_types, is_sparse

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence
    from typing import Any

MAX_DEPTH = 100
SimpleNamespace = type(sys.implementation)
_SEQUENCE, _MAPPING, _RECORD, _FOREIGN = "sequence", "mapping", "record", "foreign"
_FORMS: dict[type, str | None] = {
    **dict.fromkeys((int, float, bool, str, bytes, type(None))),
    list: _SEQUENCE,
    tuple: _SEQUENCE,
    dict: _MAPPING,
}


class Branch:
    """A container's place in a tree. The shape of a leaf is None."""

    __slots__ = ("children", "form", "keys", "node")

    def __init__(self, node: Any, form: str, keys: Sequence[Any], children: list[Shape]) -> None:
        self.node = node
        self.form = form
        self.keys = keys
        self.children = children

    def step(self, key: Any) -> str:
        """How Python code reaches the child under `key`."""
        if self.form == _FOREIGN:
            return str(key)
        if self.form == _RECORD:
            return f".{key}"
        if self.form == _SEQUENCE and hasattr(self.node, "_fields"):
            return f".{self.node._fields[key]}"
        return f"[{key!r}]"


Shape = Branch | None


class ShapeMismatchError(Exception):
    """Tree number `position` differs from the first one at `path`."""

    def __init__(self, path: str, position: int, expected: object, found: object) -> None:
        self.path = path
        self.position = position
        self.expected = _describe(expected)
        self.found = _describe(found)


def form_of(node: object) -> str | None:
    """Which of the four forms of container `node` has, or None for a leaf."""
    cls = type(node)
    if cls in _FORMS:
        return _FORMS[cls]
    if cls in array_types:
        return None
    if isinstance(node, Mapping):
        return None if is_sparse(node) or nodes.is_labels(node) else _MAPPING  # DOK is a dict
    if isinstance(node, (list, tuple)):
        return _SEQUENCE
    if nodes.is_group(node):
        return _MAPPING
    if hasattr(cls, "__dataclass_fields__") or hasattr(cls, "__attrs_attrs__"):
        return _RECORD
    argparse = sys.modules.get("argparse")
    if isinstance(node, SimpleNamespace) or (argparse and isinstance(node, argparse.Namespace)):
        return None if {"shape", "device"} <= vars(node).keys() else _RECORD  # it poses as an array
    return _FOREIGN if nodes.is_node(node) else None


def note_leaf(array: object) -> None:
    """Spare its class the search that `form_of` makes, unless that class is a container too."""
    if form_of(array) is None:
        _FORMS[type(array)] = None


def is_foreign(node: object) -> bool:
    """Whether `node` is a pydantic model, or a container that only JAX knows how to open."""
    return form_of(node) == _FOREIGN


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Shape]:
    """The leaves in order, and the shape that puts them back. `is_leaf` stops at a container."""
    leaves: list[Any] = []
    return leaves, _visit(tree, is_leaf, leaves, 0)


def is_moved_by_to(node: object) -> bool:
    """Whether a container is a holder. If `.to` would leave arrays behind, it is a plain tree."""
    if not holders.is_holder(node):
        return False
    return all(isinstance(x, sys.modules["torch"].Tensor) for _, x in holders.arrays_in(node))


def moves_whole(node: object) -> bool:
    """Whether a method of its own moves a container, which is then a leaf."""
    if type(node) in _FORMS:
        return False
    return holders.moves_itself(node) or is_moved_by_to(node)


def look_inside(tree: Any) -> tuple[list[Any], Shape]:
    """`flatten`, with each leaf's `contents` in its place. The shape is only for paths."""
    leaves, shape = flatten(tree, moves_whole)
    if array_types.issuperset(map(type, leaves)) or not any(map(holders.has_contents, leaves)):
        return leaves, shape
    found: dict[str, Any] = {}
    for path, leaf in zip(paths(shape), leaves, strict=True):
        found.update((path + step, value) for step, value in holders.contents(leaf))
    return list(found.values()), Branch(tree, _FOREIGN, list(found), [None] * len(found))


def _visit(node: Any, is_leaf: Callable[[Any], bool] | None, out: list[Any], depth: int) -> Shape:
    form = form_of(node)
    if form is None or (is_leaf is not None and is_leaf(node)):
        out.append(node)
        return None
    if depth >= MAX_DEPTH:
        raise ValueError(
            f"This tree contains itself or has more than {MAX_DEPTH} levels"
            f" (a {type_name(node)} lies at that depth). Pass only the part that holds arrays."
        )
    keys, first = _keys(node, form), len(out)
    store = nodes.children(node) if form == _FOREIGN else node
    children: list[Shape] = []
    for key in keys:
        child = getattr(node, key) if form == _RECORD else store[key]
        if type(child) in array_types:  # the commonest leaf is spared a call
            out.append(child)
            children.append(None)
        else:
            children.append(_visit(child, is_leaf, out, depth + 1))
    if form == _RECORD and _keeps_data_elsewhere(node, out[first:]):
        out[first:] = [node]
        return None
    return Branch(node, form, keys, children)


def _keeps_data_elsewhere(record: Any, leaves: list[Any]) -> bool:
    """Whether a record is an array whose fields hold none, as Zarr's is, with its data on disk."""
    if not (holders.is_array(record) and hasattr(record, "shape")):
        return False
    return not any(holders.is_array(leaf) or holders.has_contents(leaf) for leaf in leaves)


def _keys(node: Any, form: str) -> Sequence[Any]:
    if form == _SEQUENCE:
        return range(len(node))
    if form == _MAPPING:
        return list(node)
    if form == _FOREIGN:
        return list(nodes.children(node))
    if hasattr(type(node), "__dataclass_fields__"):
        import dataclasses

        fields = dataclasses.fields(node)
    elif (fields := getattr(type(node), "__attrs_attrs__", None)) is None:  # type: ignore[assignment]
        return list(vars(node))
    names = [field.name for field in fields if hasattr(node, field.name)]
    others = [pair for pair in getattr(node, "__dict__", {}).items() if pair[0] not in names]
    return names + [name for name, value in others if holders.belongs_to_tree(value, node)]


def flat_dict(keys: Sequence[Any]) -> Shape:
    """The shape of a dictionary that has one leaf under each key."""
    return Branch({}, _MAPPING, keys, [None] * len(keys))


def paths(shape: Shape, prefix: str = "") -> Iterator[str]:
    """Each leaf's path, in the order of `flatten`."""
    if shape is None:
        yield prefix
        return
    for key, child in zip(shape.keys, shape.children, strict=True):
        yield from paths(child, prefix + shape.step(key))


def path_of(shape: Shape, position: int, prefix: str = "") -> str:
    return next(path for at, path in enumerate(paths(shape, prefix)) if at == position)


def columns(shape: Shape, trees: Sequence[Any], path: str = "") -> list[Sequence[Any]]:
    """For each leaf of `shape`, that leaf from every one of `trees`."""
    if shape is None:
        return [trees]
    keys, form = shape.keys, shape.form
    expected = keys if form == _SEQUENCE else set(keys)
    for position, tree in enumerate(trees):
        if form_of(tree) != form or (
            len(tree) != len(keys) if form == _SEQUENCE else set(_keys(tree, form)) != expected
        ):
            raise ShapeMismatchError(path, position, shape.node, tree)
    if form == _FOREIGN:
        trees = [nodes.children(tree) for tree in trees]
    found: list[Sequence[Any]] = []
    for key, child in zip(keys, shape.children, strict=True):
        column = [getattr(t, key) for t in trees] if form == _RECORD else [t[key] for t in trees]
        found += [column] if child is None else columns(child, column, path + shape.step(key))
    return found


def _describe(node: Any) -> str:
    form = form_of(node)
    if form is None:
        return f"a {type_name(node)}"
    detail = f"of length {len(node)}" if form == _SEQUENCE else f"with keys {_keys(node, form)}"
    return f"a {type_name(node)} {detail}"


def rebuild(shape: Shape, leaves: Sequence[Any]) -> Any:
    """A new tree of the same types around `leaves`. The original is not touched."""
    return leaves[0] if shape is None else _build(shape, iter(leaves))


def _build(branch: Branch, leaves: Iterator[Any]) -> Any:
    values = [next(leaves) if c is None else _build(c, leaves) for c in branch.children]
    node = branch.node
    cls = type(node)
    if cls is list:
        return values
    if cls is tuple:
        return tuple(values)
    if cls is dict:
        return dict(zip(branch.keys, values, strict=True))
    try:
        if branch.form == _FOREIGN:
            return nodes.rebuild(node, dict(zip(branch.keys, values, strict=True)))
        if branch.form == _MAPPING:
            return _like_mapping(node, dict(zip(branch.keys, values, strict=True)))
        if isinstance(node, tuple):
            return _like_tuple(node, values)
        # A copy keeps other attributes, and runs neither __init__ nor __post_init__ again.
        new = _copy(node)
        if branch.form == _SEQUENCE:
            new[:] = values
        else:
            for key, value in zip(branch.keys, values, strict=True):
                object.__setattr__(new, key, value)
        return new
    except TypeError as error:
        raise TypeError(
            f"Cannot build a new {type_name(node)} from its items ({error})."
            " Use a plain container, or give it a __to_device__(device) method."
        ) from error


def _copy(node: Any) -> Any:
    import copy

    return copy.copy(node)


def _like_tuple(node: Any, values: list[Any]) -> Any:
    try:
        new = tuple.__new__(type(node), values)  # the class's own may want other arguments
    except TypeError:  # a type written in C
        if type(node).__name__ == "Size" and {*map(type, values)} - {int}:
            return tuple(values)  # a batch of PyTorch's sizes, which can hold only integers
        return type(node)(values)
    if hasattr(node, "__dict__"):
        vars(new).update(vars(node))
    return new


def _like_mapping(node: Any, items: dict[Any, Any]) -> Any:
    if nodes.is_dataset(node):
        return nodes.rebuild_dataset(node, items)
    if isinstance(node, dict):
        try:
            new = _copy(node)
            for key, value in items.items():
                new[key] = value
        except (TypeError, KeyError):  # read-only, or its __getattr__ looks up items
            pass
        else:
            if getattr(node, "__dict__", None) is node:
                new.__dict__ = new
            return new
    # The shallow copy of another mapping would share its storage with the original. So that is
    # replaced where it can be found, and otherwise the class must build a new one.
    held = getattr(node, "__dict__", {})
    stores = [name for name, value in held.items() if _is_storage(value, node)]
    if stores and not isinstance(node, dict):
        new = object.__new__(type(node))
        vars(new).update(held, **{name: _like_mapping(held[name], items) for name in stores})
        return new
    new = type(node)(items)
    if held and held is not node:
        vars(new).update({name: held[name] for name in held.keys() - vars(new).keys()})
    return new


def _is_storage(value: Any, node: Any) -> bool:
    same_keys = isinstance(value, dict) and value.keys() == set(node)
    return same_keys and all(value[key] is node[key] for key in value)
