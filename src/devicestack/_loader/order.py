"""Which samples a pass delivers, and in what order. It depends on no worker and no device."""

from __future__ import annotations

import itertools
import operator
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any

from .._errors import quote, type_name
from . import sample

Numbered = tuple[int, Any]  # an item of an iterable, after its position there
USED_UP = (
    "The loader's {role}, a {kind}, is used up, so this pass would be empty or lack items. Pass"
    " a list, or an object whose __iter__ starts afresh, or build a new loader for each pass."
)


@dataclass(frozen=True)
class Order:
    batch_size: int
    shuffle: bool
    seed: int
    shard: int
    shards: int
    uneven: str
    drop_last: bool
    shuffle_buffer: int

    def share(self, total: int) -> int:
        """How many of `total` samples this shard takes."""
        each, extra = divmod(total, self.shards)
        longer = {"keep": self.shard < extra, "pad": extra > 0, "drop": False}[self.uneven]
        return each + longer

    def batches(self, total: int) -> int:
        whole, rest = divmod(self.share(total), self.batch_size)
        return whole + (rest > 0 and not self.drop_last)

    def indices(self, total: int, epoch: int, start: int) -> Iterator[Sequence[int]]:
        """The batches of an indexable source, from batch `start`. Shuffled ones are arrays."""
        # Padding takes positions past the end, which wrap round to the start.
        positions = range(self.shard, self.shard + self.share(total) * self.shards, self.shards)
        shuffled = None
        if self.shuffle:
            shuffled = sample.generator(self.seed, sample.SHUFFLE, epoch).permutation(total)
        size = self.batch_size
        for number in range(start, self.batches(total)):
            batch: Sequence[int] = positions[number * size : (number + 1) * size]
            if batch[-1] >= total:
                batch = [position % total for position in batch]
                yield batch if shuffled is None else shuffled[batch]
            elif shuffled is None:
                yield batch
            else:
                yield shuffled[batch[0] : batch[-1] + 1 : self.shards]

    def groups(
        self, items: Iterator[Numbered], epoch: int, keep: Callable[[Any], Any]
    ) -> Iterator[list[Numbered]]:
        """The batches of an iterable source. `keep` sees each item before the next is read."""
        if self.shards > 1:
            items = self._own(items, keep)
        else:
            items = ((position, keep(item)) for position, item in items)
        if self.shuffle:
            items = self._mixed(items, epoch)
        while batch := list(itertools.islice(items, self.batch_size)):
            if len(batch) == self.batch_size or not self.drop_last:
                yield batch

    def _own(self, items: Iterator[Numbered], keep: Callable[[Any], Any]) -> Iterator[Numbered]:
        first_round: list[Numbered] = []
        mine = None
        total = 0
        for position, item in items:
            if self.uneven == "pad" and position < self.shards:
                first_round.append((position, keep(item)))
            if position % self.shards == self.shard:
                mine = position, keep(item)
            total = position + 1
            # Under "drop", an item is ours only once every shard has had one.
            if mine is not None and (self.uneven != "drop" or total % self.shards == 0):
                yield mine
                mine = None
        extra = total % self.shards
        if self.uneven == "pad" and 0 < extra <= self.shard:
            yield first_round[(self.shard - extra) % total]

    def _mixed(self, items: Iterator[Numbered], epoch: int) -> Iterator[Numbered]:
        random = sample.generator(self.seed, sample.SHUFFLE, epoch, self.shard)
        buffer = list(itertools.islice(items, self.shuffle_buffer))
        slots: list[int] = []
        for item in items:
            slots = slots or random.integers(len(buffer), size=256).tolist()
            slot = slots.pop()
            buffer[slot], item = item, buffer[slot]
            yield item
        for slot in random.permutation(len(buffer)).tolist():
            yield buffer[slot]


class Sampled(list[Any]):
    """Indices that came from a sampler, and so may be anything."""

    repeats: Sequence[int] = ()  # how often each has come before in this pass, if that is counted


class Sampler:
    """The indices that a `sampler` or a `batch_sampler` gives."""

    def __init__(self, name: str, sampler: Any, batch_size: int, drop_last: bool) -> None:
        if isinstance(sampler, (str, bytes)) or not isinstance(sampler, Iterable):
            raise TypeError(
                f"{name} must be an iterable of indices, not {type_name(sampler)} {quote(sampler)}"
            )
        self.name = name
        self.sampler = sampler
        self._batch_size = batch_size
        self._drop_last = drop_last
        self._opened = False

    def __len__(self) -> int:
        if not isinstance(self.sampler, Sized):
            raise TypeError(f"This loader has no length: its {self.name} has none.")
        whole, rest = divmod(len(self.sampler), self._batch_size)
        return whole + (rest > 0 and not self._drop_last)

    @property
    def inner(self) -> Any:
        """PyTorch's `BatchSampler` does not pass the epoch on to the sampler inside it."""
        if hasattr(self.sampler, "set_epoch"):
            return self.sampler
        return getattr(self.sampler, "sampler", self.sampler)

    @property
    def is_sharded(self) -> bool:
        """Whether it gives one rank's part, as `DistributedSampler` does."""
        return getattr(self.inner, "num_replicas", 1) not in (1, None)

    def batches(
        self, start: int, expected: int | None, count_repeats: bool
    ) -> Iterator[tuple[Sampled, int]]:
        """From batch `start`, each with a checksum of the indices up to its end."""
        if self._opened and isinstance(self.sampler, Iterator):
            raise RuntimeError(USED_UP.format(role=self.name, kind=type_name(self.sampler)))
        self._opened, checksum, number = True, 0, 0
        seen: dict[object, int] = {}
        for number, batch in enumerate(self._groups(), 1):
            if count_repeats:
                batch.repeats = [_count(seen, index) for index in batch]
            checksum = zlib.crc32(repr(batch).encode(), checksum)
            if number > start:
                yield batch, checksum
            elif number == start and expected not in (None, checksum):
                warnings.warn(
                    f"The {self.name} gave other indices than when this state was saved, so some"
                    " samples will repeat and others be skipped. Give it a set_epoch method that"
                    " seeds it.",
                    RuntimeWarning,
                    stacklevel=1,
                )
        if number < start:
            raise ValueError(f"start={start}, but this epoch has {number} batches.")

    def _groups(self) -> Iterator[Sampled]:
        if self.name == "sampler":
            indices = map(_index, self.sampler)
            while batch := Sampled(itertools.islice(indices, self._batch_size)):
                if len(batch) == self._batch_size or not self._drop_last:
                    yield batch
            return
        for group in self.sampler:
            if isinstance(group, str) or not isinstance(group, Iterable):
                raise TypeError(f"batch_sampler must give lists of indices, not {quote(group)}")
            if not (batch := Sampled(map(_index, group))):
                raise ValueError("batch_sampler gave an empty list. Leave it out.")
            yield batch


def _count(seen: dict[object, int], index: Any) -> int:
    key = index if type(index) is int else repr(index)
    seen[key] = seen.get(key, -1) + 1
    return seen[key]


def _index(index: Any) -> Any:
    """NumPy's and PyTorch's integers become Python's. Other keys are the source's business."""
    if isinstance(index, bool) or getattr(index, "ndim", 0) > 0:
        return index
    try:
        return operator.index(index)
    except TypeError:
        return index
