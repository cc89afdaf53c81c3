"""Read an iterable source: on one thread, item by item, from where a saved state left it."""

from __future__ import annotations

import array
import contextlib
import copy
import inspect
import io
import itertools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Any

from .._arrays.kind import Kind
from .._arrays.kinds import GPU, is_host_array, kind_of
from .._arrays.move import move
from .._checks import import_numpy
from .._core.carry import finish
from .._data import tree as trees
from .._data.holders import PLAIN
from .._errors import type_name
from . import handles, sample
from .failures import Failed, add_note
from .latch import Latch
from .order import USED_UP, Numbered
from .per_worker import own, up_to_date
from .plan import Plan
from .state import Bookmark, Progress
from .turns import Turns

_PATIENCE = 5  # seconds


class Reader:
    """One pass over the iterable. Use it, and close it, on a single thread and under `cursor`."""

    def __init__(
        self, plan: Plan, at: Progress, cursor: sample.Cursor, turns: Turns, stopped: Latch
    ) -> None:
        self.cursor = cursor.sibling(sample.READ)
        self.bookmark = at.bookmark if plan.bookmarks else None
        self.gpus: set[int] = set()  # those that its items have been on
        self._plan, self._turns, self._stopped = plan, turns, stopped
        self._start = at.batch
        self._position = self.bookmark.items if self.bookmark else 0
        self._ended = False
        self._items = self._read()
        keep = (lambda item: item) if plan.source.fresh else _snapshotter(self.gpus)
        self._groups = plan.order.groups(self._items, at.epoch, keep)

    def batch(self, number: int) -> list[Numbered] | None:
        """The items of the next batch, which is `number`. None at the end."""
        if number == self._start:
            first = self.bookmark.batch if self.bookmark else 0
            if number > first and self._plan.source.reshuffles:
                self._turns.warnings.append(
                    "The source shuffles anew in each pass, so resuming it will repeat some samples"
                    " and skip others. Use torchdata's StatefulDataLoader, or a DistributedSampler."
                )
            found = first + sum(1 for _ in itertools.islice(self._groups, number - first))
            if found < number and not self._stopped.finished:
                raise ValueError(f"start={number}, but this epoch has {found} batches.")
        group = next(self._groups, None)
        # To fill a short last batch, the iterable has run to its end, and may have rewound itself.
        # That batch keeps the bookmark before it.
        if self._plan.bookmarks and (group is None or not self._ended):
            state = copy.deepcopy(own(self._plan.source.data).state_dict())
            place = (0, 0) if group is None else (self._position, number + 1)
            self.bookmark = Bookmark(state, *place)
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
        data = up_to_date(source.data, cursor.settings)
        # A state from the end of an epoch may make the iterable finish that epoch first.
        may_be_spent = self.bookmark is not None and not self.bookmark.batch
        try:
            iterator = self._open(data)
            while not self._stopped.finished:
                cursor.sample = self._position
                try:
                    item = self._turns.guard("source", next)(iterator)
                except StopIteration:
                    if may_be_spent and not self._position:
                        iterator, may_be_spent = iter(data), False
                        continue
                    self._ended, source.unfinished = True, False
                    break
                except Exception as error:
                    if not self._plan.skips(error):
                        raise
                    if inspect.isgenerator(iterator):
                        error.add_note("on_error cannot skip it: a generator ends when it raises.")
                        raise
                    item = Failed(error)
                source.gave_items = True
                self._position += 1
                yield self._position - 1, item
        except Exception as error:
            add_note(error, "reading", [self._position], cursor.epoch)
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
        # An iterable that keeps its own place must not be under the last pass's reader still.
        if (isinstance(data, Iterator) or self._plan.bookmarks) and source.reader not in (
            None,
            here,
        ):
            source.reader.join(_PATIENCE)
        source.reader = here if here.name.startswith("devicestack-reader") else None
        if self.bookmark is not None and self.bookmark.batch:
            data.load_state_dict(copy.deepcopy(self.bookmark.state))
            source.unfinished = False
        before = _place_of(data) if source.unfinished else []
        iterator: Iterator[Any] = iter(data)
        # The unfinished pass had read ahead, so even the rest of its iterator would have a gap.
        if iterator in before and _place_of(data) == before:
            raise _used_up(data)
        source.unfinished = True
        return iterator


def _used_up(data: Any) -> RuntimeError:
    return RuntimeError(USED_UP.format(role="source", kind=type_name(data)))


def _place_of(data: Any) -> list[Any]:
    """The counters, iterators and file positions that it holds. To start afresh, it changes one."""
    place: list[Any] = []
    for _, value in handles.reachable(data, ""):
        if type(value) in PLAIN or isinstance(value, Iterator):
            place.append(value)
        if type(value) in (list, deque):
            place.append(len(value))
        elif isinstance(value, io.IOBase):
            with contextlib.suppress(OSError, ValueError):
                place.append(value.tell())
    return place


def _snapshotter(all_gpus: set[int]) -> Callable[[Any], Any]:
    def keep(item: Any) -> Any:
        """Copy an item as it is yielded, because the iterable may then refill its buffers."""
        if type(item) in PLAIN or type(item) is Failed:
            return item
        queued: list[tuple[Kind, Any]] = []
        kept = _snapshot(item, queued)
        # The iterable is suspended, so the stream on which it made the item is still current.
        gpus = {each.device.id for kind, each in queued if kind is GPU}
        for gpu in gpus:
            finish(gpu)
        for kind, each in queued:
            if kind is not GPU:
                kind.finish(each)
        all_gpus.update(gpus)
        return kept

    return keep


def _snapshot(item: Any, queued: list[tuple[Kind, Any]]) -> Any:
    """`queued` gains the copies that a GPU may not have made yet."""
    try:
        leaves, shape = trees.flatten(item)
    except ValueError:  # it has a cycle, and only a transform can make a batch of it
        return item
    copies = [_copy(leaf, queued) for leaf in leaves]
    try:
        return trees.rebuild(shape, copies)
    except TypeError:  # a container that cannot be built again, such as an open file's
        return item


def _copy(leaf: Any, queued: list[tuple[Kind, Any]], look_inside: bool = True) -> Any:
    if type(leaf) in PLAIN:
        return leaf
    if is_host_array(leaf):
        return leaf.copy(order="K")
    if isinstance(leaf, (bytearray, array.array, set)):
        return copy.copy(leaf)
    if isinstance(leaf, memoryview):
        return import_numpy().array(leaf).data
    if isinstance(leaf, deque):
        return deque(_snapshot(list(leaf), queued), leaf.maxlen)
    if (kind := kind_of(leaf)) is not None and kind.library is not None:
        queued.append((kind, move(leaf, kind.locate(leaf))))
        return queued[-1][1]
    if kind is not None:  # a sparse matrix or a frame. An image may not have been read yet.
        duplicate = getattr(leaf, "clone", None) or getattr(leaf, "copy", None)
        return leaf if duplicate is None or hasattr(leaf, "getexif") else duplicate()
    # Any other object is copied only where it holds arrays, and no resource.
    held = getattr(leaf, "__dict__", {}) if look_inside and not hasattr(leaf, "__del__") else {}
    if isinstance(leaf, type) or not any(map(kind_of, held.values())):
        return leaf
    new = copy.copy(leaf)
    if new is not leaf:
        vars(new).update({name: _copy(value, queued, False) for name, value in held.items()})
    return new
