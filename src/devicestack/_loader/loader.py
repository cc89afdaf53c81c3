"""`DeviceLoader`: its arguments, its epochs and its passes."""

from __future__ import annotations

import contextvars
import math
import os
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from numbers import Real
from typing import Any, Literal, Self

from .._checks import as_integer, check_callable, check_integer
from .._core.choice import as_device, existing
from .._core.thread import read_default
from .._errors import quote, type_name
from .._hardware import launcher
from .._hardware.gpus import device_list
from .batches import Maker
from .order import Order
from .passes import Pass
from .production import Production
from .source import Source
from .stats import Stats


class DeviceLoader:
    """Load batches on worker threads, and deliver them in order, already on the device.

    The device is fixed here, and workers run under the scopes that are open here. Order and
    content depend on `seed` and the epoch, never on `workers`. A GPU batch is safe on the stream
    that is current at the `next()` that returns it. Threads start at the first `next()`.

    >>> [batch.tolist() for batch in DeviceLoader(range(5), batch_size=2)]
    [[0, 1], [2, 3], [4]]
    """

    __module__ = "devicestack"

    def __init__(
        self,
        source: Any,
        *,
        device: object = None,
        devices: Iterable[object] | None = None,
        batch_size: int | None = None,
        workers: int = 2,
        prefetch: int = 2,
        transform: Callable[[Any], Any] | None = None,
        collate: Callable[[Any], Any] | None = None,
        shuffle: bool = False,
        seed: int | None = None,
        shard: tuple[int, int] | Literal["auto"] | None = None,
        uneven: Literal["keep", "pad", "drop"] = "keep",
        drop_last: bool = False,
        shuffle_buffer: int = 1024,
        timeout: float | None = None,
    ) -> None:
        self._source = Source(source)
        self._workers = check_integer("workers", workers, 0)
        self._prefetch = check_integer("prefetch", prefetch, 1)
        self._timeout = _check_timeout(timeout)
        for name, function in (("transform", transform), ("collate", collate)):
            if function is not None:
                check_callable(name, function)
        if uneven not in ("keep", "pad", "drop"):
            raise ValueError(f"uneven must be 'keep', 'pad' or 'drop', not {quote(uneven)}")
        if device is not None and devices is not None:
            raise ValueError("Pass device or devices, not both.")
        if _check_flag("drop_last", drop_last) and batch_size is None:
            raise ValueError("drop_last needs batch_size: without it, each item is a whole batch.")
        self._in_step = _check_flag("shuffle", shuffle) and shard is not None
        if self._in_step and seed is None:
            raise ValueError("shuffle with shard needs a seed, the same one on every rank.")
        self._order = Order(
            1 if batch_size is None else check_integer("batch_size", batch_size, 1),
            bool(shuffle),
            int.from_bytes(os.urandom(16)) if seed is None else check_integer("seed", seed, 0),
            *_check_shard(shard),
            uneven,
            bool(drop_last),
            check_integer("shuffle_buffer", shuffle_buffer, 1),
        )

        targets = [_check_device(device)] if devices is None else device_list(devices)
        self._splits = devices is not None
        self._gpus = [existing(target).id for target in targets if target.id >= 0]
        read_default()
        self._context = contextvars.copy_context()
        batched = batch_size is not None
        self._maker = Maker(source, transform, collate, batched, targets, self._order.seed)

        self._epoch = 0
        self._next = (0, 0)  # the epoch and the batch at which the next pass starts
        self._unfinished: Stats | None = None  # stands for the latest pass, without keeping it
        self._passes: weakref.WeakSet[Pass] = weakref.WeakSet()
        self._stats = Stats()

    @property
    def epoch(self) -> int:
        """The epoch of the latest pass, or the one that `set_epoch` has named since."""
        return self._epoch

    @property
    def stats(self) -> Stats:
        """The latest pass's `batches`, and its seconds `waiting`, `loading` and `copying`."""
        return self._stats

    def set_epoch(self, n: int, start: int = 0) -> None:
        """Make the next pass epoch `n`, beginning at batch `start`."""
        epoch, start = check_integer("n", n, 0), check_integer("start", start, 0)
        if self._source.indexable and start > len(self):
            raise ValueError(f"start={start}, but an epoch has {len(self)} batches.")
        self._epoch, self._next, self._unfinished = epoch, (epoch, start), None

    def close(self) -> None:
        """End every pass that is under way, with its threads. A new pass may follow."""
        for each in list(self._passes):
            each.close()

    def __iter__(self) -> Iterator[Any]:
        return Pass(self)

    def __aiter__(self) -> AsyncIterator[Any]:
        return Pass(self)

    def __len__(self) -> int:
        """The batches in a whole epoch of this shard."""
        return self._order.batches(len(self._source))

    def __bool__(self) -> bool:
        return True  # or `if loader:` would ask an iterable for its length

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _begin(self, new: Pass, stats: Stats) -> Production:
        if self._in_step and self._unfinished is not None:
            raise RuntimeError(
                f"The pass over epoch {self._epoch} did not finish, so this rank's shuffle may be"
                " out of step with the others'. Call set_epoch(n) on every rank first."
            )
        self._source.claim()
        epoch, start = self._next
        production = Production(self._source, self._order, self._maker, epoch, start, stats)
        self._epoch, self._next = epoch, (epoch + 1, 0)
        self._stats = self._unfinished = stats
        self._passes.add(new)
        return production

    def _finish(self, stats: Stats) -> None:
        if self._unfinished is stats:
            self._unfinished = None


def _check_device(device: object) -> Any:
    try:
        return as_device(device)
    except TypeError as error:
        raise TypeError(f"device: {error}") from None


def _check_flag(name: str, value: object) -> bool:
    if type(value).__name__ not in ("bool", "bool_") and as_integer(value) not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {type_name(value)} {quote(value)}")
    return bool(value)


def _check_timeout(timeout: object) -> float | None:
    if timeout is None:
        return None
    if isinstance(timeout, bool) or not isinstance(timeout, Real):
        raise TypeError(f"timeout must be a number of seconds or None, not {quote(timeout)}")
    if not float(timeout) > 0:
        raise ValueError(f"timeout must be above 0, or None to wait for ever, not {timeout}")
    return None if timeout == math.inf else float(timeout)


def _check_shard(shard: object) -> tuple[int, int]:
    if shard is None:
        return 0, 1
    if isinstance(shard, str) and shard == "auto":
        return launcher.rank_and_size()
    if isinstance(shard, str) or not isinstance(shard, Sequence) or len(shard) != 2:
        kind = ValueError if isinstance(shard, Sequence) else TypeError
        raise kind(f"shard must be (index, count), 'auto' or None, not {quote(shard)}")
    index = check_integer("shard's index", shard[0], 0)
    count = check_integer("shard's count", shard[1], 1)
    if index >= count:
        raise ValueError(f"shard's index must be below its count, but shard={quote(shard)}")
    return index, count
