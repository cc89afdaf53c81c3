"""`DeviceLoader`: its arguments, its epochs and its passes."""

from __future__ import annotations

import contextvars
import dataclasses
import math
import os
import warnings
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, Generic, Literal, Self

from .._checks import as_integer, check_callable, check_integer
from .._core.choice import as_device, existing
from .._core.thread import read_default
from .._errors import quote, type_name
from .._hardware import launcher
from .._hardware.lists import device_list
from .._typing import DeviceLike, DevicesLike
from . import progress
from .order import Order
from .passes import Pass
from .plan import Plan
from .progress import Progress
from .sampling import Sampling
from .source import EpochSetter, Source
from .stats import Stats

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Batch = TypeVar("Batch", default=Any)
else:
    from typing import TypeVar

    Batch = TypeVar("Batch")


class DeviceLoader(Generic[Batch]):
    """Load batches on worker threads, and deliver them in order, already on the device.

    Workers run under the scopes that are open here, and start at the first `next()`. Order and
    content depend on `seed` and the epoch, never on `workers`. A GPU batch is safe on the stream
    that is current at the `next()` that returns it. `DeviceLoader[T]` yields batches of type `T`.

    Parameters
    ----------
    source
        Anything indexable with a length, a table, a sparse matrix, or any iterable.
    device : DeviceLike, optional
        Fixed here. By default, `get_device()`.
    devices : list of DeviceLike, or str, optional
        In place of `device`: each step is a list of one share for each.
    batch_size : int, optional
        Without it, each item is a batch.
    workers, prefetch : int
        At most `workers * prefetch` batches are in flight. 0 workers run inline.
    transform, collate, convert : callable, optional
        Applied to each item, to each batch's list of items, and to each array on delivery.
    shuffle : bool
    seed : int, optional
        By default one is drawn, which `.seed` reads.
    shard : (int, int) or "auto", optional
        This process's index, and the number of shards.
    uneven : {"keep", "pad", "drop"}
        How to even the shards' lengths.
    drop_last : bool
    shuffle_buffer : int
        How many items of an iterable are mixed at a time.
    timeout : float, optional
        Seconds to wait for one batch.
    sampler, batch_sampler : iterable, optional
        Indices, or lists of them, in place of `shuffle`.

    Raises
    ------
    TypeError, ValueError
        Naming a bad argument, or two that do not combine.
    DeviceUnavailableError
        If a GPU is missing.

    Examples
    --------
    >>> [batch.tolist() for batch in DeviceLoader(range(5), batch_size=2)]
    [[0, 1], [2, 3], [4]]
    """

    __module__ = "devicestack"

    def __init__(
        self,
        source: Any,
        *,
        device: DeviceLike = None,
        devices: DevicesLike | None = None,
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
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        convert: Callable[[Any], Any] | None = None,
    ) -> None:
        for name, function in {
            "transform": transform,
            "collate": collate,
            "convert": convert,
        }.items():
            if function is not None:
                check_callable(name, function)
        if _word(uneven) not in ("keep", "pad", "drop"):
            raise ValueError(f"uneven must be 'keep', 'pad' or 'drop', not {quote(uneven)}")
        if device is not None and devices is not None:
            raise ValueError("Pass device or devices, not both.")
        if _check_flag("drop_last", drop_last) and batch_size is None and batch_sampler is None:
            raise ValueError("drop_last needs batch_size: without it, each item is a whole batch.")
        size = 1 if batch_size is None else check_integer("batch_size", batch_size, 1)
        given = {
            "sampler": sampler is not None,
            "batch_sampler": batch_sampler is not None,
            "shuffle": _check_flag("shuffle", shuffle),
            "shard": shard is not None,
            "batch_size": batch_size is not None,
            "drop_last": bool(drop_last),
        }
        _check_samplers({name for name in given if given[name]})
        sampling = None
        if sampler is not None:
            sampling = Sampling("sampler", sampler, size, bool(drop_last))
        elif batch_sampler is not None:
            sampling = Sampling("batch_sampler", batch_sampler, 1, False)
        self._in_step = bool(shuffle) and shard is not None
        if self._in_step and seed is None:
            raise ValueError("shuffle with shard needs a seed, the same one on every rank.")
        self._seed_is_fresh = seed is None
        order = Order(
            size,
            bool(shuffle),
            # A drawn one is small enough for every reader of JSON to keep it exact.
            int.from_bytes(os.urandom(6)) if seed is None else check_integer("seed", seed, 0),
            *_check_shard(shard),
            _word(uneven),
            bool(drop_last),
            check_integer("shuffle_buffer", shuffle_buffer, 1),
        )
        read_default()
        self._plan = Plan(
            source=Source(source, sampled=sampling is not None),
            order=order,
            sampling=sampling,
            batched=batch_size is not None or batch_sampler is not None,
            transform=transform,
            collate=collate,
            convert=convert,
            workers=check_integer("workers", workers, 0),
            prefetch=check_integer("prefetch", prefetch, 1),
            timeout=_check_timeout(timeout),
            devices=[existing(_check_device(device))] if devices is None else device_list(devices),
            splits=devices is not None,
            context=contextvars.copy_context(),
        )
        # PyTorch's BatchSampler does not pass the epoch on to the sampler inside it.
        outer = batch_sampler if sampler is None else sampler
        told = source, outer if hasattr(outer, "set_epoch") else getattr(outer, "sampler", None)
        self._setters = [EpochSetter(each) for each in told]

        self._latest = Progress(0, 0)  # of the latest pass, or where the next will start
        self._began = self._restored = False  # whether a pass has used it; where it came from
        self._passes: weakref.WeakSet[Pass] = weakref.WeakSet()
        self._stats = Stats()

    @property
    def epoch(self) -> int:
        """The epoch of the latest pass, or the one that has been set or loaded since."""
        return self._latest.epoch

    @property
    def seed(self) -> int:
        """The seed: given, drawn, or loaded with a state."""
        return self._plan.order.seed

    @property
    def stats(self) -> Stats:
        """The latest pass's `batches`, and its seconds `waiting`, `loading` and `copying`."""
        return self._stats

    def set_epoch(self, n: int, start: int = 0) -> None:
        """Choose the next pass.

        Parameters
        ----------
        n : int
            Its epoch. Naming the epoch of a state that was just loaded keeps that state's place.
        start : int
            The batch at which it begins.

        Raises
        ------
        ValueError
            If `start` is past the end of an epoch.
        """
        epoch, start = check_integer("n", n, 0), check_integer("start", start, 0)
        if self._restored and epoch == self.epoch and start in (0, self._latest.batch):
            return
        self._check_start(start)
        if start and self._seed_is_fresh and self._plan.order.shuffle:
            warnings.warn(
                "This loader has drawn a new seed, so resuming in mid-epoch will repeat some"
                " samples and skip others. Pass the first run's .seed, or use load_state_dict.",
                RuntimeWarning,
                stacklevel=2,
            )
        self._latest, self._began, self._restored = Progress(epoch, start), False, False

    def state_dict(self) -> dict[str, Any]:
        """Where the loader is, counting only the batches that it has delivered.

        Returns
        -------
        dict
            Small and versioned. JSON can hold it.
        """
        return progress.save(self._latest, self.seed, self._settings())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass deliver exactly the batches that were not yet delivered.

        Parameters
        ----------
        state : dict
            From `state_dict()`, in any process and with any `workers`. Its seed is taken too.

        Raises
        ------
        ValueError
            If it is damaged, or from a loader with another length, batch size, shard or order.
            Nothing has changed then.
        """
        place, seed = progress.load(state, self._settings())
        self._check_start(place.batch)
        order = dataclasses.replace(self._plan.order, seed=seed)
        self._plan = dataclasses.replace(self._plan, order=order)
        self._latest, self._began, self._restored = place, False, True
        self._seed_is_fresh = False

    def close(self) -> None:
        """End every pass that is under way, with its threads. A new pass may follow."""
        for each in list(self._passes):
            each.close()

    def __iter__(self) -> Iterator[Batch]:
        return Pass(self._plan, self._begin)

    def __aiter__(self) -> AsyncIterator[Batch]:
        return Pass(self._plan, self._begin)

    def __len__(self) -> int:
        """The batches in a whole epoch of this shard."""
        plan = self._plan
        if plan.sampling is not None:
            return len(plan.sampling)
        if (length := plan.source.length()) is None:
            kind = type_name(plan.source.data)
            raise TypeError(f"This loader has no length: its source is a {kind}.")
        return plan.order.batches(length)

    def __bool__(self) -> bool:
        return True  # or `if loader:` would ask an iterable for its length

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _begin(self, new: Pass) -> tuple[Plan, Progress, Stats]:
        latest = self._latest
        if self._in_step and self._began and not latest.complete:
            raise RuntimeError(
                f"The pass over epoch {latest.epoch} did not finish, so this rank's shuffle may be"
                " out of step with the others'. Call set_epoch(n) on every rank first."
            )
        place = Progress(latest.epoch + 1, 0) if self._began else latest
        for setter in self._setters:
            setter.set(place.epoch)
        self._latest, self._began, self._stats = place, True, Stats()
        self._restored = self._seed_is_fresh = False
        self._passes.add(new)
        return self._plan, place, self._stats

    def _check_start(self, start: int) -> None:
        if self._plan.source.indexable and self._plan.sampling is None and start > len(self):
            raise ValueError(f"start={start}, but an epoch has {len(self)} batches.")

    def _settings(self) -> dict[str, Any]:
        plan, order = self._plan, self._plan.order
        buffered = order.shuffle and not plan.source.indexable
        return {
            "length": plan.source.length(),
            "batch_size": order.batch_size if plan.batched else None,
            "shard": [order.shard, order.shards],
            "uneven": order.uneven if order.shards > 1 else None,
            "drop_last": order.drop_last,
            "shuffle": order.shuffle,
            "shuffle_buffer": order.shuffle_buffer if buffered else None,
            "sampler": None if plan.sampling is None else plan.sampling.name,
        }


def _word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _check_samplers(given: set[str]) -> None:
    reasons = {
        "shuffle": "it sets the order itself",
        "shard": "ranks could draw different orders. Use a sampler that shards by itself",
    }
    for name, others in (
        ("sampler", ()),
        ("batch_sampler", ("sampler", "batch_size", "drop_last")),
    ):
        for other in (*reasons, *others):
            if {name, other} <= given:
                reason = reasons.get(other, "it makes the batches itself")
                raise ValueError(f"{name} does not combine with {other}: {reason}.")


def _check_device(device: DeviceLike) -> Any:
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
    if isinstance(shard, str) and _word(shard) == "auto":
        return launcher.rank_and_size()
    if isinstance(shard, str) or not isinstance(shard, Sequence) or len(shard) != 2:
        kind = ValueError if isinstance(shard, Sequence) else TypeError
        raise kind(f"shard must be (index, count), 'auto' or None, not {quote(shard)}")
    index = check_integer("shard's index", shard[0], 0)
    count = check_integer("shard's count", shard[1], 1)
    if index >= count:
        raise ValueError(f"shard's index must be below its count, but shard={quote(shard)}")
    return index, count
