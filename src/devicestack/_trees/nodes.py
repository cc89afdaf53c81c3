"""Open and rebuild other libraries' containers, without importing those libraries."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def is_node(value: object) -> bool:
    """Whether `value` is a pydantic model, or a container that is registered with JAX."""
    if _is_model(value):
        return True
    all_leaves = getattr(sys.modules.get("jax.tree_util"), "all_leaves", None)
    return all_leaves is not None and not all_leaves([value])


def _is_model(value: object) -> bool:
    return hasattr(type(value), "__fields_set__")  # both of pydantic's versions have it


def _stores(model: Any) -> list[dict[str, Any]]:
    """A model's fields, extra fields and private attributes."""
    others = (getattr(model, f"__pydantic_{name}__", None) for name in ("extra", "private"))
    return [vars(model), *filter(None, others)]


def _open_pytree(node: Any) -> Any:
    tree_util = sys.modules["jax.tree_util"]
    return tree_util.tree_flatten_with_path(node, lambda child: child is not node)


def children(node: Any) -> dict[str, Any]:
    """What a node holds, each under the code that reaches it, such as ".weight"."""
    if _is_model(node):
        return {f".{name}": value for store in _stores(node) for name, value in store.items()}
    return {str(path[0]): child for path, child in _open_pytree(node)[0]}


def rebuild(node: Any, items: dict[str, Any]) -> Any:
    """A node like this one around other `children`. A model's validators do not run again."""
    if not _is_model(node):
        return _open_pytree(node)[1].unflatten(items.values())
    new = node.model_copy() if hasattr(type(node), "model_copy") else node.copy()
    for store in _stores(new):
        store.update({name: items[f".{name}"] for name in store})
    return new


def is_group(value: object) -> bool:
    """Whether `value` is a Zarr group, which is a mapping of arrays but does not say so."""
    return isinstance(value, getattr(sys.modules.get("zarr"), "Group", ()))


def is_dataset(value: object) -> bool:
    """Whether `value` is xarray's `Dataset`, `DataTree` or `.data_vars`: a mapping with labels."""
    is_part = type(value).__name__ == "DataVariables"
    return (is_part or hasattr(type(value), "data_vars")) and "xarray" in sys.modules


def is_labels(value: object) -> bool:
    """Whether `value` is the mapping of an xarray object's coordinates, which stay on the host."""
    return hasattr(type(value), "xindexes") and not is_dataset(value)


def rebuild_dataset(node: Any, items: dict[Any, Any]) -> Any:
    """Each variable brings its own labels, which may have been cut. The others are the node's."""
    if not hasattr(type(node), "data_vars"):
        return rebuild_dataset(node._dataset, items).data_vars
    xarray = sys.modules["xarray"]
    is_tree = hasattr(type(node), "children")
    old = node.to_dataset() if is_tree else node
    new = xarray.Dataset({name: items[name] for name in old}, attrs=old.attrs)
    used = {dim for variable in old.values() for dim in variable.dims}
    unused = [name for name, each in old.coords.items() if not used.issuperset(each.dims)]
    others = old.coords.to_dataset().drop_vars([name for name in old.coords if name not in unused])
    new = new.assign_coords(others.coords)
    new.encoding = dict(old.encoding)
    if not is_tree:
        return new
    return type(node)(new, {name: items[name] for name in node.children}, node.name)
