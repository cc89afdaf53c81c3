"""SciPy's objects on a virtual GPU: sparse matrices, linear operators, interpolators and the like.

Each wraps SciPy's own object, as a virtual array wraps NumPy's, and obeys the same rules.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy

from ..._trees.location import is_sparse
from . import array
from .array import Resident, backend
from .scipy_names import SPARSE_DTYPES, SPARSE_LACKS

_DLPACK_CUDA = 2


class _Class(type):
    """The class of each proxy, which has the instances and class methods of SciPy's class."""

    _source: Any = ()

    def __instancecheck__(cls, value: object) -> bool:
        if not isinstance(value, Resident):
            return False
        return isinstance(value._data, cls._source) or super().__instancecheck__(value)

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _adopted(getattr(cls._source, name), None)


def _method(name: str) -> Callable[..., Any]:
    def method(self: _Object, /, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(type(self._data), name):
            if name in _OPERATORS:
                return NotImplemented
            raise TypeError(f"A {type(self).__name__} has no method {name}.")
        result = call(getattr(type(self._data), name), self, *args, **kwargs)
        return self if isinstance(result, Resident) and result._data is self._data else result

    return method


class _Object(Resident, metaclass=_Class):
    __array_ufunc__ = None  # so that `array @ matrix` comes to `__rmatmul__`

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        made = call(type(self)._source, *args, **kwargs)
        self._hold(made._data, made._gpu)

    def _hold(self, data: Any, gpu: int) -> _Object:
        self._data, self._gpu, self._backend = data, gpu, backend()
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if callable(getattr(type(self._data), name, None)):
            return functools.partial(_method(name), self)
        return _adopted(getattr(self._data, name), self._gpu)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            call(setattr, self, name, value)

    def __dlpack_device__(self) -> tuple[int, int]:
        """The wrapper says where it is, so that no search finds the arrays of SciPy's object."""
        return _DLPACK_CUDA, self._gpu

    def __reduce__(self) -> tuple[Any, ...]:
        return _adopted, (copy.deepcopy(self._data), None)

    def __deepcopy__(self, memo: object) -> Any:
        return _adopted(copy.deepcopy(self._data), self._gpu)

    def __repr__(self) -> str:
        return f"{self._data!r} on cuda:{self._gpu} (virtual)"

    __call__ = _method("__call__")
    __neg__ = _method("__neg__")


_ARITHMETIC = ("add", "matmul", "mul", "pow", "sub", "truediv")
_COMPARISONS = tuple(f"__{name}__" for name in ("eq", "ge", "gt", "le", "lt", "ne"))
_OPERATORS = tuple(f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r", "i"))
for _name in _OPERATORS:
    setattr(_Object, _name, _method(_name))


class _Sparse(_Object):
    def __init__(self, contents: Any, /, *args: Any, **kwargs: Any) -> None:
        if is_sparse(contents) and not isinstance(contents, Resident):  # CuPy takes SciPy's too
            self._hold(type(self)._source(contents, *args, **kwargs).copy(), backend().current())
        else:
            super().__init__(contents, *args, **kwargs)

    def _hold(self, data: Any, gpu: int) -> _Object:
        if data.format not in SPARSE_LACKS:
            raise ValueError(f"CuPy has no {data.format} format, so virtual GPUs have none.")
        if data.dtype.char not in SPARSE_DTYPES:
            raise ValueError(f"As in CuPy, a sparse matrix cannot have dtype {data.dtype}.")
        for name in ("data", "indices", "indptr", "offsets", "row", "col"):
            if isinstance(part := getattr(data, name, None), numpy.ndarray):
                backend().pool.hold(gpu, part)
        return super()._hold(data, gpu)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name in SPARSE_LACKS[self._data.format]:
            raise AttributeError(f"CuPy's {type(self).__name__} has no attribute {name!r}")
        return super().__getattr__(name)

    @property
    def device(self) -> Any:
        return self._backend.device(self._gpu)

    def get(self, stream: Any = None) -> Any:
        return self._data.copy()

    def __getitem__(self, key: Any) -> Any:
        return call(self._indexing("__getitem__"), self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        call(self._indexing("__setitem__"), self, key, value)

    def _indexing(self, name: str) -> Any:
        if self._data.format not in ("csr", "csc"):
            raise TypeError(f"A {type(self).__name__} cannot be indexed. Call .tocsr() first.")
        return getattr(type(self._data), name)

    def __bool__(self) -> bool:
        return bool(self._data)

    __abs__ = _method("__abs__")
    tocsr = _method("tocsr")  # the library knows a sparse matrix by its class's having this


for _name in _COMPARISONS:
    setattr(_Sparse, _name, _method(_name))


_classes: dict[Any, Any] = {}


def proxy_class(source: Any) -> Any:
    """The proxy for one class of SciPy's."""
    if source not in _classes:  # `functools.cache` could give racing threads a class each
        base = _Sparse if hasattr(source, "tocsr") else _Object
        attributes = {"_source": source, "__module__": __name__}
        _classes.setdefault(source, _Class(source.__name__, (base,), attributes))
    return _classes[source]


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a SciPy function as CuPy would run its own, on the current GPU."""
    named = {name: _given(value) for name, value in kwargs.items()}
    result = array.call(function, *_given(args), **named)
    words = [each for each in (*args, *kwargs.values()) if isinstance(each, str)]
    if is_sparse(result) and result.format == "bsr" and "bsr" not in words:
        result = result.tocoo()  # SciPy chose that format by itself, as its `kron` may
    return _adopted(result, None)


def _given(value: Any) -> Any:
    """An argument, ready for `array.call`."""
    if isinstance(value, (Resident, type)):
        return value
    if type(value) in (list, tuple):
        return type(value)(map(_given, value))
    if is_sparse(value):
        raise TypeError("A call on a virtual GPU got a SciPy matrix. Move it with to_gpu().")
    return functools.partial(_call_back, value) if callable(value) else value


def _call_back(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """SciPy calls the user's function, a `matvec` say, which takes and gives virtual arrays."""
    result = function(*_adopted(args, None), **_adopted(kwargs, None))
    return array.unwrap(_given(result), [], "a callback")


def _adopted(value: Any, gpu: int | None) -> Any:
    """What SciPy gave, as CuPy would give it on `gpu`. None is the current one."""
    if isinstance(value, (Resident, type)):
        return value
    if type(value) in (list, tuple):
        return type(value)(_adopted(each, gpu) for each in value)
    if type(value) is dict:
        return {key: _adopted(each, gpu) for key, each in value.items()}
    place = backend().current() if gpu is None else gpu
    if isinstance(value, numpy.ndarray):
        return array.on(place, numpy.asarray(value))
    cls: Any = type(value)
    is_scipys = cls.__module__.startswith("scipy.") or cls.__name__ == "SuperLU"  # it names none
    if is_scipys and not isinstance(value, tuple):
        return object.__new__(proxy_class(cls))._hold(value, place)
    return functools.partial(call, value) if callable(value) else value
