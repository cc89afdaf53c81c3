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
from collections.abc import Iterable
from typing import Any, NamedTuple

from .._data.holders import PLAIN
from . import handles

# Every batch pays for a comparison, so only the nearest objects and small dictionaries are watched.
_MAX_WATCHED, _MAX_ENTRIES = 32, 64


class Change(NamedTuple):
    path: str
    value: Any
    is_attribute: bool  # or else an entry of a dictionary
    replaces: bool  # one object has taken another's place in an attribute. Counters do not count.


class _Store(NamedTuple):
    path: str
    owner: Any
    live: dict[Any, Any]  # the owner's attributes, or the owner itself if it is a dictionary
    seen: dict[Any, Any]  # a copy of that


class Watch:
    def __init__(self, holder: Any, name: str) -> None:
        stores = []
        for path, owner in handles.reachable(holder, name):
            live = owner if type(owner) is dict else handles.namespace(owner)
            if live is not None and len(live) <= _MAX_ENTRIES:
                stores.append(_Store(path, owner, live, live.copy()))
                if len(stores) == _MAX_WATCHED:
                    break
        self._keep(stores)

    def narrow(self) -> None:
        """After the first call, keep only datasets, dictionaries, and what that call changed.

        The rest may be the program's to change, such as a trainer whose method is the collate.
        """
        self._keep(x for x in self._stores if hasattr(type(x.owner), "__getitem__") or _changes(x))

    def has_changed(self) -> bool:
        try:
            now = list(itertools.chain(*self._views))
        except RuntimeError:  # a worker is adding to one
            return True
        return len(now) != len(self._values) or any(map(operator.is_not, now, self._values))

    def changes(self) -> list[Change]:
        """What has been stored since the last call."""
        renewed = [each._replace(seen=each.live.copy()) for each in self._stores]
        found = [change for each in self._stores for change in _changes(each)]
        self._keep(each for each in renewed if len(each.seen) <= _MAX_ENTRIES)
        return found

    def _keep(self, stores: Iterable[_Store]) -> None:
        self._stores = list(stores)
        self._views = [each.live.values() for each in self._stores]
        self._values = [value for each in self._stores for value in each.seen.values()]


def _changes(store: _Store) -> list[Change]:
    found, is_attribute = [], store.live is not store.owner
    for key, value in store.live.copy().items():
        if value is not (old := store.seen.get(key)):
            path = f"{store.path}.{key}" if is_attribute else f"{store.path}[{key!r}]"
            replaces = is_attribute and PLAIN.isdisjoint((type(old), type(value)))
            found.append(Change(path, value, is_attribute, replaces))
    return found
