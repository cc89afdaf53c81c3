"""A loader's checked options, and what follows from them: above all, where the user's code runs."""

from __future__ import annotations

import contextvars
import enum
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._arrays.kind import Kind
from .._core.device import Device
from .._errors import type_name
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
        return Where.THREADS if self.is_thread_safe else Where.ONE_THREAD

    @property
    def is_thread_safe(self) -> bool:
        if self.thread_safe is None:
            return all(type(each) is PerWorker for each in self.code)
        return self.thread_safe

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
    def shared_objects(self) -> dict[object, str]:
        """What this loader must not use while another does, by `id`, with names for messages."""
        shared = [] if self.thread_safe else list(code_in(self.source.data))
        for step in () if self.thread_safe else (self.transform, self.collate):
            # Unrelated loaders often use one function, but an object is shared with its state.
            owner = step.__self__ if inspect.ismethod(step) else step
            if type(owner) is not PerWorker and not (owner is None or hasattr(owner, "__name__")):
                shared.append(owner)
        shared = [each for each in shared if type(each) is not PerWorker]
        if self.code and not self.is_thread_safe:
            # The source may be plain, but two iterators over it must not share a function at once.
            shared.append(self.source.data)
        names: dict[object, str] = {id(each): f"a {type_name(each)} object" for each in shared}
        if self.where is Where.INLINE and self.seeds_samples:
            names["random"] = "the global random generators"
        return names

    @functools.cached_property
    def bookmarks(self) -> bool:
        """Whether the source is an iterable that resumes through its own `state_dict`."""
        data, order = own(self.source.data), self.order
        methods = [getattr(data, name, None) for name in ("state_dict", "load_state_dict")]
        if self.source.indexable or not all(map(callable, methods)):
            return False
        if getattr(methods[0], "__qualname__", "") == "Module.state_dict":
            return False  # a PyTorch module's holds its weights, and not a position
        # A shuffle's buffer holds items that were read earlier, and padding repeats the first ones.
        return not order.shuffle and not (order.uneven == "pad" and order.shards > 1)

    @property
    def even_shards(self) -> bool:
        """Whether every rank counts on getting as many batches as the others."""
        if self.sampler is not None:
            return self.sampler.is_sharded
        return self.order.shards > 1 and self.order.uneven != "keep"


def idle_workers(plan: Plan) -> str | None:
    """Why a loader that was asked for several workers will use only one, and the fix."""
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
