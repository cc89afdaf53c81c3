"""The tree walker: tuples, named tuples, lists, mappings and records, nested in any way.

A record is a dataclass, an attrs class or a namespace. An attribute that a record does not declare
counts as a field if it holds arrays, unless it is a *link*: one that leads to a cycle, or to a
record of the same class. Other libraries' containers are in `nodes`.
"""

from __future__ import annotations

import sys
from _collections_abc import Mapping  # `collections.abc` would import all of `collections`

from .._errors import type_name
from . import holders, nodes
from .location import SCALARS, array_types, is_sparse

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence
    from typing import Any

    Built = list[tuple[Any, Any]]

MAX_DEPTH = 100
SimpleNamespace = type(sys.implementation)
_SEQUENCE, _MAPPING, _RECORD, _FOREIGN = "sequence", "mapping", "record", "foreign"
_NO_ARRAYS, _ARRAYS, _LINK = range(3)  # what an undeclared attribute leads to
_FORMS: dict[type, str | None] = {
    **dict.fromkeys((int, float, bool, str, bytes, type(None))),
    list: _SEQUENCE,
    tuple: _SEQUENCE,
    dict: _MAPPING,
}


class Branch:
    """The shape of a container, which has its children's shapes. The shape of a leaf is None."""

    __slots__ = ("children", "dropped", "form", "keys", "links", "node")

    def __init__(self, node: Any, form: str, keys: Sequence[Any], children: list[Shape]) -> None:
        self.node = node
        self.form = form
        self.keys = keys
        self.children = children
        self.dropped: Sequence[str] = ()  # attributes that a rebuilt record must not have
        self.links: dict[int, list[str]] | None = None  # the whole tree's: see `_Walk`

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
    walk = _Walk(is_leaf)
    return walk.leaves, walk.visit(tree)


def shape_for_joining(tree: Any, is_leaf: Callable[[Any], bool]) -> Shape:
    """The shape for `columns`. A `cached_property` is left out, so the result computes it anew."""
    return _Walk(is_leaf, joining=True).visit(tree)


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
    """`flatten`, with each leaf replaced by its `contents`. The shape is only for paths."""
    leaves, shape = flatten(tree, moves_whole)
    if array_types.issuperset(map(type, leaves)) or not any(map(holders.has_contents, leaves)):
        return leaves, shape
    found: dict[str, Any] = {}
    for path, leaf in zip(paths(shape), leaves, strict=True):
        found.update((path + step, value) for step, value in holders.contents(leaf))
    return list(found.values()), Branch(tree, _FOREIGN, list(found), [None] * len(found))


class _Walk:
    """One walk over one tree, or over several that are to be joined."""

    def __init__(self, is_leaf: Callable[[Any], bool] | None = None, joining: bool = False) -> None:
        self._is_leaf = is_leaf
        self._joining = joining
        self.leaves: list[Any] = []
        self._links: dict[int, list[str]] = {}  # the names of a record's links, by its id
        # By a record's class and an object's id. The object is held, so its id is not reused.
        self._leads: dict[tuple[type, int], tuple[int, Any]] = {}

    def visit(self, node: Any, depth: int = 0) -> Shape:
        form, leaves = form_of(node), self.leaves
        if form is None or (self._is_leaf is not None and self._is_leaf(node)):
            leaves.append(node)
            return None
        if depth >= MAX_DEPTH:
            raise ValueError(
                f"This tree contains itself or has more than {MAX_DEPTH} levels"
                f" (a {type_name(node)} lies at that depth). Pass only the part that holds arrays."
            )
        keys = self.keys(node, form) if form == _RECORD else _declared_keys(node, form)
        first = len(leaves)
        children: list[Shape] = []
        for child in _children(node, form, keys):
            if type(child) in array_types:  # the commonest leaf is spared a call
                leaves.append(child)
                children.append(None)
            else:
                children.append(self.visit(child, depth + 1))
        branch = Branch(node, form, keys, children)
        branch.links = self._links
        if form == _RECORD:
            if _keeps_data_elsewhere(node, leaves[first:]):
                leaves[first:] = [node]
                return None
            if self._joining:
                branch.dropped = [key for key in _undeclared(node, keys) if _is_cached(node, key)]
        return branch

    def keys(self, node: Any, form: str) -> Sequence[Any]:
        """The keys of a container's children."""
        keys = _declared_keys(node, form)
        for name in _undeclared(node, keys) if form == _RECORD else ():
            if not (self._joining and _is_cached(node, name)):
                leads_to = self._leads_to(vars(node)[name], type(node))
                if leads_to == _ARRAYS:
                    keys = [*keys, name]
                elif leads_to == _LINK:
                    self._links.setdefault(id(node), []).append(name)
        return keys

    def _leads_to(self, value: Any, cls: type, depth: int = 0) -> int:
        """What an undeclared attribute of a `cls` holds. Each object is searched only once."""
        if type(value) in SCALARS:
            return _NO_ARRAYS
        if type(value) is cls or depth >= MAX_DEPTH:
            return _LINK
        key = cls, id(value)
        if key not in self._leads:
            self._leads[key] = _LINK, value  # the answer, should the search come round to it again
            found = _NO_ARRAYS
            for each in self._search(value, cls, depth):
                if (found := max(found, each)) == _LINK:
                    break
            self._leads[key] = found, value
        return self._leads[key][0]

    def _search(self, value: Any, cls: type, depth: int) -> Iterator[int]:
        if holders.is_array(value):
            yield _ARRAYS
        elif (form := form_of(value)) is None:
            limit = None if holders.has_contents(value) else holders.SEARCH_LIMIT
            for _, each in holders.reachable(value, limit=limit):
                if type(each) is cls:
                    yield _LINK
                elif holders.is_array(each):
                    yield _ARRAYS
        else:
            keys = _declared_keys(value, form)
            keys = [*keys, *_undeclared(value, keys)] if form == _RECORD else keys
            for child in _children(value, form, keys):
                yield self._leads_to(child, cls, depth + 1)


