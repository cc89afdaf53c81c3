"""Tell where an array of any library lives, without importing that library."""

from __future__ import annotations

import sys

from .._errors import DeviceError, DeviceUnavailableError, type_name
from .._names import specifiers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Python's own values that are no arrays, and hold none.
SCALARS = frozenset((type(None), bool, int, float, complex, str, bytes))
HOST = -1

# Exact types whose instances are always host arrays. `numpy.ndarray` joins when first seen.
host_types: set[type] = set()
# Those, and `cupy.ndarray`.
array_types: set[type] = set()

_NEVER_ARRAYS = frozenset((type(None), bool, int, float, complex, str, bytes, list, tuple, dict))
_DLPACK_HOST = (1, 3, 11)  # plain, pinned by CUDA, pinned by ROCm
_DLPACK_CUDA = (2, 13)  # plain, managed


def is_numpy_scalar(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy"), "generic", ()))


def is_sparse(value: object) -> bool:
    """Whether `value` is a sparse matrix of SciPy's, CuPy's, or a library that follows them."""
    return hasattr(type(value), "tocsr")


def order_of(array: Any) -> str:
    """The memory order that a copy of a NumPy or CuPy array keeps."""
    return "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"


def locate(value: Any) -> int | None:
    """An array's GPU, or `HOST`. None for a value that is no array."""
    cls = type(value)
    if cls in host_types:
        return HOST
    if cls in array_types:
        return int(value.device.id)
    if cls in _NEVER_ARRAYS or isinstance(value, type):
        return None
    numpy = sys.modules.get("numpy")
    if cls is getattr(numpy, "ndarray", None):
        host_types.add(cls)
        array_types.add(cls)
        return HOST
    if cls is getattr(sys.modules.get("cupy"), "ndarray", None):
        array_types.add(cls)
        return int(value.device.id)
    if is_numpy_scalar(value):
        return HOST
    if is_sparse(value):
        return _of_contents(getattr(value, "data", None))
    if hasattr(cls, "__dask_graph__") and hasattr(cls, "numblocks"):
        return _of_contents(value._meta)  # an empty array of the same kind as the chunks
    if hasattr(cls, "dims") and hasattr(cls, "as_numpy") and hasattr(cls, "data"):
        # This is xarray's, whose `data` would read a file or run a computation.
        return _of_contents(getattr(value, "variable", value)._data)
    if (location := _by_attribute(value)) is not None:
        return location
    if hasattr(cls, "__dlpack_device__"):
        return _by_dlpack(value)
    if hasattr(cls, "__cuda_array_interface__"):
        raise _unknown(value)
    on_host = hasattr(cls, "__array__") or hasattr(cls, "__array_interface__")
    return HOST if on_host else None


def _of_contents(data: object) -> int:
    location = locate(data)
    return HOST if location is None else location


def _by_attribute(value: Any) -> int | None:
    device = getattr(value, "device", None)
    if device is None:
        return None
    shaped = hasattr(value, "dtype") or hasattr(value, "shape")
    if isinstance(device, str):
        return _location(value, _read_name(device)) if shaped else None
    if not shaped and type(device).__module__ == "devicestack":
        return None  # a model or a loader that remembers its device
    if hasattr(device, "device_set"):  # a JAX array spread over several devices
        locations = {_location(value, specifiers.read_object(each)) for each in device.device_set}
        if len(locations) != 1:
            raise _unknown(value)
        return locations.pop()
    return _location(value, specifiers.read_object(device))


def _read_name(name: str) -> specifiers.Fields | None:
    try:
        return specifiers.read(name)
    except DeviceError:
        raise specifiers.no_backend(f"arrays on {name!r}") from None


def _location(value: object, fields: specifiers.Fields | None) -> int | None:
    if fields is None:
        return None
    kind, index = fields[3:]
    if kind == "CPU":
        return HOST
    if kind != "GPU":
        raise specifiers.no_backend(f"this {type_name(value)}, which is on a {kind} device")
    if index is None and not hasattr(value, "__dlpack_device__"):
        raise _unknown(value)
    return index


def _by_dlpack(value: Any) -> int:
    try:
        code, index = value.__dlpack_device__()
    except (BufferError, AttributeError, TypeError) as error:
        raise _unknown(value) from error
    if code in _DLPACK_HOST:
        return HOST
    if code not in _DLPACK_CUDA:
        raise specifiers.no_backend(
            f"this {type_name(value)}, which is on DLPack device type {code}"
        )
    return int(index)


def _unknown(value: object) -> DeviceUnavailableError:
    return DeviceUnavailableError(
        f"This {type_name(value)} does not name one device as its own."
        " Convert it with cupy.asarray or numpy.asarray first."
    )
