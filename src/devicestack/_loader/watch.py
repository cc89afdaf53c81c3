"""Notice what a source, a transform or a collate stores on itself while a pass runs.

A worker process has a dataset to itself, so this is right under `DataLoader`:

    if self.number != number:
        self.number, self.shard = number, numpy.load(self.paths[number])
    return self.shard[row]

Threads would read rows from each other's shards, and there is no handle for the look to find.
"""

from __future__ import annotations

import inspect
import os
from dataclasses import dataclass
from typing import Any

from .._checks import as_integer
from .._data.holders import PLAIN
from . import handles

# They are compared between batches, so only the nearest objects and small dictionaries are watched.
_MAX_WATCHED, _MAX_ENTRIES = 32, 64
_COUNTERS = {int, bool, type(None)}  # these are taken for counters and flags, and may change


@dataclass(eq=False)
class Change:
    path: str
    owner: Any  # the object or the dictionary that holds the value
    key: Any
    value: Any
    is_common: bool  # it lies under a name, where any sample might write
    overwrites: bool  # a value that another sample may still need


class _Store:
    """An object's attributes, or a dictionary."""

    def __init__(self, path: str, owner: Any, live: dict[Any, Any]) -> None:
        self.path, self.owner, self.live = path, owner, live
        # An item of a container, if it is only data, belongs to one sample alone.
        self.is_record = path.endswith("]") and not _has_methods(type(owner))
        self.seen = live.copy()
        self.first_keys = set(self.seen)
        self.samples_keys: set[Any] = set()  # those that a call on trial has written to

    def changes(self, by_samples: bool) -> list[Change]:
        """`by_samples` says that the program itself cannot have made them."""
        if self.live is self.owner and len(self.live) > _MAX_ENTRIES:
            return []
        before, self.seen = self.seen, self.live.copy()
        return [
            self._change(key, before.get(key), value, by_samples or key in self.samples_keys)
            for key, value in self.seen.items()
            if value is not before.get(key)
        ]

    def _change(self, key: Any, old: Any, value: Any, by_samples: bool) -> Change:
        is_attribute, types = self.live is not self.owner, {type(old), type(value)}
        harmless = old is None or types <= _COUNTERS or (types <= PLAIN and old == value)
        # A cache gains entries, and two workers may well fill the same one.
        is_cached = not is_attribute and not (key in self.first_keys or key in self.samples_keys)
        # The program may change a setting, such as the strength of an augmentation.
        is_setting = not by_samples and not types.isdisjoint(PLAIN)
        path = f"{self.path}.{key}" if is_attribute else f"{self.path}[{key!r}]"
        is_common = type(key) is str and not self.is_record
        overwrites = is_common and not (harmless or is_cached or is_setting)
        return Change(path, self.owner, key, value, is_common, overwrites)


def _has_methods(cls: type) -> bool:
    """Those that a dataclass is given do not count."""
    members = (each for base in cls.__mro__ for each in vars(base).items())
    names = {name for name, value in members if inspect.isfunction(value)}
    return any(name[:2] != "__" or name in ("__call__", "__getitem__") for name in names)


class Watch:
    def __init__(self, holder: Any, name: str) -> None:
        self._stores: list[_Store] = []
        self._program_has_run = False  # until the first batch is delivered, it waits in `next`
        for path, owner in handles.reachable(holder, name):
            live = owner if type(owner) is dict else handles.namespace(owner)
            if live is not None and (live is not owner or len(live) <= _MAX_ENTRIES):
                self._stores.append(_Store(path, owner, live))
                if len(self._stores) == _MAX_WATCHED:
                    break

    def owners(self) -> list[Any]:
        return [store.owner for store in self._stores]

    def after_call(self) -> list[Change]:
        """What a call on trial has stored. To replace a default setting once is harmless."""
        found = []
        for store in self._stores:
            changes = store.changes(by_samples=False)
            store.samples_keys.update(each.key for each in changes)
            found += changes
        return found

    def changes(self) -> list[Change]:
        """What has been stored since this was last asked."""
        by_samples = not self._program_has_run
        return [change for store in self._stores for change in store.changes(by_samples)]

    def narrow(self) -> None:
        """At a batch's delivery, keep only datasets, dictionaries, and what samples have changed.

        The rest may be the program's to change, such as a trainer whose method is the collate.
        """
        if not self._program_has_run:
            self._program_has_run = True
            self._stores = [
                store
                for store in self._stores
                if store.samples_keys or hasattr(type(store.owner), "__getitem__")
            ]


def cache_of_one(changes: list[Change]) -> Change | None:
    """An object that was stored beside a number or a name, as in `self.number, self.shard`."""
    keyed, filled = set(), []
    for each in changes:
        if not each.is_common:
            continue
        if isinstance(each.value, (str, os.PathLike)) or as_integer(each.value) is not None:
            keyed.add(id(each.owner))
        elif type(each.value) not in PLAIN:
            filled.append(each)
    return next((each for each in filled if id(each.owner) in keyed), None)


def may_be_scratch(change: Change) -> bool:
    """Whether the next sample might overwrite it. An HDF5 file has just been opened for good."""
    is_data = type(change.value) not in _COUNTERS and handles.library_of(change.value) != "h5py"
    return is_data and change.is_common