def _children(node: Any, form: str, keys: Sequence[Any]) -> Any:
    """The children under those keys, to iterate over."""
    if type(node) in _FORMS:
        return node.values() if form == _MAPPING else node
    if form == _RECORD:
        return [getattr(node, key) for key in keys]
    store = nodes.children(node) if form == _FOREIGN else node
    return [store[key] for key in keys]


def _keeps_data_elsewhere(record: Any, leaves: list[Any]) -> bool:
    """Whether a record is an array whose fields hold none, as Zarr's is, with its data on disk."""
    if not (holders.is_array(record) and hasattr(record, "shape")):
        return False
    return not any(holders.is_array(leaf) or holders.has_contents(leaf) for leaf in leaves)


def _declared_keys(node: Any, form: str) -> Sequence[Any]:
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
    return [field.name for field in fields if hasattr(node, field.name)]


def _undeclared(record: Any, declared: Sequence[str]) -> list[str]:
    known = set(declared)
    return [name for name in getattr(record, "__dict__", ()) if name not in known]


def _is_cached(record: Any, name: str) -> bool:
    import functools

    return isinstance(getattr(type(record), name, None), functools.cached_property)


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
    """For each leaf of a `shape_for_joining`, that leaf from every one of `trees`."""
    if shape is None:
        return [trees]
    keys, form = shape.keys, shape.form
    walk = _Walk(joining=True)
    expected = keys if form == _SEQUENCE else set(keys)
    for position, tree in enumerate(trees):
        if form_of(tree) != form or (
            len(tree) != len(keys) if form == _SEQUENCE else set(walk.keys(tree, form)) != expected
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
    keys = _Walk(joining=True).keys(node, form)
    detail = f"of length {len(keys)}" if form == _SEQUENCE else f"with keys {keys}"
    return f"a {type_name(node)} {detail}"


def outer_links(shape: Shape) -> Iterator[tuple[Any, str]]:
    """Each record and name of a link that `rebuild` cannot point at a container of the new tree."""
    if shape is not None and shape.links:
        branches = [shape]
        for branch in branches:  # the list grows as it is read
            branches += filter(None, branch.children)
        inside = {id(branch.node): branch.node for branch in branches}
        for key, record in inside.items():
            names = shape.links.get(key, ())
            yield from ((record, name) for name in names if id(vars(record)[name]) not in inside)


def rebuild(shape: Shape, leaves: Sequence[Any]) -> Any:
    """A new tree of the same types around `leaves`. The original is not touched.

    A link to a container of the old tree, such as a parent, leads to that container's replacement.
    """
    if shape is None:
        return leaves[0]
    if not shape.links:
        return _build(shape, iter(leaves), None)
    built: Built = []
    tree = _build(shape, iter(leaves), built)
    replacements = {id(old): new for old, new in built}
    for old, new in built:
        for name in shape.links.get(id(old), ()):
            link = vars(old)[name]
            object.__setattr__(new, name, replacements.get(id(link), link))
    return tree


def _build(branch: Branch, leaves: Iterator[Any], built: Built | None) -> Any:
    values = [next(leaves) if c is None else _build(c, leaves, built) for c in branch.children]
    new = _like(branch, values)
    if built is not None:
        built.append((branch.node, new))
    return new


def _like(branch: Branch, values: list[Any]) -> Any:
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
            for name in branch.dropped:
                vars(new).pop(name, None)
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
