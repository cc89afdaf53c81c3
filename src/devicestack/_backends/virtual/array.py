"""The array of a virtual GPU, and the rules that every operation on it passes through.

It wraps a NumPy array, because a subclass could not refuse `numpy.asarray`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn, cast

import numpy
from numpy.lib.mixins import NDArrayOperatorsMixin

from ... import _backends
from ..._errors import DeviceMismatchError, DeviceUnavailableError
from ..._trees.location import HOST, locate
from .cupy_differences import LACKS

if TYPE_CHECKING:
    from .devices import VirtualBackend, VirtualDevice

DTYPES = "?bhilqBHILQefdFDE"  # the last is the bfloat16 of ml_dtypes
_HOST_ATTRIBUTES = frozenset(
    ("shape", "dtype", "ndim", "size", "nbytes", "itemsize", "strides", "flags")
) | frozenset(("item", "tolist", "tobytes", "tofile"))
# CuPy makes these views without a kernel, so the array's GPU need not be current.
_VIEWS = frozenset(("reshape", "ravel", "squeeze", "swapaxes", "transpose", "view", "diagonal"))
_VIEW_ATTRIBUTES = frozenset(("T", "mT", "real", "imag"))
_METHODS = (
    frozenset(
        name
        for name in dir(numpy.ndarray)
        if not name.startswith("_") and callable(getattr(numpy.ndarray, name))
    )
    - LACKS["ndarray"]
)
# These take host arrays in CuPy too.
_CONVERTERS = (numpy.array, numpy.asarray, numpy.asanyarray)
# These answer with Python values, whose tuples and scalars are no arrays.
_QUESTIONS = (numpy.shape, numpy.ndim, numpy.size)
_NO_LIBRARIES = (
    "An array on a virtual GPU can only be shared with a library that is on those GPUs too."
    ' Pass libraries=["torch"] or ["jax"] to virtual_gpus, or --virtual-libraries to pytest.'
)


def backend() -> VirtualBackend:
    if not _backends.active.virtual:
        raise DeviceUnavailableError(
            "This needs a virtual GPU, but the virtual_gpus() block has ended."
            " Call to_cpu() on the arrays that you want to keep."
        )
    return cast("VirtualBackend", _backends.active)


def _on_host(name: str) -> Callable[..., Any]:
    def method(self: ndarray, *args: Any) -> Any:
        return getattr(self._data, name)(*args)

    return method


class Resident:
    """Something on a virtual GPU. `_data` is the host object that does its work."""

    __slots__ = ()

    _backend: VirtualBackend
    _data: Any
    _gpu: int


class ndarray(Resident, NDArrayOperatorsMixin):
    """An array on a virtual GPU."""

    __slots__ = ("__weakref__", "_backend", "_data", "_gpu")
    __array_priority__ = 100

    def __init__(self, shape: Any, dtype: Any = float, order: Any = "C") -> None:
        self._hold(numpy.empty(shape, dtype, order), backend().current(), backend())

    def _hold(self, data: Any, gpu: int, owner: VirtualBackend) -> ndarray:
        if data.dtype.char not in DTYPES:
            raise ValueError(f"Unsupported dtype {data.dtype} on a virtual GPU")
        self._data = data if data.dtype.isnative else data.astype(data.dtype.newbyteorder("="))
        owner.pool.hold(gpu, self._data)
        self._gpu = gpu
        self._backend = owner
        return self

    def _view(self, data: Any) -> ndarray:
        return ndarray.__new__(ndarray)._hold(numpy.asarray(data), self._gpu, self._backend)

    @property
    def device(self) -> VirtualDevice:
        return self._backend.device(self._gpu)

    def get(self, stream: Any = None, order: str = "C", out: Any = None) -> Any:
        if out is None:
            return self._data.copy(order)
        out[...] = self._data
        return out

    def set(self, arr: Any, stream: Any = None) -> None:
        if not isinstance(arr, numpy.ndarray) or arr.dtype != self._data.dtype:
            raise TypeError(f"set() takes a NumPy array of dtype {self._data.dtype}")
        if arr.shape != self._data.shape:
            raise ValueError(f"set() takes shape {self._data.shape}, not {arr.shape}")
        self._data[...] = arr

    def copy(self, order: str = "C") -> ndarray:
        """As in CuPy, the copy lands on the current GPU."""
        return place(self._data.copy(order))

    def __getattr__(self, name: str) -> Any:
        if name in _HOST_ATTRIBUTES:
            return getattr(self._data, name)
        if name in _VIEW_ATTRIBUTES:
            return self._view(getattr(self._data, name))
        if name == "__dlpack__":
            if not self._backend.libraries:
                raise BufferError(_NO_LIBRARIES)
            # The array is its own capsule, which only a library on the virtual GPUs can open.
            return lambda *, copy=None, **options: self._view(self._data.copy()) if copy else self
        if name == "flat":
            return _Flat(self)
        if name == "ptp":  # NumPy 2 has dropped the method
            return functools.partial(call, numpy.ptp, self)
        if name in _VIEWS:
            return lambda *args, **kwargs: self._view(getattr(self._data, name)(*args, **kwargs))
        if name in _METHODS:
            return functools.partial(call, getattr(numpy.ndarray, name), self)
        raise AttributeError(f"an array on a virtual GPU has no attribute {name!r}")

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        if all(p is None or p is ... or isinstance(p, (int, numpy.integer, slice)) for p in parts):
            return self._view(self._data[parts if ... in parts else (*parts, ...)])
        return call(operator.getitem, self, _index(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        call(operator.setitem, self, _index(key), value)

    def __iter__(self) -> Iterator[ndarray]:
        return (self[row] for row in range(len(self._data)))

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise TypeError(
            "Implicit conversion to a NumPy array is not allowed: this array is on"
            f" cuda:{self._gpu} (virtual). Use to_cpu(array) or array.get()."
        )

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(each, (list, tuple)) for each in args) and method == "__call__":
            raise TypeError(f"Unsupported type list or tuple in {ufunc.__name__} on a virtual GPU")
        return call(getattr(ufunc, method), *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return call(function, *args, **kwargs)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        """CuPy's arrays lack this, but `array_api_compat` knows them by their class."""
        return self._backend.memory().standard_module  # type: ignore[attr-defined]

    def __dlpack_device__(self) -> tuple[int, int]:
        return 2, self._gpu

    def __reduce__(self) -> tuple[Any, ...]:
        return place, (self._data.copy("A"),)

    def __deepcopy__(self, memo: object) -> ndarray:
        return self._view(self._data.copy("A"))

    def __repr__(self) -> str:
        return f"{repr(self._data)[:-1]}, device='cuda:{self._gpu} (virtual)')"

    __len__ = _on_host("__len__")
    __bool__ = _on_host("__bool__")
    __int__ = _on_host("__int__")
    __float__ = _on_host("__float__")
    __complex__ = _on_host("__complex__")
    __str__ = _on_host("__str__")
    __format__ = _on_host("__format__")


