"""Keep a `.to` that works in place from moving what the dataset owns."""

from __future__ import annotations

import copy
import sys
from typing import Any

from ..._trees.holders import is_array, reachable

_CONTAINERS = (dict, list, tuple, set)


def copy_around_arrays(holder: Any) -> Any:
    """A deep copy of an object, which shares the memory of the arrays that the object holds.

    A plain deep copy would copy all of the dataset's tensor for the sake of one row. Objects that
    have no attributes, such as locks and open files, are shared too.
    """
    tensor_type, shared = getattr(sys.modules.get("torch"), "Tensor", ()), {}
    for _, value in reachable(holder):
        if isinstance(value, tensor_type):
            shared[id(value)] = copy.copy(value)  # a module's `.to` assigns to the tensor's `data`
        elif value is not holder and (is_array(value) or not _has_parts(value)):
            shared[id(value)] = value
    return copy.deepcopy(holder, shared)


def _has_parts(value: Any) -> bool:
    has_attributes = hasattr(value, "__dict__") or hasattr(type(value), "__slots__")
    is_file = hasattr(type(value), "fileno")
    return (has_attributes and not is_file) or isinstance(value, _CONTAINERS)
