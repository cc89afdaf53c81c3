"""What every kind of worker has in common: the steps of a job, and the consumer that they serve."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any, Protocol

from ... import _backends
from ..._arrays.find_kind import kind_of
from ..._core.device import DummyDevice
from ..._core.handoff import Handoff, finish
from .. import sample
from ..batch.collate import Leaves
from ..batch.failures import add_note
from ..batch.job import BatchJob
from ..batch.making import BatchMaker, Recipe
from ..delivery.pinning import PinnedArrays, pin
from ..latch import Latch
from ..order.progress import Progress
from ..per_worker import epoch_calls
from ..plan import Plan, Where
from ..randomness import call_at
from ..sources.iterables import Reader
from ..sources.snapshots import snapshot
from . import calls, turns


class Workers(Protocol):
    """Takes jobs in order, and sets each one when it has its batch or its error."""

    ahead: int  # how many jobs to give them before their batches are asked for

    def start(self) -> None: ...

    def submit(self, job: BatchJob) -> None: ...

    def stop(self) -> None:
        """End the workers, however far `start` came. Any thread may call it, and again."""


class Consumer:
    """What workers take over from the thread that begins a pass."""

    def __init__(self, plan: Plan) -> None:
        # Workers bind a GPU that the user named, and follow what the consumer has queued.
        self.handoff = Handoff(plan.context, beside=True)
        self._has_gpu = bool(plan.gpus) or self.handoff.gpu is not None
        self.handoff.gpu = plan.gpus[0].id if plan.gpus else None
        # PyTorch keeps `no_grad` for each thread.
        torch = sys.modules.get("torch")
        self.no_grad = torch is not None and not torch.is_grad_enabled()

    def lend_to(self, serve: Callable[[], None]) -> None:
        """Run `serve`, on one of the loader's own threads, as the consumer would."""

        def in_modes() -> None:
            calls.current.set(None)  # this thread runs beside any call that made the loader
            with contextlib.ExitStack() as modes:
                if self.no_grad:
                    modes.enter_context(sys.modules["torch"].no_grad())
                if self._has_gpu:  # the program may capture a graph while this thread runs ahead
                    modes.enter_context(_backends.active.memory().beside_captures())
                serve()

        self.handoff.run(in_modes)


class Pipeline:
    """What one pass's workers share. They never hold the pass, so that dropping it stops them."""

    def __init__(self, plan: Plan, at: Progress, cursor: sample.Cursor) -> None:
        self.plan, self.stopped = plan, Latch()
        self.cursor = cursor = cursor.sibling(sample.LOAD)
        cursor.epoch_calls = epoch_calls()  # they include this pass's `set_epoch`
        self.reader = None if plan.source.indexable else Reader(plan, at, cursor, self.stopped)
        cursor.isolated = plan.seeds_samples
        data = plan.source.data if plan.source.indexable else None
        shares, skips = len(plan.devices), plan.on_error is not None
        self.recipe = Recipe(data, plan.transform, plan.collate, plan.batched, shares, skips)
        if plan.where is not Where.PROCESSES:
            self._maker = BatchMaker(self.recipe, cursor, self.stopped)
        # A thread runs on while its batch waits. Unless the default collate has stacked that batch,
        # it may lie in a buffer that the user's code is about to refill.
        runs_on = plan.where in (Where.ONE_THREAD, Where.THREADS) and not plan.thread_safe
        is_stacked = plan.batched and plan.collate is None
        is_a_snapshot = self.reader is not None and plan.transform is None and plan.collate is None
        self._copies_batches = runs_on and bool(plan.code) and not (is_stacked or is_a_snapshot)

    def in_turn(self, function: Callable[..., Any], job: Any) -> Any:
        """Call `function(job)` once no other loader is in this one's code, and no fork is due."""
        if not (self.plan.code or self.plan.shared_objects):
            return function(job)
        return turns.in_turn(self.plan.shared_objects, self.stopped, function, job)

    def read(self, job: BatchJob) -> bool:
        """Give the job its items from an iterable. False at the end. Call it for jobs in order."""
        assert self.reader is not None
        began = perf_counter()
        group = call_at(self.reader.cursor, self.reader.batch, job.number)
        job.bookmark = self.reader.bookmark
        if group is not None:
            job.samples = [position for position, _ in group]
            job.items = [item for _, item in group]
        job.reading = perf_counter() - began
        return group is not None

    def close_reader(self) -> None:
        if self.reader is not None:
            call_at(self.reader.cursor, self.reader.close)

    def load(self, job: BatchJob) -> None:
        """Give the job its shares."""
        try:
            if self.plan.gpus:  # every array is then stacked straight into pinned memory
                pinned = PinnedArrays()
                self.pin(job, self._maker.make(job, pinned.allocate, None), pinned)
            else:
                self.pin(job, self._maker.make(job, None, self.plan.library), None)
        finally:
            self.drop_items(job)

    def pin(self, job: BatchJob, parts: list[Leaves], pinned: PinnedArrays | None) -> None:
        """Make each device's part ready for delivery."""
        plan, began, shares = self.plan, perf_counter(), []
        try:
            for device, (leaves, shape) in zip(plan.devices, parts, strict=False):
                if self._copies_batches:
                    leaves = list(map(self._own_copy, leaves))
                shares.append(pin(plan, device, (leaves, shape), pinned))
        except Exception as error:
            add_note(error, "collating", job.samples, self.cursor.epoch)
            raise
        job.shares = shares
        job.collating += perf_counter() - began

    def drop_items(self, job: BatchJob) -> None:
        if self.reader is not None:
            # Dropping the items frees their memory for the reader's stream, not for this one.
            for gpu in self.reader.gpus.copy():
                finish(gpu)
            job.items = None

    def _own_copy(self, leaf: Any) -> Any:
        kind = kind_of(leaf)
        if self.plan.only_gpus and kind is not None and kind.locate(leaf) is DummyDevice:
            return leaf  # pinning copies it
        return snapshot(leaf, set())
