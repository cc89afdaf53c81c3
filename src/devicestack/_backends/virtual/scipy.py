"""What replaces `cupyx.scipy`: the names that it shares with SciPy, computed by SciPy."""

from __future__ import annotations

import functools
import importlib
import inspect
from types import ModuleType
from typing import Any, cast

import numpy

from .namespace import refuse_plain_values
from .scipy_names import HAS, TAKE_ARRAYS
from .scipy_objects import call, proxy_class


class Namespace(ModuleType):
    def __init__(self, path: str) -> None:
        super().__init__(f"virtual_cupyx.{path}")
        self._path = path

    def __getattr__(self, name: str) -> Any:
        if f"{self._path}.{name}" in HAS:
            value: Any = Namespace(f"{self._path}.{name}")
        elif name in HAS[self._path]:
            value = self._translate(getattr(importlib.import_module(self._path), name))
        else:
            raise AttributeError(f"CuPy has no {self._path}.{name}, so virtual GPUs have none")
        setattr(self, name, value)
        return value

    def __dir__(self) -> list[str]:
        parts = (path.rpartition(".") for path in HAS)
        return [*HAS[self._path], *(name for parent, _, name in parts if parent == self._path)]

    def _translate(self, value: Any) -> Any:
        if inspect.isclass(value):
            return value if issubclass(value, BaseException) else proxy_class(cast(Any, value))
        wants_arrays = isinstance(value, numpy.ufunc) or self._path in TAKE_ARRAYS

        @functools.wraps(value, updated=())
        def function(*args: Any, **kwargs: Any) -> Any:
            if wants_arrays:
                refuse_plain_values(value, value.__name__, args)
            return call(value, *args, **kwargs)

        return function


module = Namespace("scipy")
