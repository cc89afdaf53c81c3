"""Read an iterable source: on one thread, item by item, from where a saved state left it."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import io
import itertools
import threading
from collections import deque
from collections.abc import Generator, Iterator
from typing import Any

from ..._errors import type_name
from ..._trees.location import SCALARS
from .. import randomness, sample
from ..batch.failures import add_note
from ..latch import Latch
from ..order.indices import USED_UP, Numbered
from ..order.progress import Bookmark, Progress
from ..per_worker import own
from ..plan import Plan
from ..workers import forks
from .snapshots import snapshot

_PATIENCE = 5  # seconds


class Reader:
    """One epoch of the iterable. Use it, and close it, on a single thread and under `cursor`."""

    def __init__(self, plan: Plan, at: Progress, cursor: sample.Cursor, stopped: Latch) -> None:
        self.cursor = cursor.sibling(sample.READ)
        self.bookmark = at.bookmark if plan.bookmarks else None
        self.gpus: set[int] = set()  # those that its items have been on
        self._plan, self._stopped = plan, stopped
        self._start = at.batch
        self._position = self.bookmark.items if self.bookmark else 0
        self._ended = False
        self._items = self._read()
        keep = functools.partial(snapshot, all_gpus=self.gpus)
        self._groups = plan.order.groups(self._items, at.epoch, None if plan.source.fresh else keep)

    def batch(self, number: int) -> list[Numbered] | None:
        """The items of the next batch, which is `number`. None at the end."""
        if number == self._start:
            first = self.bookmark.batch if self.bookmark else 0
            found = first + sum(1 for _ in itertools.islice(self._groups, number - first))
            if found < number and not self._stopped.finished:
                raise ValueError(f"start={number}, but this epoch has {found} batches.")
        group = next(self._groups, None)
        # To fill a short last batch, the iterable has run to its end, and may have rewound itself.
        # That batch keeps the bookmark before it.
        if self._plan.bookmarks and (group is None or not self._ended):
            state = copy.deepcopy(own(self._plan.source.data).state_dict())
            position = (0, 0) if group is None else (self._position, number + 1)
            self.bookmark = Bookmark(state, *position)
        return group

    @property
    def is_open(self) -> bool:
        return inspect.getgeneratorstate(self._items) == inspect.GEN_SUSPENDED

    def close(self) -> None:
        self._groups = iter(())
        if self.is_open:
            self._items.close()

    def _read(self) -> Generator[Numbered, None, None]:
        source, cursor, iterator = self._plan.source, self.cursor, None
        data, first = own(source.data), self._position
        # A state from the end of an epoch may make the iterable finish that epoch first.
        may_be_spent = self.bookmark is not None and not self.bookmark.batch
        try:
            iterator = self._open(data)
            randomness.keep_own_seeds(cursor)
            while not self._stopped.finished:
                if forks.pending or forks.overdue:
                    forks.between_samples()
                randomness.go_to(cursor, self._position)
                try:
                    item = next(iterator)
                except StopIteration:
                    if may_be_spent and not self._position:
                        iterator, may_be_spent = iter(data), False
                        continue
                    self._ended, source.unfinished = True, False
                    break
                if self._position == first:
                    randomness.keep_own_seeds(cursor)
                source.gave_items = True
                self._position += 1
                yield self._position - 1, item
        except Exception as error:
            add_note(error, "reading", [self._position], cursor.epoch)
            if self._plan.on_error is not None:
                error.add_note(
                    "on_error cannot skip an iterator's own error, because the iterator may have"
                    " lost its position. Catch the error there, or do that step in transform=."
                )
            raise
        finally:
            # It may hold a lock or a connection that only this thread can release.
            if inspect.isgenerator(iterator) and (self._plan.workers or iterator is not data):
                iterator.close()
        if self._ended and source.gave_items and not self._position:
            raise _used_up(data)

    def _open(self, data: Any) -> Iterator[Any]:
        source, here = self._plan.source, threading.current_thread()
        if inspect.isgenerator(data) and data.gi_frame is None:
            raise _used_up(data)
        # If the iterable keeps its own position, the last epoch's reader must leave it first.
        keeps_its_position = isinstance(data, Iterator) or self._plan.bookmarks
        if keeps_its_position and source.reader is not None and source.reader is not here:
            source.reader.join(_PATIENCE)
        source.reader = here if here.name.startswith("devicestack-reader") else None
        if self.bookmark is not None and self.bookmark.batch:
            data.load_state_dict(copy.deepcopy(self.bookmark.state))
            source.unfinished = False
        before = _position_of(data) if source.unfinished and not source.fresh else []
        iterator: Iterator[Any] = iter(data)
        # The unfinished epoch had read ahead, so even the rest of its iterator would have a gap.
        if iterator in before and _position_of(data) == before:
            raise _used_up(data)
        source.unfinished = True
        return iterator


def _used_up(data: Any) -> RuntimeError:
    return RuntimeError(USED_UP.format(role="source", kind=type_name(data)))


def _position_of(data: Any) -> list[Any]:
    """The counters, iterators and file positions that it holds. To start afresh, it changes one."""
    position: list[Any] = []
    for value in (data, *getattr(data, "__dict__", {}).values()):
        if type(value) in SCALARS or isinstance(value, Iterator):
            position.append(value)
        if type(value) in (list, deque):
            position.append(len(value))
        elif isinstance(value, io.IOBase):
            with contextlib.suppress(OSError, ValueError):
                position.append(value.tell())
    return position
