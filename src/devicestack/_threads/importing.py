"""Learn when a library has been imported, without importing it."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Callable, Collection
from typing import Any


class ImportWatcher:
    """Calls `action` with each of `names` and its module, now or once it has been loaded."""

    def __init__(self, names: Collection[str], action: Callable[[str, Any], None]) -> None:
        self._names = names
        self._action = action
        self._finding: set[str] = set()  # another hook may ask every finder in turn, this one too

    def start(self) -> None:
        sys.meta_path.insert(0, self)
        for name in self._names:
            if sys.modules.get(name) is not None:
                # If another thread is in the middle of that import, this waits for its end.
                self._action(name, importlib.import_module(name))

    def stop(self) -> None:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._names or name in self._finding:
            return None
        self._finding.add(name)
        try:
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
                if (spec := _ask(finder, name, path, target)) is not None:
                    spec.loader = _Loader(spec, functools.partial(self._loaded, name))
                    return spec
            return None
        finally:
            self._finding.remove(name)

    def _loaded(self, name: str) -> None:
        # The watcher may have stopped since it found the module, and a program may run a module
        # without importing it.
        if self in sys.meta_path and name in sys.modules:
            self._action(name, sys.modules[name])


def _ask(finder: Any, name: str, path: Any, target: Any) -> Any:
    """Ask a finder as Python does. From 3.12 on, Python ignores one that has no `find_spec`."""
    if hasattr(finder, "find_spec"):
        return finder.find_spec(name, path, target)
    loader = finder.find_module(name, path) if sys.version_info < (3, 12) else None
    return None if loader is None else importlib.util.spec_from_loader(name, loader)


class _Loader:
    """A proxy for a module's loader. It has only the methods that the loader has."""

    def __init__(self, spec: Any, loaded: Callable[[], None]) -> None:
        self._spec = spec
        self._loader = spec.loader
        self._loaded = loaded

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._loader, name)
        is_load = name in ("exec_module", "load_module")
        return functools.partial(self._load, found) if is_load else found

    def _load(self, load: Callable[[Any], Any], module: Any) -> Any:
        self._spec.loader = self._loader
        if getattr(module, "__loader__", None) is self:
            module.__loader__ = self._loader
        result = load(module)
        self._loaded()
        return result
