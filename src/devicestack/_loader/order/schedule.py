"""Which epoch comes next, at which batch it begins, and which position a saved state holds."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from ..._errors import type_name
from ..._hardware import launcher
from .. import sample, trainers
from ..batch.job import BatchJob
from ..per_worker import own
from ..plan import Plan
from ..randomness import call_at
from ..warning import warn_caller
from .epochs import setter_for
from .progress import Progress, check_same, from_any_rank, load_state, save_state


class Schedule:
    """A loader's iterations may overlap, as when a program peeks at a batch in mid-epoch."""

    def __init__(self, plan: Plan, *, has_seed: bool, has_shard: bool, auto_shard: bool) -> None:
        self.plan = plan  # a loaded state replaces its seed, and `shard="auto"` its shard
        self.current = Progress(0, 0)  # what was last chosen, begun or delivered from
        self.restored = False  # whether the next epoch comes from a saved state
        self.seed_is_fresh = not has_seed  # whether it was drawn, and no epoch has used it
        self._upcoming: Progress | None = self.current  # None means the epoch after `_newest`
        self._newest = self.current  # the position of the iteration that began last
        # A new loader's first iteration leaves the epoch of a source or a sampler as it is.
        self._forwards_epoch = False
        self._source_epochs = setter_for(plan.source.data)
        self._sampler_epochs = None if plan.sampler is None else setter_for(plan.sampler.inner)
        self._shuffled_shards = plan.order.shuffle and (auto_shard or plan.order.shards > 1)
        self._auto_shard = self._seeks_rank = auto_shard
        # An iterable may split itself among the ranks.
        self._may_repeat_ranks = not has_shard and plan.sampler is None and plan.source.indexable

    def next_position(self) -> Progress:
        return self._upcoming or Progress(self._newest.epoch + 1, 0)

    def length(self) -> int:
        """The number of batches in a whole epoch of this shard."""
        source, sampler = self.plan.source, self.plan.sampler
        if sampler is not None:
            return len(sampler)
        if (length := source.length()) is None:
            kind = type_name(own(source.data))
            raise TypeError(f"This loader has no length: its source is a {kind}.")
        self._find_rank()
        return self.plan.order.batches(length)

    def set_epoch(self, epoch: int, start: int) -> None:
        upcoming = self.next_position()
        if self.restored and epoch == upcoming.epoch and start in (0, upcoming.batch):
            self._forwards_epoch = True
            return
        if start and self._source_epochs is None:
            self._check_position(Progress(epoch, start))
        if start and self.seed_is_fresh and self.plan.order.shuffle:
            warn_caller(
                "This loader has drawn a new seed, so resuming in mid-epoch will repeat some"
                " samples and skip others. Pass the first run's .seed, or use load_state_dict."
            )
        self._upcoming = self.current = Progress(epoch, start)
        self.restored, self._forwards_epoch = False, True

    def begin(self) -> tuple[Progress, sample.Cursor]:
        """Take the next epoch, and give it to the source and the sampler."""
        if self._upcoming is None and not self._newest.complete:
            self._check_in_step()
        position = self.next_position()
        self._find_rank()
        self._warn_of_order(position)
        cursor = sample.Cursor(
            self.plan.order.seed, position.epoch, sample.SAMPLER, self.plan.isolate_random
        )
        for setter in (self._source_epochs, self._sampler_epochs):
            if setter is not None and self._forwards_epoch:
                call_at(cursor, setter.set, position.epoch)
        self._check_position(position)
        self._upcoming, self._newest, self.current = None, position, position
        self.restored = self.seed_is_fresh = False
        self._forwards_epoch = True
        return position, cursor

    def note_delivery(self, position: Progress) -> None:
        self.current = position

    def save(self) -> dict[str, Any]:
        return save_state(self.current, self.plan.order.seed, self._settings(), self._rank())

    def check_state(self, state: Mapping[str, Any]) -> tuple[Progress, int]:
        """A saved state's position and seed, if the state fits this loader."""
        settings = self._settings()
        if self._auto_shard:
            state = from_any_rank(state, settings)
        position, seed = load_state(state, settings, self._rank())
        if self._source_epochs is None:
            self._check_position(position)
        elif not position.batch:
            position.length = None  # it may be the length of the epoch before
        return position, seed

    def rewinds_source(self, position: Progress) -> bool:
        """An iterable's state from between two epochs is loaded at once, before any `set_epoch`."""
        return position.bookmark is not None and not position.bookmark.batch and self.plan.bookmarks

    def restore(self, position: Progress, seed: int) -> None:
        if position.bookmark is not None and self.rewinds_source(position):
            cursor = sample.Cursor(self.plan.order.seed, position.epoch, sample.READ, False)
            load = own(self.plan.source.data).load_state_dict
            call_at(cursor, load, copy.deepcopy(position.bookmark.state))
            self.plan.source.unfinished = False
            if self._source_epochs is not None:
                self._source_epochs.accept()
        self._change_order(seed=seed)
        self._upcoming = self.current = position
        self.restored, self.seed_is_fresh = True, False
        # A restored epoch 0 was a first iteration too, and must get the same order again.
        self._forwards_epoch |= position.epoch > 0

    def _find_rank(self) -> None:
        """With `shard="auto"`, the rank is asked anew until `torch.distributed` has given it."""
        if self._seeks_rank:
            found = trainers.distributed_rank()
            shard, shards = found or launcher.rank_and_size()
            self._change_order(shard=shard, shards=shards)
            self._seeks_rank = found is None

    def _change_order(self, **changes: Any) -> None:
        order = dataclasses.replace(self.plan.order, **changes)
        self.plan = dataclasses.replace(self.plan, order=order)

    def _rank(self) -> int | None:
        """The rank of a sampler that shards by itself."""
        return None if self.plan.sampler is None else self.plan.sampler.rank

    def _settings(self) -> dict[str, Any]:
        """What decides the meaning of a saved batch number."""
        self._find_rank()
        source, order, sampler = self.plan.source, self.plan.order, self.plan.sampler
        unchecked = self.current.length if self.restored else None
        uses_buffer = order.shuffle and not source.indexable
        return {
            "length": source.length() if unchecked is None else unchecked,
            "batch_size": order.batch_size if self.plan.batched else None,
            "shard": [order.shard, order.shards],
            "uneven": order.uneven if order.shards > 1 else None,
            "drop_last": order.drop_last,
            "shuffle": order.shuffle,
            "shuffle_buffer": order.shuffle_buffer if uses_buffer else None,
            "sampler": None if sampler is None else sampler.name,
        }

    def _warn_of_order(self, position: Progress) -> None:
        ranks = trainers.distributed_rank() if self._may_repeat_ranks else None
        if ranks is not None and ranks[1] > 1:
            self._may_repeat_ranks = False
            warn_caller(
                f"torch.distributed has {ranks[1]} ranks, and this loader has neither a shard nor a"
                " sampler, so every rank reads everything. Pass shard='auto' to divide the samples,"
                " or shard=(0, 1) if this is meant."
            )
        bookmarked = position.bookmark.batch if position.bookmark and self.plan.bookmarks else 0
        if self.plan.source.reshuffles and position.batch > bookmarked:
            warn_caller(
                "The source shuffles anew in each epoch, so resuming it will repeat some samples"
                " and skip others. Use torchdata's StatefulDataLoader, or a DistributedSampler."
            )

    def _check_in_step(self) -> None:
        problem = (
            f"Epoch {self._newest.epoch} did not finish, so this rank's shuffle may"
            " be out of step with the others'. Call set_epoch(n) on every rank first."
        )
        if self._shuffled_shards:
            raise RuntimeError(problem)
        setter = self._sampler_epochs
        if setter is not None and self.plan.even_shards and not setter.is_called_by_program():
            warn_caller(problem)

    def _check_position(self, position: Progress) -> None:
        source = self.plan.source
        if position.length is not None:
            check_same("length", position.length, source.length())
        if source.indexable and self.plan.sampler is None and position.batch > self.length():
            raise ValueError(f"start={position.batch}, but an epoch has {self.length()} batches.")


def jobs_of(
    plan: Plan, at: Progress, cursor: sample.Cursor
) -> tuple[Iterator[BatchJob], int | None]:
    """An epoch's jobs, and the number after the last one's if that is known."""
    if plan.sampler is not None:
        batches = plan.sampler.batches(at.batch, at.checksum, bool(plan.code))
        drawn = iter(lambda: call_at(cursor, next, batches, None), None)
        return (BatchJob(number, *batch) for number, batch in enumerate(drawn, at.batch)), None
    if not plan.source.indexable:
        return map(BatchJob, itertools.count(at.batch)), None
    total = plan.source.length() or 0
    numbered = enumerate(plan.order.indices(total, at.epoch, at.batch), at.batch)
    return itertools.starmap(BatchJob, numbered), plan.order.batches(total)
