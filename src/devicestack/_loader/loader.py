"""`DeviceLoader`: its arguments, its epochs and its passes."""

from __future__ import annotations

import contextvars
import copy
import dataclasses
import functools
import itertools
import os
import warnings
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypedDict, Unpack, overload

from .._checks import check_integer
from .._core.thread import read_default
from .._errors import LoaderWarning, type_name
from .._typing import DeviceLike, DevicesLike
from . import isolation, plan, sample
from .batch import Work
from .epochs import setter_for
from .job import Job
from .order import Order, Sampler
from .passes import Pass, Start
from .per_worker import own
from .plan import OnError, Plan, check_flag, check_function
from .sources import Source
from .state import Progress, check_same, load_state, save_state
from .stats import Stats

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Batch = TypeVar("Batch", default=Any)
else:
    from typing import TypeVar

    Batch = TypeVar("Batch")
Share = TypeVar("Share")


class _Options(TypedDict, total=False):
    """The arguments that do not decide a batch's type."""

    device: DeviceLike
    batch_size: int | None
    workers: int
    prefetch: int
    transform: Callable[[Any], Any] | None
    shuffle: bool | None
    seed: int | None
    shard: tuple[int, int] | Literal["auto"] | None
    uneven: Literal["keep", "pad", "drop"]
    drop_last: bool
    shuffle_buffer: int
    timeout: float | None
    sampler: Iterable[Any] | None
    batch_sampler: Iterable[Iterable[Any]] | None
    arrays: Literal["torch", "jax"] | None
    thread_safe: bool | None
    isolate_random: bool
    on_error: Literal["raise", "skip"] | OnError


