"""Notice what a source, a transform or a collate stores on itself while a pass runs.

A worker process has a dataset to itself, so this is right under `DataLoader`:

    if self.number != number:
        self.number, self.shard = number, numpy.load(self.paths[number])
    return self.shard[row]

Threads would read rows from each other's shards, and there is no handle for the look to find.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from .._data.holders import PLAIN
from . import handles

# They are compared between batches, so only the nearest objects and small dictionaries are watched.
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
        self._stores: list[_Store] = []
        for path, owner in handles.reachable(holder, name):
            live = owner if type(owner) is dict else handles.namespace(owner)
            if live is not None and len(live) <= _MAX_ENTRIES:
                self._stores.append(_Store(path, owner, live, live.copy()))
                if len(self._stores) == _MAX_WATCHED:
                    break

    def narrow(self) -> None:
        """After the first call, keep only datasets, dictionaries, and what that call changed.

        The rest may be the program's to change, such as a trainer whose method is the collate.
        """
        self._stores = [
            each
            for each in self._stores
            if hasattr(type(each.owner), "__getitem__") or _changes(each, each.live.copy())
        ]

    def changes(self) -> list[Change]:
        """What has been stored since the last call."""
        found = []
        for at, store in enumerate(self._stores):
            now = store.live.copy() if len(store.live) <= _MAX_ENTRIES else {}
            if changed := _changes(store, now):
                found += changed
                self._stores[at] = store._replace(seen=now)
        return found


def _changes(store: _Store, now: dict[Any, Any]) -> list[Change]:
    found, is_attribute = [], store.live is not store.owner
    for key, value in now.items():
        if value is not (old := store.seen.get(key)):
            path = f"{store.path}.{key}" if is_attribute else f"{store.path}[{key!r}]"
            replaces = is_attribute and PLAIN.isdisjoint((type(old), type(value)))
            found.append(Change(path, value, is_attribute, replaces))
    return found
