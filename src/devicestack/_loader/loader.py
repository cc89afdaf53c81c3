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

from .._checks import check_integer, users_frame
from .._core.thread import read_default
from .._errors import LoaderWarning, type_name
from .._hardware import launcher
from .._typing import DeviceLike, DevicesLike
from . import options, sample, trainers
from .batch.failures import OnError
from .batch.job import Job
from .delivery.passes import Pass, Start
from .delivery.stats import Stats
from .options import Plan, Where, check_flag, check_function
from .order.epochs import setter_for
from .order.indices import Order
from .order.samplers import Sampler
from .order.state import Progress, check_same, from_any_rank, load_state, save_state
from .order.timeline import Timeline
from .per_worker import own
from .randomness import call_at
from .sources.source import Source
from .workers.inline import Inline
from .workers.threads import Threads
from .workers.work import Consumer, Work, Workers

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Batch = TypeVar("Batch", default=Any)
else:
    from typing import TypeVar

    Batch = TypeVar("Batch")
Share = TypeVar("Share")


class _Default(int):
    """A number of workers that nobody has asked for."""


_TWO: int = _Default(2)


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
    processes: bool | str


class DeviceLoader(Generic[Batch]):
    """Load batches in the background, and deliver them in order, already on the device.

    Your code (a dataset, `transform` and `collate`) runs on one thread, in order, unless you pass
    `processes` or `thread_safe`. Lists, arrays and tables load on all workers.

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
    processes : bool or str
        Run your code in `workers` processes, on the CPU, with `random`, `numpy.random` and PyTorch
        seeded for each sample. A string names the start method, such as "spawn".
    thread_safe : bool, optional
        True runs your code on `workers` threads at once. False says that one is meant.
    isolate_random : bool
        Run your code on the consumer's thread, with the draws that `processes` gives.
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
        **others: Unpack[_Options],
    ) -> None: ...
    @overload
    def __init__(
        self, source: Any, *, collate: Callable[[Any], Batch], **others: Unpack[_Options]
    ) -> None: ...
    @overload
    def __init__(
        self,
        source: Any,
        *,
        collate: Callable[[Any], Any] | None = None,
        devices: DevicesLike | None = None,
        convert: Callable[[Any], Any] | None = None,
        **others: Unpack[_Options],
    ) -> None: ...
    def __init__(
        self,
        source: Any,
        *,
        device: DeviceLike = None,
        devices: DevicesLike | None = None,
        batch_size: int | None = None,
        workers: int = _TWO,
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
        processes: bool | str = False,
    ) -> None:
        shuffle = shuffle is not None and check_flag("shuffle", shuffle)  # None is `DataLoader`'s
        drop_last = check_flag("drop_last", drop_last)
        size = 1 if batch_size is None else check_integer("batch_size", batch_size, 1)
        fixed_shard = options.check_shard(shard)
        options.check_combination(
            sampler=sampler is not None,
            batch_sampler=batch_sampler is not None,
            batch_size=batch_size is not None,
            shard=shard is not None,
            several_shards=fixed_shard != (0, 1),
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
            *(fixed_shard or (0, 1)),
            options.check_word("uneven", uneven, ("keep", "pad", "drop")),
            drop_last,
            check_integer("shuffle_buffer", shuffle_buffer, 1),
        )
        read_default()
        targets = options.check_devices(device, devices)
        self._plan = Plan(
            source=Source(source, sampled=indices is not None),
            order=order,
            sampler=indices,
            batched=batch_size is not None or batch_sampler is not None,
            transform=check_function("transform", transform),
            collate=check_function("collate", collate),
            convert=check_function("convert", convert),
            library=options.check_arrays(arrays, targets),
            on_error=options.check_on_error(on_error),
            thread_safe=None if thread_safe is None else check_flag("thread_safe", thread_safe),
            isolate_random=check_flag("isolate_random", isolate_random),
            processes=options.check_processes(processes),
            workers=check_integer("workers", workers, 0),
            prefetch=check_integer("prefetch", prefetch, 1),
            timeout=options.check_wait(timeout),
            devices=targets,
            splits=devices is not None,
            context=contextvars.copy_context(),
        )
        self._source_epochs = setter_for(source)
        self._sampler_epochs = None if indices is None else setter_for(indices.inner)
        self._batch_size = None if batch_size is None else size
        self._shuffled_shards = shuffle and fixed_shard != (0, 1)
        self._is_auto_shard = self._seeks_rank = fixed_shard is None
        self._may_repeat_ranks = shard is None and indices is None
        self._seed_is_fresh = seed is None
        self._checks_draws = seed is not None  # only the first pass does

        self._timeline = Timeline()
        self._passes: weakref.WeakSet[Pass] = weakref.WeakSet()
        self._spare_pools: list[Any] = []  # worker processes' shared memory, between passes
        self._batch_sampler: Callable[[], trainers.BatchSampler | None] | None = None
        self._stats = Stats()
        if type(workers) is not _Default and (problem := options.idle_workers(self._plan)):
            _warn(problem)

    @property
    def epoch(self) -> int:
        """The epoch of the pass that delivered last, or the one that was set or loaded since."""
        return self._timeline.current.epoch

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

    # Trainers read these four, and `trainers` says how they use them.

    prefetch_factor = None

    @functools.cached_property
    def drop_last(self) -> bool:
        """The `drop_last` that was given."""
        return self._plan.order.drop_last

    @trainers.computed
    def batch_sampler(self) -> Any:
        """For trainers, which give it each epoch."""
        given = self._plan.sampler
        batches = given.sampler if given is not None and given.name == "batch_sampler" else None
        new = trainers.BatchSampler(self, batches, self._resume_at)
        self._batch_sampler = weakref.ref(new)
        return new

    @trainers.computed
    def collate_fn(self) -> Any:
        """For Accelerate's `skip_first_batches`. It is not the `collate` that was given."""
        partner = None if self._batch_sampler is None else self._batch_sampler()
        return trainers.refuse_to_collate if partner is None else partner.collate_fn()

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
        upcoming = self._timeline.next_place()
        if self._timeline.restored and epoch == upcoming.epoch and start in (0, upcoming.batch):
            self._timeline.passes_epoch_on = True
            return
        if start and self._source_epochs is None:
            self._check_place(Progress(epoch, start))
        if start and self._seed_is_fresh and self._plan.order.shuffle:
            warnings.warn(
                "This loader has drawn a new seed, so resuming in mid-epoch will repeat some"
                " samples and skip others. Pass the first run's .seed, or use load_state_dict.",
                RuntimeWarning,
                stacklevel=2,
            )
        self._timeline.choose(Progress(epoch, start), restored=False)

    def state_dict(self) -> dict[str, Any]:
        """Where the loader is, counting only the batches that it has delivered.

        Returns
        -------
        dict
            Small and versioned. JSON can hold it, if it can hold an iterable's own `state_dict()`.
        """
        return save_state(self._timeline.current, self.seed, self._settings(), self._sampler_rank())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass deliver exactly the batches that were not yet delivered.

        Parameters
        ----------
        state : dict
            From `state_dict()`, in any process and with any `workers`. Its seed is taken too.
            With `shard="auto"`, any rank's state will do.

        Raises
        ------
        ValueError
            If it is damaged, or from a loader with another length, batch size, shard or order.
            Nothing has changed then. The length of a source that has `set_epoch` may depend on the
            epoch, so it is checked when the pass begins.
        """
        settings = self._settings()
        if self._is_auto_shard:
            state = from_any_rank(state, settings)
        place, seed = load_state(state, settings, self._sampler_rank())
        if self._source_epochs is None:
            self._check_place(place)
        elif not place.batch:
            place.length = None  # it may be the length of the epoch before
        if place.bookmark is not None and not place.bookmark.batch and self._plan.bookmarks:
            self._restore_source(place)
        self._change_order(seed=seed)
        self._timeline.choose(place, restored=True)
        self._seed_is_fresh = False

    def close(self) -> None:
        """End every pass that is under way, and free its workers' memory. A new pass may follow."""
        for each in list(self._passes):
            each.close()
        self._spare_pools.clear()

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
        return self._order().batches(length)

    def __bool__(self) -> bool:
        return True  # or `if loader:` would ask an iterable for its length

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _begin(self, new: Pass, consumer: Consumer, inline: bool = False) -> Start:
        """Take the next epoch, for a pass that is at its first `next()`."""
        timeline = self._timeline
        if timeline.upcoming is None and timeline.newest is not None:
            self._check_in_step(timeline.newest)
        place = timeline.next_place()
        workers = 0 if inline else self._plan.workers
        plan = dataclasses.replace(self._plan, order=self._order(), workers=workers)
        self._warn_of_order(place)
        cursor = plan.first_cursor(place.epoch)
        for setter in (self._source_epochs, self._sampler_epochs):
            if setter is not None and timeline.passes_epoch_on:
                call_at(cursor, setter.set, place.epoch)
        self._check_place(place)
        crew = self._workers_for(Work(plan, place, cursor), consumer)
        self._stats = Stats(
            _workers=workers, _one_reader=not plan.source.indexable, _where=plan.where
        )
        checks_draws = self._checks_draws and bool(plan.code) and not plan.seeds_samples
        timeline.begin(place)
        self._checks_draws = self._seed_is_fresh = False
        self._passes.add(new)
        jobs, end = _jobs(plan, place, cursor)
        return Start(plan, crew, jobs, end, place, self._stats, timeline.deliver_from, checks_draws)

    def _workers_for(self, work: Work, consumer: Consumer) -> Workers:
        if work.plan.where is Where.PROCESSES:
            from .workers.processes.parent import Processes  # only it needs `multiprocessing`

            return Processes(work, consumer, self._spare_pools)
        return (Inline if work.plan.where is Where.INLINE else Threads)(work, consumer)

    def _resume_at(self, batch: int) -> Iterator[Batch]:
        """The next pass, for a trainer that has had `batch` of its batches before."""
        plan = self._plan
        if batch and self._seed_is_fresh and plan.order.shuffle:
            raise ValueError(trainers.CANNOT_RESUME.format("it shuffles and has no seed="))
        # A trainer has not counted the batches that `on_error` omitted, so those must be found.
        start = batch if plan.on_error is None or self._timeline.restored else 0
        self.set_epoch(self._timeline.next_place().epoch, start)
        # Its DataLoader calls a `__getitems__` on this thread, which no worker may then be in.
        inline = plan.where is Where.ONE_THREAD and hasattr(plan.source.data, "__getitems__")
        batches = Pass(plan, functools.partial(self._begin, inline=inline))
        return itertools.islice(batches, batch - start, None)

    def _order(self) -> Order:
        """With `shard="auto"`, the rank is asked anew until `torch.distributed` has given it."""
        if self._seeks_rank:
            found = trainers.distributed_rank()
            shard, shards = found or launcher.rank_and_size()
            self._change_order(shard=shard, shards=shards)
            self._seeks_rank = found is None
        return self._plan.order

    def _change_order(self, **changes: Any) -> None:
        order = dataclasses.replace(self._plan.order, **changes)
        self._plan = dataclasses.replace(self._plan, order=order)

    def _sampler_rank(self) -> int | None:
        return None if self._plan.sampler is None else self._plan.sampler.rank

    def _warn_of_order(self, place: Progress) -> None:
        ranks = trainers.distributed_rank() if self._may_repeat_ranks else None
        if ranks is not None and ranks[1] > 1:
            self._may_repeat_ranks = False
            _warn(
                f"torch.distributed has {ranks[1]} ranks, and this loader has neither a shard nor a"
                " sampler, so every rank reads everything. Pass shard='auto' to divide the samples,"
                " or shard=(0, 1) if this is meant."
            )
        bookmarked = place.bookmark.batch if place.bookmark and self._plan.bookmarks else 0
        if self._plan.source.reshuffles and place.batch > bookmarked:
            _warn(
                "The source shuffles anew in each pass, so resuming it will repeat some samples"
                " and skip others. Use torchdata's StatefulDataLoader, or a DistributedSampler."
            )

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
            _warn(problem)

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
        call_at(cursor, load, copy.deepcopy(place.bookmark.state))
        self._plan.source.unfinished = False
        if self._source_epochs is not None:
            self._source_epochs.accept()

    def _settings(self) -> dict[str, Any]:
        source, order, sampler = self._plan.source, self._order(), self._plan.sampler
        timeline = self._timeline
        waiting = timeline.current.length if timeline.restored else None  # it is still unchecked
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


def _warn(message: str) -> None:
    warnings.warn(message, LoaderWarning, stacklevel=users_frame()[1])


def _jobs(plan: Plan, at: Progress, cursor: sample.Cursor) -> tuple[Iterator[Job], int | None]:
    """A pass's jobs, and the number after the last one's if that is known."""
    if plan.sampler is not None:
        batches = plan.sampler.batches(at.batch, at.checksum, bool(plan.code))
        drawn = iter(lambda: call_at(cursor, next, batches, None), None)
        return (Job(number, *batch) for number, batch in enumerate(drawn, at.batch)), None
    if not plan.source.indexable:
        return map(Job, itertools.count(at.batch)), None
    total = plan.source.length() or 0
    numbered = enumerate(plan.order.indices(total, at.epoch, at.batch), at.batch)
    return itertools.starmap(Job, numbered), plan.order.batches(total)
