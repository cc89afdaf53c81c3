"""What stands in for the `cupy` module: NumPy's names, under the rules of virtual GPUs."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

import numpy

from .array import backend, call, ndarray, place

_SUBMODULES = ("fft", "linalg", "random")


class _Callable:
    """A NumPy function, ufunc or random generator that takes and gives virtual arrays."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return call(self._target, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "_target":
            raise AttributeError(name)
        value = getattr(self._target, name)
        return _Callable(value) if callable(value) and not name.startswith("_") else value

    def __repr__(self) -> str:
        return f"<virtual {self._target!r}>"


class _Generator:
    """A random generator whose draws, single ones too, land on the current GPU."""

    def __init__(self, make: Any, /, *args: Any, **kwargs: Any) -> None:
        self._source = make(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self._source, name)
        return functools.partial(_draw, value) if callable(value) else value


def _draw(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    # CuPy's samplers take dtype=, which most of RandomState's lack.
    legacy = isinstance(getattr(method, "__self__", None), numpy.random.RandomState)
    dtype = kwargs.pop("dtype", None) if legacy else None
    result = call(method, *args, **kwargs)
    if isinstance(result, (int, float)):
        result = place(numpy.asarray(result))
    return result if dtype is None else result.astype(dtype)


def _draw_on_current_gpu(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """As in CuPy, each GPU has its own state, and `seed` sets only the current one's."""
    states, gpu = backend().random_states, backend().current()
    if gpu not in states:
        states.setdefault(gpu, numpy.random.RandomState())
    return _draw(getattr(states[gpu], name), *args, **kwargs)


def asnumpy(a: Any, stream: Any = None, order: str = "C") -> Any:
    return a.get(order=order) if isinstance(a, ndarray) else numpy.asarray(a)


def get_array_module(*args: Any) -> ModuleType:
    return module if any(isinstance(each, ndarray) for each in args) else numpy


class Namespace(ModuleType):
    def __init__(self, source: ModuleType) -> None:
        super().__init__(source.__name__.replace("numpy", "virtual_cupy"))
        self._source = source

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = self._translate(name, getattr(self._source, name))
        setattr(self, name, value)
        return value

    def _translate(self, name: str, value: Any) -> Any:
        if isinstance(value, ModuleType):
            if name not in _SUBMODULES:
                raise AttributeError(f"virtual GPUs have no module {name!r}")
            return Namespace(value)
        if self._source is numpy.random:
            if name in ("default_rng", "RandomState", "Generator"):
                return functools.partial(_Generator, value)
            if hasattr(numpy.random.RandomState, name):
                return functools.partial(_draw_on_current_gpu, name)
        return _Callable(value) if callable(value) and not isinstance(value, type) else value


module = Namespace(numpy)
vars(module).update(ndarray=ndarray, asnumpy=asnumpy, get_array_module=get_array_module)
