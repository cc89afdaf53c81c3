"""The indices that a `sampler` or a `batch_sampler` gives."""

from __future__ import annotations

import itertools
import operator
import warnings
import zlib
from collections.abc import Iterable, Iterator, Sized
from typing import Any

from .._errors import quote, type_name
from .rows import Sampled
from .source import USED_UP


class Sampling:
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

    def batches(self, start: int, expected: int | None) -> Iterator[tuple[Sampled, int]]:
        """From batch `start`, each with a checksum of the indices up to its end."""
        if self._opened and isinstance(self.sampler, Iterator):
            raise RuntimeError(USED_UP.format(role=self.name, kind=type_name(self.sampler)))
        self._opened, checksum, number = True, 0, 0
        for number, batch in enumerate(self._groups(), 1):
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


def _index(index: Any) -> Any:
    """NumPy's and PyTorch's integers become Python's. Other keys are the source's business."""
    if isinstance(index, bool) or getattr(index, "ndim", 0) > 0:
        return index
    try:
        return operator.index(index)
    except TypeError:
        return index
