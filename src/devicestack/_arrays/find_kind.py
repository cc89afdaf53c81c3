"""Tell an array's kind. The kinds are in `dense`, `sparse`, and the files of `_array_libraries`."""

from __future__ import annotations

import importlib
import sys

from .. import _array_libraries, _backends
from .._trees.holders import stray
from .._trees.location import is_numpy_scalar, is_sparse, locate
from .._trees.tree import note_leaf
from .dense import GPU, HOST, MASKED
from .kind import Kind
from .sparse import SPARSE

__all__ = [
    "FOREIGN",
    "GPU",
    "HOST",
    "MASKED",
    "SPARSE",
    "is_gpu_array",
    "is_host_array",
    "kind_of",
    "loaded_kinds",
    "of_library",
]

FOREIGN = Kind()

# The backend's own class is never kept here, because it is foreign under another backend.
_known: dict[type, Kind | None] = dict.fromkeys((type(None), bool, int, float, str, bytes))


def kind_of(value: object) -> Kind | None:
    """An array's kind, or None for other values and NumPy's scalars. No library is imported."""
    cls = type(value)
    if cls in _known:
        return _known[cls]
    if is_gpu_array(value):
        return GPU
    if is_numpy_scalar(value):
        return None
    if is_host_array(value):
        locate(value)  # this notes NumPy's class, which the tree walker then passes quickly
        return _known.setdefault(cls, MASKED if hasattr(value, "_mask") else HOST)
    for kind in loaded_kinds():
        if kind.claims(value):
            note_leaf(value)
            return _known.setdefault(cls, kind)
    if is_sparse(value):
        return SPARSE
    if hasattr(value, "device") and not hasattr(value, "shape") and stray(value, None):
        return None  # it only remembers a device, as a trainer that holds a model may
    return None if locate(value) is None else FOREIGN


def loaded_kinds() -> list[Kind]:
    """The kinds of the other libraries that the program has imported."""
    return [
        of_library(name) for name in _array_libraries.NAMES if sys.modules.get(name) is not None
    ]


def of_library(name: str) -> Kind:
    """The kind of one of `_array_libraries.NAMES`. It imports that library."""
    kind: Kind = importlib.import_module(f"{_array_libraries.__name__}.{name}").KIND
    return kind


def is_host_array(value: object) -> bool:
    """Whether `value` is NumPy's, masked or not."""
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def is_gpu_array(value: object) -> bool:
    """Whether `value` is the active backend's own. This imports nothing."""
    backend = _backends.active
    if sys.modules.get("numpy" if backend.virtual else "cupy") is None:
        return False
    return isinstance(value, backend.memory().array_type)