class DeviceLoader(Generic[Batch]):
    """Load batches on worker threads, and deliver them in order, already on the device.

    Workers run under the scopes that are open here, and start at the first `next()`. Order and
    content depend on `seed` and the epoch, never on `workers`. A GPU batch is safe on the stream
    that is current at the `next()` that returns it. A typed `collate` gives the batches their type.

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
    arrays : {"torch", "jax"}, optional
        Make every array of numbers that library's.
    thread_safe : bool, optional
        Whether workers may be in the source, `transform` and `collate` at once. By default they
        take turns in one that holds an open file or another handle, or that replaces its own
        attributes, with a `LoaderWarning`.
    isolate_random : bool
        Key draws from `random`, `numpy.random` and PyTorch by the seed, the epoch and the sample.
    on_error : {"raise", "skip"} or callable
        For a sample that cannot be read or transformed. `f(position, error)` skips by returning.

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

    @overload
    def __init__(
        self: DeviceLoader[list[Share]],
        source: Any,
        *,
        collate: Callable[[Any], Share],
        devices: DevicesLike,
        **options: Unpack[_Options],
    ) -> None: ...
    @overload
    def __init__(
        self, source: Any, *, collate: Callable[[Any], Batch], **options: Unpack[_Options]
    ) -> None: ...
    @overload
    def __init__(
        self,
        source: Any,
        *,
        collate: Callable[[Any], Any] | None = None,
        devices: DevicesLike | None = None,
        convert: Callable[[Any], Any] | None = None,
        **options: Unpack[_Options],
    ) -> None: ...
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
        shuffle: bool | None = False,
        seed: int | None = None,
        shard: tuple[int, int] | Literal["auto"] | None = None,
        uneven: Literal["keep", "pad", "drop"] = "keep",
        drop_last: bool = False,
        shuffle_buffer: int = 1024,
        timeout: float | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        convert: Callable[[Any], Any] | None = None,
        arrays: Literal["torch", "jax"] | None = None,
        thread_safe: bool | None = None,
        isolate_random: bool = False,
        on_error: Literal["raise", "skip"] | OnError = "raise",
    ) -> None:
        shuffle = shuffle is not None and check_flag("shuffle", shuffle)  # None is `DataLoader`'s
        drop_last = check_flag("drop_last", drop_last)
        size = 1 if batch_size is None else check_integer("batch_size", batch_size, 1)
        plan.check_combination(
            sampler=sampler is not None,
            batch_sampler=batch_sampler is not None,
            batch_size=batch_size is not None,
            shard=shard is not None,
            seed=seed is not None,
            shuffle=shuffle,
            drop_last=drop_last,
        )
        indices = None
        if sampler is not None:
            indices = Sampler("sampler", sampler, size, drop_last)
        elif batch_sampler is not None:
            indices = Sampler("batch_sampler", batch_sampler, 1, False)
        order = Order(
            size,
            shuffle,
            # A drawn one is small enough for every reader of JSON to keep it exact.
            int.from_bytes(os.urandom(6)) if seed is None else check_integer("seed", seed, 0),
            *plan.check_shard(shard),
            plan.check_word("uneven", uneven, ("keep", "pad", "drop")),
            drop_last,
            check_integer("shuffle_buffer", shuffle_buffer, 1),
        )
        read_default()
        targets = plan.check_devices(device, devices)
        self._plan = Plan(
            source=Source(source, sampled=indices is not None),
            order=order,
            sampler=indices,
            batched=batch_size is not None or batch_sampler is not None,
            transform=check_function("transform", transform),
            collate=check_function("collate", collate),
            convert=check_function("convert", convert),
            library=plan.check_arrays(arrays, targets),
            on_error=plan.check_on_error(on_error),
            thread_safe=None if thread_safe is None else check_flag("thread_safe", thread_safe),
            isolate_random=check_flag("isolate_random", isolate_random),
            workers=check_integer("workers", workers, 0),
            prefetch=check_integer("prefetch", prefetch, 1),
            timeout=plan.check_wait(timeout),
            devices=targets,
            splits=devices is not None,
            context=contextvars.copy_context(),
        )
        self._source_epochs = setter_for(source)
        self._sampler_epochs = None if indices is None else setter_for(indices.inner)
        self._batch_size = None if batch_size is None else size
        self._shuffled_shards = shuffle and shard is not None
        self._seed_is_fresh = seed is None
        self._checks_draws = seed is not None  # only the first pass does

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
        """Where the latest pass spent its time. Printing it says what limits the pass."""
        return self._stats

    # Training scripts read these three from a `DataLoader`. A subclass may still assign them.

    @functools.cached_property
    def dataset(self) -> Any:
        """The source, as it was given."""
        return self._plan.source.data

    @functools.cached_property
    def sampler(self) -> Any:
        """The `sampler` that was given, or None."""
        given = self._plan.sampler
        return given.sampler if given is not None and given.name == "sampler" else None

    @functools.cached_property
    def batch_size(self) -> int | None:
        """The `batch_size` that was given, or None."""
        return self._batch_size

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
        if self._source_epochs is None:
            self._check_place(Progress(epoch, start))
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
            Small and versioned. JSON can hold it, if it can hold an iterable's own `state_dict()`.
        """
        return save_state(self._latest, self.seed, self._settings())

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
            Nothing has changed then. The length of a source that has `set_epoch` may depend on the
            epoch, so it is checked when the pass begins.
        """
        place, seed = load_state(state, self._settings())
        if self._source_epochs is None:
            self._check_place(place)
        elif not place.batch:
            place.length = None  # it may be the length of the epoch before
        if place.bookmark is not None and not place.bookmark.batch and self._plan.bookmarks:
            self._restore_source(place)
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
        if self._plan.sampler is not None:
            return len(self._plan.sampler)
        if (length := self._plan.source.length()) is None:
            kind = type_name(own(self._plan.source.data))
            raise TypeError(f"This loader has no length: its source is a {kind}.")
        return self._plan.order.batches(length)

    def __bool__(self) -> bool:
        return True  # or `if loader:` would ask an iterable for its length

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _begin(self, new: Pass) -> Start:
        """Take the next epoch, for a pass that is at its first `next()`."""
        place = self._latest
        if self._began:
            self._check_in_step(place)
            place = Progress(place.epoch + 1, 0)
        options = self._plan
        cursor = options.first_cursor(place.epoch)
        if options.isolate_random:
            isolation.redirect_while_alive(cursor)  # `work` holds it, and each worker holds that
        for setter in filter(None, (self._source_epochs, self._sampler_epochs)):
            isolation.call_at(cursor, setter.set, place.epoch)
        self._check_place(place)
        work = Work(options, place, cursor)
        self._stats = Stats(
            _workers=options.workers, _one_reader=work.reader is not None, _serial=work.turns.serial
        )
        checks_draws, self._checks_draws = self._checks_draws, False
        self._latest, self._began = place, True
        self._restored = self._seed_is_fresh = False
        self._passes.add(new)
        return Start(work, *_jobs(options, place, cursor), place, self._stats, checks_draws)

    def _check_in_step(self, latest: Progress) -> None:
        if latest.complete:
            return
        problem = (
            f"The pass over epoch {latest.epoch} did not finish, so this rank's shuffle may be out"
            " of step with the others'. Call set_epoch(n) on every rank first."
        )
        if self._shuffled_shards:
            raise RuntimeError(problem)
        setter = self._sampler_epochs
        if setter is not None and self._plan.even_shards and not setter.is_programs():
            warnings.warn(problem, LoaderWarning, stacklevel=5)

    def _check_place(self, place: Progress) -> None:
        source = self._plan.source
        if place.length is not None:
            check_same("length", place.length, source.length())
        if source.indexable and self._plan.sampler is None and place.batch > len(self):
            raise ValueError(f"start={place.batch}, but an epoch has {len(self)} batches.")

    def _restore_source(self, place: Progress) -> None:
        """A state from between two epochs is loaded at once, to come before any `set_epoch`."""
        assert place.bookmark is not None
        self.close()
        cursor = sample.Cursor(self.seed, place.epoch, sample.READ, False)
        load = own(self._plan.source.data).load_state_dict
        isolation.call_at(cursor, load, copy.deepcopy(place.bookmark.state))
        self._plan.source.unfinished = False
        if self._source_epochs is not None:
            self._source_epochs.accept()

    def _settings(self) -> dict[str, Any]:
        source, order, sampler = self._plan.source, self._plan.order, self._plan.sampler
        waiting = self._latest.length if self._restored else None  # it has yet to be checked
        return {
            "length": source.length() if waiting is None else waiting,
            "batch_size": order.batch_size if self._plan.batched else None,
            "shard": [order.shard, order.shards],
            "uneven": order.uneven if order.shards > 1 else None,
            "drop_last": order.drop_last,
            "shuffle": order.shuffle,
            "shuffle_buffer": None
            if source.indexable or not order.shuffle
            else order.shuffle_buffer,
            "sampler": None if sampler is None else sampler.name,
        }


def _jobs(options: Plan, at: Progress, cursor: sample.Cursor) -> tuple[Iterator[Job], int | None]:
    """A pass's jobs, and the number after the last one's if that is known."""
    if options.sampler is not None:
        batches = options.sampler.batches(at.batch, at.checksum, options.isolate_random)
        drawn = iter(lambda: isolation.call_at(cursor, next, batches, None), None)
        return (Job(number, *batch) for number, batch in enumerate(drawn, at.batch)), None
    if not options.source.indexable:
        return map(Job, itertools.count(at.batch)), None
    total = options.source.length() or 0
    numbered = enumerate(options.order.indices(total, at.epoch, at.batch), at.batch)
    return itertools.starmap(Job, numbered), options.order.batches(total)
