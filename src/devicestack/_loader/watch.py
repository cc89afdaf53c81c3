"""Notice what a source, a transform or a collate stores on itself while a pass runs.

A worker process has a dataset to itself, so this is right under `DataLoader`:

    if self.number != number:
        self.number, self.shard = number, numpy.load(self.paths[number])
    return self.shard[row]

Threads would read rows from each other's shards, and there is no handle for the look to find.
"""

from __future__ import annotations

import itertools
import operator
from typing import Any, NamedTuple

from .._data.holders import PLAIN
from . import handles

# Every batch pays for a comparison, so only the nearest objects and small dictionaries are watched.
_MAX_WATCHED, _MAX_ENTRIES = 32, 64


class Change(NamedTuple):
    path: str
    value: Any
    replaces: bool  # one object has taken another's place in an attribute. Counters do not count.


class Watch:
    def __init__(self, holder: Any, name: str) -> None:
        self._stores: list[tuple[str, bool, dict[Any, Any]]] = []
        for path, value in handles.reachable(holder, name):
            store = value if type(value) is dict else handles.namespace(value)
            if store is not None and len(store) <= _MAX_ENTRIES:
                self._stores.append((path, store is not value, store))
                if len(self._stores) == _MAX_WATCHED:
                    break
        self._remember([store.copy() for _, _, store in self._stores])

    def changes(self) -> list[Change]:
        """What has been stored since the last call."""
        try:
            now = list(itertools.chain.from_iterable(self._views))
        except RuntimeError:  # a worker is adding to one
            now = []
        if len(now) == len(self._values) and all(map(operator.is_, now, self._values)):
            return []
        found, copies = [], [store.copy() for _, _, store in self._stores]
        for (path, is_object, _), before, after in zip(
            self._stores, self._copies, copies, strict=True
        ):
            for key, value in after.items():
                if value is not (old := before.get(key)):
                    replaces = is_object and PLAIN.isdisjoint((type(old), type(value)))
                    step = f".{key}" if is_object else f"[{key!r}]"
                    found.append(Change(path + step, value, replaces))
        self._remember(copies)
        return found

    def _remember(self, copies: list[dict[Any, Any]]) -> None:
        small = [len(copy) <= _MAX_ENTRIES for copy in copies]
        self._stores = list(itertools.compress(self._stores, small))
        self._copies = list(itertools.compress(copies, small))
        self._views = [store.values() for _, _, store in self._stores]
        self._values = [value for copy in self._copies for value in copy.values()]
