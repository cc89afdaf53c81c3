"""Find the arrays that an object holds, without importing their library or running its code."""

from __future__ import annotations

import sys
from _collections_abc import Mapping  # `collections.abc` would import all of `collections`
from itertools import islice

from .._errors import DeviceError
from .location import SCALARS, array_types, is_numpy_scalar, is_sparse, locate

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

_CODE = (type, type(sys), type(locate))  # classes, modules and functions
_MappingProxy: Any = type(type.__dict__)
# A leaf can lead to the whole program, so a search inside one gives up after this many objects.
SEARCH_LIMIT = 2000


def moves_itself(value: object) -> bool:
    """Whether `value` has a `__to_device__(device)` method."""
    return type(value) not in array_types and hasattr(type(value), "__to_device__")


def is_holder(value: object) -> bool:
    """Whether `value` is a PyTorch module, or holds tensors and has a `.to(device)` of its own."""
    if type(value) in array_types or not hasattr(type(value), "to"):
        return False
    if (torch := sys.modules.get("torch")) is None:
        return False
    if isinstance(value, torch.Tensor) or not callable(type(value).to):  # type: ignore[attr-defined]
        return False
    return isinstance(value, torch.nn.Module) or any(True for _ in tensors_of(value))


def arrays_in(holder: Any, attributes: bool = False) -> Iterator[tuple[str, Any]]:
    """The arrays of any library that an object holds, each after its path in that object.

    Of a module and a `PackedSequence`, they are those that its `.to` moves. With `attributes`, a
    module's plain attributes count too.
    """
    torch = sys.modules.get("torch")
    module, packed = (torch.nn.Module, torch.nn.utils.rnn.PackedSequence) if torch else ((), ())
    for path, value in reachable(holder, (module, packed)):
        found = [(path, value)] if value is not holder else []
        if isinstance(value, packed):  # its `batch_sizes` belong on the CPU
            found = [(f"{path}.data", value.data)]
        elif isinstance(value, module):
            found = [*value.named_parameters(), *value.named_buffers()]
            for name, part in value.named_modules() if attributes else ():
                found += [(f"{name}.{key}".lstrip("."), x) for key, x in vars(part).items()]
            found = [(f"{path}.{name}", x) for name, x in found]
        yield from (pair for pair in found if is_array(pair[1]))


def tensors_of(holder: Any) -> Iterator[tuple[str, Any]]:
    """The arrays of a holder that its `.to` is expected to move."""
    return (pair for pair in arrays_in(holder) if isinstance(pair[1], sys.modules["torch"].Tensor))


def has_contents(leaf: object) -> bool:
    """Whether a leaf is where the arrays inside it are."""
    return _wraps_arrays(leaf) or is_holder(leaf)


def contents(leaf: Any) -> list[tuple[str, Any]]:
    """What tells where a leaf is, each after its path: the arrays inside it, or the leaf itself."""
    if _wraps_arrays(leaf):
        # A module has the method for the sake of attributes that its `.to` would leave behind.
        return list(arrays_in(leaf, attributes=is_holder(leaf))) or [("", leaf)]
    return list(tensors_of(leaf)) if is_holder(leaf) else [("", leaf)]


def _wraps_arrays(value: object) -> bool:
    """Whether `value` moves itself, and is no array that can say by itself where it is."""
    return moves_itself(value) and not hasattr(type(value), "__dlpack_device__")


def stray(leaf: object, target: int | None, seen: set[int] | None = None) -> str | None:
    """The path in `leaf` of an array that is not on `target`. Any array counts if that is None."""
    for path, value in reachable(leaf, limit=SEARCH_LIMIT, seen=seen):
        if is_array(value):
            try:
                if locate(value) not in (None, target):
                    return path
            except DeviceError:  # it is on a device that has no backend
                return path
    return None


def is_array(value: object) -> bool:
    """Whether the class of `value` says that it is an array, of any library."""
    if is_sparse(value):
        return True
    has_protocol = hasattr(type(value), "__array__") or hasattr(type(value), "__dlpack_device__")
    if not has_protocol or is_numpy_scalar(value):
        return False
    return not (isinstance(value, Mapping) or _wraps_arrays(value))


def reachable(
    root: object,
    closed: tuple[Any, ...] = (),
    limit: int | None = None,
    seen: set[int] | None = None,
) -> Iterator[tuple[str, Any]]:
    """`root` and all that its attributes and items lead to, nearest first, each after its path.

    It does not look into arrays, code, or instances of `closed`, and stops after about `limit`
    objects. Searches that share the ids in `seen` pass over what an earlier one has found.
    """
    seen = set() if seen is None else seen
    found = [] if id(root) in seen else [("", root)]
    seen.add(id(root))
    yield from found
    for path, value in found:
        if isinstance(value, (*closed, *_CODE)) or (is_array(value) and value is not root):
            continue
        if limit is not None and len(found) > limit:
            return
        for step, child in _children(value, limit):
            if type(child) not in SCALARS and id(child) not in seen:
                seen.add(id(child))
                found.append((path + step, child))
                yield found[-1]


def _children(value: Any, limit: int | None) -> Iterator[tuple[str, Any]]:
    deque = getattr(sys.modules.get("collections"), "deque", list)
    if isinstance(value, dict):
        items = list(islice(dict.items(value), limit))
    elif isinstance(value, _MappingProxy):
        items = list(islice(value.items(), limit))
    elif isinstance(value, (list, tuple, set, frozenset, deque)):
        items = list(islice(enumerate(value), limit))
    else:
        items = []
    yield from ((f"[{key!r}]", item) for key, item in items if type(item) not in SCALARS)
    # This is what pickling starts from: the instance's dictionary, or that and its slots.
    try:
        state = object.__getstate__(value)
    except TypeError:
        return
    for attributes in state if isinstance(state, tuple) else (state,):
        if isinstance(attributes, dict):
            yield from ((f".{name}", item) for name, item in list(attributes.items()))
