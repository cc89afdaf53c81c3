"""The order that a shuffle, a shard and a batch size give. It depends on no worker."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from .. import sample

Numbered = tuple[int, Any]  # an item of an iterable, after its position there
USED_UP = (
    "The loader's {role}, a {kind}, is used up, so this epoch would be empty or lack items. Pass"
    " a list, or an object whose __iter__ starts afresh, or build a new loader for each epoch."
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
        self, items: Iterator[Numbered], epoch: int, keep: Callable[[Any], Any] | None
    ) -> Iterator[list[Numbered]]:
        """The batches of an iterable source. `keep` sees each item before the next is read."""
        if self.shards > 1:
            items = self._own(items, keep or (lambda item: item))
        elif keep is not None:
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