class _Flat:
    """`array.flat`. As in CuPy, it takes an integer or a slice."""

    def __init__(self, base: ndarray) -> None:
        self.base = base

    def __len__(self) -> int:
        return int(self.base.size)

    def __iter__(self) -> Iterator[ndarray]:
        return iter(cast(ndarray, self.base.ravel()))

    def __getitem__(self, key: Any) -> Any:
        return self.base.flatten()[_flat_key(key)]

    def __setitem__(self, key: Any, value: Any) -> None:
        call(lambda data, new: data.flat.__setitem__(_flat_key(key), new), self.base, value)


def _flat_key(key: Any) -> Any:
    if key is not Ellipsis and not isinstance(key, (int, numpy.integer, slice)):
        raise IndexError("unsupported iterator index")
    return key


def place(data: Any) -> ndarray:
    """Put a host array, which nobody else holds, on the current GPU."""
    return on(backend().current(), data)


def on(gpu: int, data: Any) -> ndarray:
    return ndarray.__new__(ndarray)._hold(data, gpu, backend())


def exported(value: Any) -> Any:
    """Another library's array that is on a virtual GPU, as ours. Else the value itself."""
    foreign = not isinstance(value, ndarray) and hasattr(type(value), "__dlpack__")
    return value.__dlpack__() if foreign and locate(value) != HOST else value


def _index(key: Any) -> Any:
    """CuPy takes host arrays as indices."""
    if isinstance(key, tuple):
        return tuple(map(_index, key))
    return place(key) if isinstance(key, numpy.ndarray) else key


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a NumPy function as CuPy would run its own, on the current GPU."""
    if function in _CONVERTERS:
        return _convert(function, *args, **kwargs)
    inputs: list[Resident] = []
    name = _name_of(function)
    host_args = unwrap(args, inputs, name)
    host_kwargs = {key: unwrap(value, inputs, name) for key, value in kwargs.items()}
    if function in _QUESTIONS:
        return function(*host_args, **host_kwargs)
    gpus = sorted({each._gpu for each in inputs})
    if len(gpus) > 1:
        raise DeviceMismatchError(
            f"{name} got arrays on virtual GPUs {' and '.join(f'cuda:{gpu}' for gpu in gpus)}."
            " Move them to one GPU with to_device()."
        )
    if gpus and gpus[0] != backend().current():
        raise DeviceMismatchError(
            f"{name} got an array on cuda:{gpus[0]} (virtual), but the current GPU is"
            f" cuda:{backend().current()}. Run it inside `with device({gpus[0]}):`."
        )
    with numpy.errstate(all="ignore"):  # a GPU gives no floating-point warnings
        return _wrap(function(*host_args, **host_kwargs), inputs)


def _name_of(function: Any) -> str:
    name: str = getattr(function, "__name__", "this call")
    if isinstance(ufunc := getattr(function, "__self__", None), numpy.ufunc):
        return ufunc.__name__ if name == "__call__" else f"{ufunc.__name__}.{name}"
    return name


def _convert(function: Any, source: Any, /, *args: Any, **kwargs: Any) -> ndarray:
    source = exported(source)
    data = function(contents(source), *args, **kwargs)
    if isinstance(source, ndarray) and source._gpu == backend().current():
        return source if data is source._data else place(data)
    return place(data.copy("A"))


def contents(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [contents(each) for each in value]
    value = exported(value)
    return value._data if isinstance(value, ndarray) else value


def unwrap(value: Any, inputs: list[Resident], name: str) -> Any:
    """An argument with host objects in place of virtual ones, which are added to `inputs`."""
    if isinstance(value, Resident):
        inputs.append(value)
        return value._data
    if isinstance(value, numpy.ndarray):
        raise TypeError(
            f"Unsupported type numpy.ndarray: {name} on a virtual GPU got a host array."
            " Move it with to_gpu()."
        )
    if isinstance(value, (list, tuple)):
        items = [unwrap(each, inputs, name) for each in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _wrap(result: Any, inputs: list[Resident]) -> Any:
    if isinstance(result, (numpy.ndarray, numpy.generic)):
        same = (each for each in inputs if each._data is result)  # out=, and += with it
        for each in same:
            return each
        return place(numpy.asarray(result))
    if isinstance(result, (list, tuple)):
        items = [_wrap(each, inputs) for each in result]
        return cast(Any, result)._make(items) if hasattr(result, "_make") else type(result)(items)
    return result
