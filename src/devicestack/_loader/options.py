"""A loader's options, checked."""

from __future__ import annotations

import contextvars
import enum
import functools
import inspect
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .._arrays.kind import Kind
from .._arrays.kinds import of_library
from .._checks import as_integer, check_callable, check_integer, check_timeout
from .._core.choice import as_device, existing
from .._core.device import Device
from .._errors import quote, type_name
from .._hardware.lists import device_list
from . import sample
from .batch.failures import OnError
from .order.indices import Order
from .order.samplers import Sampler
from .per_worker import PerWorker, own
from .sources.source import Source, code_in


class Where(enum.Enum):
    """Where the user's code runs."""

    INLINE = enum.auto()
    ONE_THREAD = enum.auto()
    THREADS = enum.auto()
    PROCESSES = enum.auto()


@dataclass(frozen=True)
class Plan:
    source: Source
    order: Order
    sampler: Sampler | None  # replaces `order`, except for its seed
    batched: bool
    transform: Callable[[Any], Any] | None
    collate: Callable[[Any], Any] | None
    convert: Callable[[Any], Any] | None
    library: Kind | None  # what `arrays=` names
    on_error: OnError | None  # None raises
    thread_safe: bool | None
    isolate_random: bool
    processes: bool | str  # a string is the start method
    devices: list[Device]
    splits: bool  # each step is a list, with one share for each device
    context: contextvars.Context
    workers: int
    prefetch: int
    timeout: float | None

    @functools.cached_property
    def gpus(self) -> list[Device]:
        return [device for device in self.devices if device.id >= 0]

    @functools.cached_property
    def only_gpus(self) -> bool:
        return self.gpus == self.devices

    @functools.cached_property
    def code(self) -> list[Any]:
        """The user's code: a transform, a collate, and what is not plain in the source."""
        functions = [each for each in (self.transform, self.collate) if each is not None]
        return [*code_in(self.source.data), *functions]

    @functools.cached_property
    def where(self) -> Where:
        if self.workers and self.processes:
            return Where.PROCESSES
        if not self.workers or self.isolate_random:
            return Where.INLINE
        is_safe = self.thread_safe
        if is_safe is None:
            is_safe = all(type(each) is PerWorker for each in self.code)
        return Where.THREADS if is_safe else Where.ONE_THREAD

    @property
    def seeds_samples(self) -> bool:
        """Whether the global generators are seeded for each sample."""
        return self.isolate_random or bool(self.processes)

    @property
    def start_method(self) -> str | None:
        """How the worker processes start. None if there are none."""
        if self.where is not Where.PROCESSES:
            return None
        import multiprocessing

        method = self.processes
        return method if isinstance(method, str) else multiprocessing.get_start_method()

    @functools.cached_property
    def turn_keys(self) -> frozenset[object]:
        """What this loader must not use while another does. `workers.turns` keeps them apart."""
        shared = [] if self.thread_safe else list(code_in(self.source.data))
        for step in () if self.thread_safe else (self.transform, self.collate):
            # Unrelated loaders often use one function, but an object is shared with its state.
            owner = step.__self__ if inspect.ismethod(step) else step
            if type(owner) is not PerWorker and not (owner is None or hasattr(owner, "__name__")):
                shared.append(owner)
        keys: set[object] = {id(each) for each in shared if type(each) is not PerWorker}
        if self.where is Where.INLINE and self.seeds_samples:
            keys.add("the global generators")
        return frozenset(keys)

    @functools.cached_property
    def bookmarks(self) -> bool:
        """Whether the source is an iterable that resumes through its own `state_dict`."""
        data, order = own(self.source.data), self.order
        methods = [getattr(data, name, None) for name in ("state_dict", "load_state_dict")]
        if self.source.indexable or not all(map(callable, methods)):
            return False
        if getattr(methods[0], "__qualname__", "") == "Module.state_dict":
            return False  # a PyTorch module's holds its weights, and not its place
        # A shuffle's buffer holds items that were read earlier, and padding repeats the first ones.
        return not order.shuffle and not (order.uneven == "pad" and order.shards > 1)

    @property
    def even_shards(self) -> bool:
        """Whether every rank counts on getting as many batches as the others."""
        if self.sampler is not None:
            return self.sampler.is_sharded
        return self.order.shards > 1 and self.order.uneven != "keep"

    def first_cursor(self, epoch: int) -> sample.Cursor:
        """A new pass's. It may begin inside another loader's source or transform."""
        cursor = sample.Cursor(self.order.seed, epoch, sample.SAMPLER, self.isolate_random)
        outer = sample.cursor.get()
        cursor.passes = (*(outer.passes if outer else ()), object())
        return cursor


