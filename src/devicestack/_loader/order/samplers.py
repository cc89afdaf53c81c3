"""The order that a `sampler` or a `batch_sampler` gives."""

from __future__ import annotations

import array
import itertools
import operator
import zlib
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any

from ..._checks import as_integer
from ..._errors import quote, type_name
from ..warning import warn_caller
from .indices import USED_UP

_MOST_ROWS = 1 << 26  # beyond it, an index may be a key that is far larger than the source


class Sampled(list[Any]):
    """Indices that came from a sampler, and so may be anything."""

    repeats: Sequence[int] = ()  # how often each has come before in this epoch, if that is counted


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
        """PyTorch's `BatchSampler` does not forward the epoch to the sampler inside it."""
        if hasattr(self.sampler, "set_epoch"):
            return self.sampler
        return getattr(self.sampler, "sampler", self.sampler)

    @property
    def is_sharded(self) -> bool:
        """Whether the sampler gives one rank's part, as `DistributedSampler` does."""
        return getattr(self.inner, "num_replicas", 1) not in (1, None)

    @property
    def rank(self) -> int | None:
        """The rank whose part it gives, if it is sharded and says so."""
        return as_integer(getattr(self.inner, "rank", None)) if self.is_sharded else None

    def batches(
        self, start: int, expected: int | None, count_repeats: bool
    ) -> Iterator[tuple[Sampled, int]]:
        """Yield the batches from `start` on, each with a checksum of the indices up to its end."""
        if self._opened and isinstance(self.sampler, Iterator):
            raise RuntimeError(USED_UP.format(role=self.name, kind=type_name(self.sampler)))
        self._opened, checksum, number = True, 0, 0
        repeats = _Repeats()
        for number, batch in enumerate(self._groups(), 1):
            if count_repeats:
                batch.repeats = list(map(repeats.count, batch))
            checksum = zlib.crc32(repr(batch).encode(), checksum)
            if number > start:
                yield batch, checksum
            elif number == start and expected not in (None, checksum):
                warn_caller(
                    f"The {self.name} gave other indices than when this state was saved, so some"
                    " samples will repeat and others be skipped. Give it a set_epoch method that"
                    " seeds it."
                )
        if number < start:
            raise ValueError(f"start={start}, but this epoch has {number} batches.")

    def _groups(self) -> Iterator[Sampled]:
        if self.name == "sampler":
            indices = map(_plain_index, self.sampler)
            while batch := Sampled(itertools.islice(indices, self._batch_size)):
                if len(batch) == self._batch_size or not self._drop_last:
                    yield batch
            return
        for group in self.sampler:
            if isinstance(group, str) or not isinstance(group, Iterable):
                raise TypeError(f"batch_sampler must give lists of indices, not {quote(group)}")
            if not (batch := Sampled(map(_plain_index, group))):
                raise ValueError("batch_sampler gave an empty list. Leave it out.")
            yield batch


class _Repeats:
    """Counts the indices of an epoch. Row numbers take four bytes each, and other keys more."""

    def __init__(self) -> None:
        self._rows = array.array("I")
        self._keys: dict[str, int] = {}

    def count(self, index: Any) -> int:
        """How often `index` has come before."""
        if type(index) is not int or not 0 <= index < _MOST_ROWS:
            key = repr(index)
            self._keys[key] = before = self._keys.get(key, -1) + 1
            return before
        rows = self._rows
        if index >= len(rows):
            rows.frombytes(bytes((index + 1024 - len(rows)) * rows.itemsize))
        rows[index] += 1
        return rows[index] - 1


def _plain_index(index: Any) -> Any:
    """NumPy's and PyTorch's integers become Python's. Other keys are the source's business."""
    if isinstance(index, bool) or getattr(index, "ndim", 0) > 0:
        return index
    try:
        return operator.index(index)
    except TypeError:
        return index
