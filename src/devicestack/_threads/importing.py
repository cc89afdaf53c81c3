"""Learn when a library has been imported, without importing it."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Collection
from typing import Any


class ImportWatcher:
    """Calls `action` with each of `names` and its module, now or once it has been loaded."""

    def __init__(self, names: Collection[str], action: Callable[[str, Any], None]) -> None:
        self._names = names
        self._action = action

    def start(self) -> None:
        sys.meta_path.insert(0, self)
        for name in self._names:
            if sys.modules.get(name) is not None:
                self._action(name, sys.modules[name])

    def stop(self) -> None:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._names:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if (spec := finder.find_spec(name, path, target)) is not None:
                spec.loader = _Loader(spec.loader, functools.partial(self._loaded, name))  # type: ignore[assignment]
                return spec
        return None

    def _loaded(self, name: str, module: Any) -> None:
        if self in sys.meta_path:  # it may have stopped since it found the module
            self._action(name, module)


class _Loader:
    def __init__(self, loader: Any, action: Callable[[Any], None]) -> None:
        self._loader = loader
        self._action = action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._action(module)