def check_word(name: str, value: Any, valid: tuple[str, ...], other: str = "") -> str:
    word = value.strip().lower() if isinstance(value, str) else None
    if word not in valid:
        choices = [*map(repr, valid), *filter(None, [other])]
        listed = f"{', '.join(choices[:-1])} or {choices[-1]}"
        raise ValueError(f"{name} must be {listed}, not {quote(value)}")
    return word


def check_flag(name: str, value: object) -> bool:
    if type(value).__name__ not in ("bool", "bool_") and as_integer(value) not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {type_name(value)} {quote(value)}")
    return bool(value)


def check_function(name: str, function: Any) -> Any:
    if function is not None:
        check_callable(name, function)
    return function


def check_devices(device: Any, devices: Any) -> list[Device]:
    if device is not None and devices is not None:
        raise ValueError("Pass device or devices, not both.")
    if devices is not None:
        return device_list(devices)
    try:
        return [existing(as_device(device))]
    except TypeError as error:
        raise TypeError(f"device: {error}") from None


def check_arrays(arrays: object, devices: list[Device]) -> Kind | None:
    if arrays is None:
        return None
    library = of_library(check_word("arrays", arrays, ("torch", "jax"), "None"))
    for device in devices:
        library.check(device)
    return library


def check_on_error(on_error: Any) -> OnError | None:
    if callable(on_error):
        return on_error  # type: ignore[no-any-return]
    word = check_word("on_error", on_error, ("raise", "skip"), "a function f(position, error)")
    return _log if word == "skip" else None


def _log(position: Any, error: Exception) -> None:
    logger = logging.getLogger("devicestack.loader")
    logger.warning("Skipped sample %s: %s: %s", position, type(error).__name__, error)


def check_combination(**given: object) -> None:
    """Each argument is true if that option was given."""
    if given["drop_last"] and not (given["batch_size"] or given["batch_sampler"]):
        raise ValueError("drop_last needs batch_size: without it, each item is a whole batch.")
    reasons = {
        "shuffle": "it sets the order itself",
        "shard": "ranks could draw different orders. Use a sampler that shards by itself",
    }
    batching = dict.fromkeys(("sampler", "batch_size", "drop_last"), "it makes the batches itself")
    for name, others in (("sampler", reasons), ("batch_sampler", reasons | batching)):
        for other, reason in others.items():
            if given[name] and given[other]:
                raise ValueError(f"{name} does not combine with {other}: {reason}.")
    if given["shuffle"] and given["several_shards"] and not given["seed"]:
        raise ValueError("shuffle with shard needs a seed, the same one on every rank.")


def check_wait(timeout: object) -> float | None:
    if (seconds := check_timeout(timeout)) == 0:  # which is "for ever" to `DataLoader`
        raise ValueError("timeout must be above 0, or None to wait for ever, not 0")
    return seconds


def check_processes(processes: object) -> bool | str:
    if isinstance(processes, str):
        import multiprocessing

        methods = tuple(multiprocessing.get_all_start_methods())
        return check_word("processes", processes, methods, "True")
    if (as_integer(processes) or 0) > 1:
        raise TypeError(
            f"processes must be True, False or a start method, not {processes}. To have that many,"
            f" pass processes=True, workers={processes}."
        )
    return check_flag("processes", processes)


def check_shard(shard: object) -> tuple[int, int] | None:
    """None stands for "auto"."""
    if shard is None:
        return 0, 1
    if isinstance(shard, str) and shard.strip().lower() == "auto":
        return None
    if isinstance(shard, str) or not isinstance(shard, Sequence) or len(shard) != 2:
        kind = ValueError if isinstance(shard, Sequence) else TypeError
        raise kind(f"shard must be (index, count), 'auto' or None, not {quote(shard)}")
    index = check_integer("shard's index", shard[0], 0)
    count = check_integer("shard's count", shard[1], 1)
    if index >= count:
        raise ValueError(f"shard's index must be below its count, but shard={quote(shard)}")
    return index, count


def idle_workers(plan: Plan) -> str | None:
    """Why a loader that was asked for several workers will use only one, and the cure."""
    if plan.where is Where.INLINE and plan.workers > 1:
        return (
            f"workers={plan.workers} has no effect, because isolate_random=True runs your code on"
            " the consumer's thread. For the same draws in parallel, pass processes=True. For"
            " threads, pass thread_safe=True in its place, and draw from devicestack.sample_rng()."
        )
    if plan.where is Where.ONE_THREAD and plan.workers > 1 and plan.thread_safe is None:
        return (
            f"workers={plan.workers} was asked for, but your source, transform and collate run on"
            " one thread, because sharing them may not be safe. To load in parallel, pass"
            " processes=True, or thread_safe=True if several threads may be in them at once."
        )
    return None
