"""What Lightning, Accelerate and Hugging Face's `Trainer` expect of a `DataLoader`.

All of them give the epoch to `loader.batch_sampler`, or to its `.sampler`. To resume, Accelerate
builds a plain `DataLoader` from a loader's `dataset`, `batch_sampler` and `collate_fn`, and skips
the batch sampler's first items. Loading that way would lose the transform, the workers and the
device. So the plain loader is made to do no loading: our batch sampler only counts the batches that
were skipped, and our `collate_fn` ignores its samples and returns the `DeviceLoader`'s next batch.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

CANNOT_RESUME = (
    "This DeviceLoader cannot be resumed by skipping batches, because {}. Save its state_dict()"
    " with the checkpoint, and give that to load_state_dict."
)


def distributed_rank() -> tuple[int, int] | None:
    """This process's rank and the number of ranks, if `torch.distributed` has started."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
        return None
    return distributed.get_rank(), distributed.get_world_size()


class computed:
    """A property that a subclass may still assign to. Caching it would make a reference cycle."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, owner: object, _: type | None = None) -> Any:
        return self if owner is None else self._compute(owner)


class BatchSampler:
    """A loader's `.batch_sampler`. Other attributes are those of the one that was given."""

    def __init__(self, loader: Any, given: Any, resume: Callable[[int], Iterator[Any]]) -> None:
        """`resume(n)` gives the batches of the loader's next epoch, but for the first `n`."""
        self._loader, self._given, self._resume = loader, given, resume
        self._has_collate = False
        self._number: int | None = None  # of the batch that is being asked for
        self._batches: Iterator[Any] | None = None

    @property
    def sampler(self) -> BatchSampler:
        return self

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_given"), name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        if self._has_collate:
            return self._count_batches()
        if self._given is None:
            raise TypeError(
                "A DeviceLoader's batch_sampler is for trainers, and lists no indices. To see the"
                " order, build a loader over range(len(source)) with the same options."
            )
        return iter(self._given)  # type: ignore[no-any-return]

    def _count_batches(self) -> Iterator[list[Any]]:
        try:
            numbers: Any = range(len(self))
        except TypeError:  # `_next_batch` then ends the epoch, with its StopIteration
            numbers = itertools.count()
        self._batches, indices = None, _fewest_indices(self._loader.dataset)
        try:
            for self._number in numbers:
                yield list(indices)
        finally:
            self._number = self._batches = None

    def collate_fn(self) -> Callable[[Any], Any]:
        self._has_collate = True
        return self._next_batch

    def _next_batch(self, items: Any) -> Any:
        if self._number is None:
            refuse_to_collate(items)
        elif self._batches is None:
            self._batches = self._resume(self._number)
        return next(self._batches or iter(()))


def _fewest_indices(dataset: Any) -> list[int]:
    """Accelerate's loader reads these and we ignore the result. A `__getitems__` may need one."""
    try:
        getattr(dataset, "__getitems__", len)([])
    except Exception:
        return [0]
    return []


def refuse_to_collate(items: Any) -> Any:
    """Accelerate reads an `IterableDataset` by itself, and asks for no batch sampler."""
    raise TypeError(CANNOT_RESUME.format("a DataLoader would read its source in its place"))
