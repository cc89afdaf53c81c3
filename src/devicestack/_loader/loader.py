"""`DeviceLoader`, the public class. It checks its arguments, and sets up each epoch."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import itertools
import os
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypedDict, Unpack, overload

from .._argument_types import DeviceLike, DevicesLike
from .._checks import check_integer
from .._core.thread import read_default
from . import options, trainers
from .batch.failures import OnError
from .delivery.iterator import EpochIterator, Start
from .delivery.stats import Stats
from .options import check_flag, check_function
from .order.indices import Order
from .order.samplers import Sampler
from .order.schedule import Schedule, jobs_of
from .other_arguments import FOR_DEVICELOADER, explaining
from .plan import Plan, Where, idle_workers
from .sources.source import Source
from .warning import warn_caller
from .workers.inline import Inline
from .workers.pipeline import Consumer, Pipeline, Workers
from .workers.threads import Threads

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Batch = TypeVar("Batch", default=Any)
else:
    from typing import TypeVar

    Batch = TypeVar("Batch")
Part = TypeVar("Part")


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
    that is current at the `next()` that returns it. A `next()` waits while more than six copies to
    a GPU are unfinished. A typed `collate` gives the batches their type.

    The default collate stacks arrays and numbers, and lists all else, a `range`, a `deque` and a
    `bytearray` too. Dtypes that differ are promoted, so `float32` and a Python float give
    `float64`. Arrays that would be rounded are an error, and integers that fit no dtype stay a
    list. A batch of your own class needs `__to_device__` or `.to` to reach a GPU.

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
        Applied to each item, to each batch's list of items, and to each array on delivery. What
        `convert=torch.from_dlpack` gives is safe on PyTorch's default stream only.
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
        Make every array of numbers that library's. Without it, the tensors of a `collate` stay
        tensors on the CPU, and become CuPy's arrays on a GPU.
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
        self: DeviceLoader[list[Part]],
        source: Any,
        *,
        collate: Callable[[Any], Part],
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
    @explaining(FOR_DEVICELOADER)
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
        plan = Plan(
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
        self._schedule = Schedule(
            plan,
            has_seed=seed is not None,
            has_shard=shard is not None,
            auto_shard=fixed_shard is None,
        )
        self._batch_size = None if batch_size is None else size
        self._checks_draws = seed is not None  # only the first epoch does
        self._iterators: weakref.WeakSet[EpochIterator] = weakref.WeakSet()
        self._batch_sampler: Callable[[], trainers.BatchSampler | None] | None = None
        self._stats = Stats()
        if type(workers) is not _Default and (problem := idle_workers(plan)):
            warn_caller(problem)

    @property
    def epoch(self) -> int:
        """The epoch of the latest batch, or the epoch that was set or loaded since."""
        return self._schedule.current.epoch

    @property
    def seed(self) -> int:
        """The seed: given, drawn, or loaded with a state."""
        return self._plan.order.seed

    @property
    def stats(self) -> Stats:
        """Where the latest epoch spent its time. Printing it says what limits the epoch."""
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
        """What a trainer looks for, to give the loader each epoch."""
        given = self._plan.sampler
        batches = given.sampler if given is not None and given.name == "batch_sampler" else None
        new = trainers.BatchSampler(self, batches, self._resume_at)
        self._batch_sampler = weakref.ref(new)
        return new

    @trainers.computed
    def collate_fn(self) -> Any:
        """What Accelerate's `skip_first_batches` calls. It is not the loader's `collate`."""
        partner = None if self._batch_sampler is None else self._batch_sampler()
        return trainers.refuse_to_collate if partner is None else partner.collate_fn()

    def set_epoch(self, n: int, start: int = 0) -> None:
        """Choose the epoch of the next iteration.

        Parameters
        ----------
        n : int
            Naming the epoch of a state that was just loaded keeps that state's position.
        start : int
            The batch to begin with. A shuffled loader then needs the first run's `seed`, and
            warns if it has drawn its own.

        Raises
        ------
        ValueError
            If `start` is past the end of an epoch.
        """
        self._schedule.set_epoch(check_integer("n", n, 0), check_integer("start", start, 0))

    def state_dict(self) -> dict[str, Any]:
        """Where the loader is, counting only the batches that it has delivered.

        Returns
        -------
        dict
            Small and versioned. JSON can hold it, if it can hold an iterable's own `state_dict()`.
        """
        return self._schedule.save()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration deliver exactly the batches that were not yet delivered.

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
            epoch, so it is checked when the epoch begins.
        """
        position, seed = self._schedule.check_state(state)
        if self._schedule.rewinds_source(position):
            self.close()  # no iterator may be reading the source meanwhile
        self._schedule.restore(position, seed)

    def close(self) -> None:
        """End every iteration that is under way, and its workers. A new one may follow."""
        for each in list(self._iterators):
            each.close()

    def __iter__(self) -> Iterator[Batch]:
        return EpochIterator(self._plan, self._begin)

    def __aiter__(self) -> AsyncIterator[Batch]:
        return EpochIterator(self._plan, self._begin)

    def __len__(self) -> int:
        """The batches in a whole epoch of this shard."""
        return self._schedule.length()

    def __bool__(self) -> bool:
        return True  # or `if loader:` would ask an iterable for its length

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _plan(self) -> Plan:
        return self._schedule.plan

    def _begin(self, new: EpochIterator, consumer: Consumer, inline: bool = False) -> Start:
        """Take the next epoch, for an iterator that is at its first `next()`."""
        position, cursor = self._schedule.begin()
        plan = dataclasses.replace(self._plan, workers=0 if inline else self._plan.workers)
        workers = self._workers_for(Pipeline(plan, position, cursor), consumer)
        self._stats = Stats(
            _workers=plan.workers, _one_reader=not plan.source.indexable, _where=plan.where
        )
        checks_draws = self._checks_draws and bool(plan.code) and not plan.seeds_samples
        self._checks_draws = False
        self._iterators.add(new)
        jobs, end = jobs_of(plan, position, cursor)
        on_delivery = self._schedule.note_delivery
        return Start(plan, workers, jobs, end, position, self._stats, on_delivery, checks_draws)

    def _workers_for(self, pipeline: Pipeline, consumer: Consumer) -> Workers:
        if pipeline.plan.where is Where.PROCESSES:
            from .workers.processes.parent import Processes  # only it needs `multiprocessing`

            return Processes(pipeline, consumer)
        return (Inline if pipeline.plan.where is Where.INLINE else Threads)(pipeline, consumer)

    def _resume_at(self, batch: int) -> Iterator[Batch]:
        """The next epoch, for a trainer that has had `batch` of its batches before."""
        plan, schedule = self._plan, self._schedule
        if batch and schedule.seed_is_fresh and plan.order.shuffle:
            raise ValueError(trainers.CANNOT_RESUME.format("it shuffles and has no seed="))
        # A trainer has not counted the batches that `on_error` omitted, so those must be found.
        start = batch if plan.on_error is None or schedule.restored else 0
        self.set_epoch(schedule.next_position().epoch, start)
        # Its DataLoader calls a `__getitems__` on this thread, which no worker may then be in.
        inline = plan.where is Where.ONE_THREAD and hasattr(plan.source.data, "__getitems__")
        batches = EpochIterator(plan, functools.partial(self._begin, inline=inline))
        return itertools.islice(batches, batch - start, None)
