"""Notice what a source, a transform or a collate stores on itself while a pass runs.

A worker process has a dataset to itself, so this is right under `DataLoader`:

    if self.number != number:
        self.number, self.shard = number, numpy.load(self.paths[number])
    return self.shard[row]

Threads would read rows from each other's shards, and there is no handle for the look to find.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from .._arrays.kinds import kind_of
from .._data.holders import PLAIN
from . import handles

# They are compared between batches, so only the nearest objects and small dictionaries are watched.
_MAX_WATCHED, _MAX_ENTRIES = 32, 64
_COUNTERS = {int, bool, type(None)}  # these are taken for counters and flags, and may change


class Change(NamedTuple):
    path: str
    owner: str  # the path of what holds it
    value: Any
    is_named: bool  # it is an attribute, or an entry whose key is a string
    overwrites: bool  # a value that another sample may still need


class _Store(NamedTuple):
    path: str
    owner: Any
    live: dict[Any, Any]  # the owner's attributes, or the owner itself if it is a dictionary
    seen: dict[Any, Any]  # a copy of that


class Watch:
    def __init__(self, holder: Any, name: str) -> None:
        self._stores: list[_Store] = []
        self._stored: set[str] = set()  # the paths to which calls that ran alone have written
        for path, owner in handles.reachable(holder, name):
            live = owner if type(owner) is dict else handles.namespace(owner)
            if live is not None and len(live) <= _MAX_ENTRIES:
                self._stores.append(_Store(path, owner, live, live.copy()))
                if len(self._stores) == _MAX_WATCHED:
                    break

    def after_call(self) -> list[Change]:
        """What a call that ran alone has stored.

        From now on only that is watched, with datasets and dictionaries. The rest may be the
        program's to change, such as a trainer whose method is the collate.
        """
        found = self.changes()
        self._stored.update(each.path for each in found)
        owners = {each.owner for each in found}
        self._stores = [
            each
            for each in self._stores
            if hasattr(type(each.owner), "__getitem__") or each.path in owners
        ]
        return found

    def changes(self) -> list[Change]:
        """What has been stored since this was last asked."""
        found: list[Change] = []
        for at, store in enumerate(self._stores):
            now = store.live.copy() if len(store.live) <= _MAX_ENTRIES else {}
            if keys := [key for key, value in now.items() if value is not store.seen.get(key)]:
                found += (self._change(store, key, now[key]) for key in keys)
                self._stores[at] = store._replace(seen=now)
        return found

    def _change(self, store: _Store, key: Any, value: Any) -> Change:
        old, is_attribute = store.seen.get(key), store.live is not store.owner
        path = f"{store.path}.{key}" if is_attribute else f"{store.path}[{key!r}]"
        types = {type(old), type(value)}
        if old is None or types <= _COUNTERS or (types <= PLAIN and old == value):
            overwrites = False
        elif is_attribute and types.isdisjoint(PLAIN):
            overwrites = True
        else:  # the program may change a setting, and two workers may fill one entry of a cache
            overwrites = path in self._stored and type(key) is str
        return Change(path, store.path, value, type(key) is str, overwrites)


def is_cache_of_one(changes: list[Change]) -> bool:
    """Whether an object was stored beside a number or a name, as `self.number, self.shard` are."""
    named = [each for each in changes if each.is_named]
    with_objects = {each.owner for each in named if type(each.value) not in PLAIN}
    return any(each.owner in with_objects and type(each.value) in (int, str) for each in named)


def may_be_scratch(change: Change) -> bool:
    """Whether it is an array, a text or a float, which the next sample might overwrite."""
    value = change.value
    is_array = kind_of(value) is not None and handles.library_of(value) != "h5py"
    return change.is_named and (is_array or isinstance(value, (str, bytes, float)))
