"""What replaces the `cupy` module: NumPy's names, under the rules of virtual GPUs."""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
from types import ModuleType
from typing import Any

import numpy

from . import cupy_differences
from .array import backend, call, contents, exported, ndarray, place

_SUBMODULES = ("fft", "linalg", "random")
_INDEXERS = ("c_", "mgrid", "ogrid", "r_")
_ALLOCATORS = ("empty", "full", "ones", "zeros")


class _Callable:
    """A NumPy function, ufunc or random generator that takes and gives virtual arrays."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        target, name = self._target, getattr(self._target, "__name__", "")
        if name in _ALLOCATORS and args:  # refuse it before the host tries to find that much
            dtype = kwargs.get("dtype", [*args, None, None][2 if name == "full" else 1])
            itemsize = 1 if name == "full" and dtype is None else numpy.dtype(dtype).itemsize
            size = math.prod(map(int, args[0] if numpy.ndim(args[0]) else args[:1]))
            backend().pool.check(backend().current(), size * itemsize)
        elif name in cupy_differences.CONVERTS:
            args = tuple(place(x.copy()) if isinstance(x, numpy.ndarray) else x for x in args)
            return call(target, *args, **kwargs)
        elif args and isinstance(args[0], numpy.ndarray) and name in cupy_differences.INSPECTS:
            models = 1 if name.endswith("_like") else len(args)
            return call(
                functools.partial(target, *contents(args[:models])), *args[models:], **kwargs
            )
        refuse_plain_values(target, name, args)
        return call(target, *args, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        return call(self._target.__getitem__, key)

    def __getattr__(self, name: str) -> Any:
        if name == "_target":
            raise AttributeError(name)
        value = getattr(self._target, name)
        return _Callable(value) if callable(value) and not name.startswith("_") else value

    def __repr__(self) -> str:
        return f"<virtual {self._target!r}>"


def refuse_plain_values(target: Any, name: str, args: tuple[Any, ...]) -> None:
    if args and _is_refused(target, name, args):
        raise TypeError(
            f"Unsupported type: as in CuPy, {name} takes GPU arrays, not lists or numbers."
            " Convert them with xp.asarray()."
        )


def _is_refused(target: Any, name: str, args: tuple[Any, ...]) -> bool:
    if isinstance(target, numpy.ufunc) or name == "full":
        return any(isinstance(each, (list, tuple, range)) for each in args[name == "full" :])
    if isinstance(args[0], (int, float, complex)):
        return name in cupy_differences.REFUSES_NUMBERS and not _has_array(args)
    asks = name in cupy_differences.INSPECTS and not name.endswith("_like")
    free = (
        asks
        or name in cupy_differences.TAKES_SEQUENCE
        or name in ("array", "asarray", "asanyarray")
    )
    return isinstance(args[0], (list, tuple, range)) and not free and not _has_array(args[0])


def _has_array(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return any(map(_has_array, value))
    return isinstance(value, (ndarray, numpy.ndarray))


class _Generator:
    """A random generator whose draws, single ones too, land on the current GPU."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in cupy_differences.LACKS[type(self._source).__name__]:
            raise AttributeError(f"CuPy's random generators have no attribute {name!r}")
        value = getattr(self._source, name)
        return functools.partial(_draw, value) if callable(value) else value


class Generator(_Generator):
    def __init__(self, bit_generator: Any) -> None:
        super().__init__(numpy.random.Generator(bit_generator))


class RandomState(_Generator):
    def __init__(self, seed: Any = None) -> None:
        super().__init__(numpy.random.RandomState(seed))


def default_rng(seed: Any = None) -> Generator:
    if isinstance(seed, Generator):
        return seed
    return Generator(numpy.random.default_rng(seed).bit_generator)


_GENERATOR_MAKERS = {"default_rng": default_rng, "Generator": Generator, "RandomState": RandomState}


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
        bits = numpy.random.MT19937(backend().seed_of(gpu))
        states.setdefault(gpu, numpy.random.RandomState(bits))
    return _draw(getattr(states[gpu], name), *args, **kwargs)


def asnumpy(a: Any, stream: Any = None, order: str = "C") -> Any:
    return a.get(order=order) if isinstance(a, ndarray) else numpy.asarray(a)


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Any:
    if not isinstance(array := exported(x), ndarray):
        raise TypeError(
            "As in CuPy, from_dlpack takes a GPU's array. For others, use xp.asarray()."
        )
    return array.__deepcopy__(None) if copy else array


def _assertion(name: str, /, *args: Any, **kwargs: Any) -> None:
    on_host = [each.get() if isinstance(each, ndarray) else each for each in args]
    named = {key: each.get() if isinstance(each, ndarray) else each for key, each in kwargs.items()}
    getattr(importlib.import_module("numpy.testing"), name)(*on_host, **named)


class _MemoryPool:
    """Enough of CuPy's for code that frees memory and tries again."""

    def used_bytes(self) -> int:
        return backend().pool.used[backend().current()]

    total_bytes = used_bytes

    def free_all_blocks(self) -> None:
        """A virtual GPU keeps no free blocks."""


def get_array_module(*args: Any) -> ModuleType:
    return module if any(isinstance(each, ndarray) for each in args) else numpy


class Namespace(ModuleType):
    def __init__(self, source: ModuleType) -> None:
        super().__init__(source.__name__.replace("numpy", "virtual_cupy"))
        self._source = source

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in self._lacks():
            raise AttributeError(f"CuPy has no attribute {name!r}, so virtual GPUs have none")
        value = self._translate(name, getattr(self._source, name))
        setattr(self, name, value)
        return value

    def __dir__(self) -> list[str]:
        return [
            name for name in {*dir(self._source), *vars(self)} - self._lacks() if name[0] != "_"
        ]

    def _lacks(self) -> frozenset[str]:
        return cupy_differences.LACKS[self._source.__name__]

    def _translate(self, name: str, value: Any) -> Any:
        if isinstance(value, ModuleType):
            if name not in _SUBMODULES:
                raise AttributeError(f"virtual GPUs have no module {name!r}")
            return type(self)(value)
        if name in _INDEXERS:
            return _Callable(value)
        if self._source is numpy.random:
            if name in _GENERATOR_MAKERS:
                return _GENERATOR_MAKERS[name]
            if hasattr(numpy.random.RandomState, name):
                return functools.partial(_draw_on_current_gpu, name)
            if name in ("ranf", "sample"):
                return functools.partial(_draw_on_current_gpu, "random_sample")
        return _Callable(value) if callable(value) and not isinstance(value, type) else value


class _StandardNamespace(Namespace):
    """What `array_api_compat` adds to CuPy: the standard's other names, and `device=`."""

    def _lacks(self) -> frozenset[str]:
        return frozenset()

    def _translate(self, name: str, value: Any) -> Any:
        found = super()._translate(name, value)
        if not isinstance(found, _Callable) or isinstance(value, numpy.ufunc):
            return found

        def on_device(*args: Any, device: Any = None, **kwargs: Any) -> Any:
            with contextlib.nullcontext() if device is None else backend().device(int(device)):
                return found(*args, **kwargs)

        return on_device


testing = ModuleType("virtual_cupy.testing")
vars(testing).update(
    {name: functools.partial(_assertion, name) for name in cupy_differences.ASSERTIONS}
)
module = Namespace(numpy)
vars(module).update(ndarray=ndarray, asnumpy=asnumpy, get_array_module=get_array_module)
vars(module).update(from_dlpack=from_dlpack, testing=testing, get_default_memory_pool=_MemoryPool)
standard_module = _StandardNamespace(numpy)
