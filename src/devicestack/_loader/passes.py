"""One pass, as the consumer sees it: batches in order, from a bounded window of jobs."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
from collections import deque
from collections.abc import Iterator
from time import perf_counter
from typing import TYPE_CHECKING, Any

from .._core.carry import Handoff
from .._core.entry import run_under
from .._core.stack import variable, wanted
from .._data.tree import rebuild
from . import waiting
from .production import Production
from .staging import Staged
from .stats import Stats
from .workers import Job, Stage, Workers

if TYPE_CHECKING:
    from .loader import DeviceLoader

_COPIES_AHEAD = 2
_END = object()


class Pass:
    """An iterator, sync and async. It does nothing until its first `next`."""

    def __init__(self, loader: DeviceLoader) -> None:
        self._loader = loader
        self._production: Production | None = None
        self._workers: Workers | None = None
        self._window: deque[Job] = deque()
        self._staged: dict[int, Staged] = {}
        self._closed = False
        self._stats = Stats()
        self._jobs: Iterator[Job] = iter(())
        self._end: int | None = None

    def __iter__(self) -> Pass:
        return self

    def __aiter__(self) -> Pass:
        return self

    def __next__(self) -> Any:
        try:
            job = self._head()
            if job is not None and not job.finished:
                began = perf_counter()
                waiting.block(job, self._loader._timeout)
                self._stats.waiting += perf_counter() - began
            batch = self._take(job)
        except BaseException:
            self.close()
            raise
        if batch is _END:
            raise StopIteration
        return batch

    async def __anext__(self) -> Any:
        try:
            job = self._head()
            if job is not None:
                began = perf_counter()
                await waiting.suspend(job, self._loader._timeout)
                self._stats.waiting += perf_counter() - began
            batch = self._take(job)
        except (Exception, KeyboardInterrupt):  # after a cancellation the batch is still there
            self.close()
            raise
        if batch is _END:
            raise StopAsyncIteration
        return batch

    def close(self) -> None:
        """End the pass, and its threads."""
        self._closed = True
        workers, self._workers = self._workers, None
        window, self._window = self._window, deque()
        if workers is not None:
            workers.stop()
        for job in list(window):
            job.finish()  # wakes a consumer that waits in another thread
        self._production = None
        self._staged.clear()

    __del__ = close

    def _head(self) -> Job | None:
        """The job whose batch comes next."""
        if self._closed:
            return None
        if self._production is None:
            self._begin()
        production = self._production
        if production is not None and not self._window and not self._loader._workers:
            self._window.extend(itertools.islice(production.jobs, 1))
            if self._window:
                self._run_inline(production, self._window[0])
        window, workers = self._window, self._workers
        if window and not window[0].finished and workers is not None and workers.inherited():
            raise RuntimeError("This pass began before a fork. Start a new one in the child.")
        return window[0] if window else None

    def _begin(self) -> None:
        loader = self._loader
        self._production = production = loader._begin(self, self._stats)
        self._jobs, self._end = production.jobs, production.end
        if not loader._workers:
            self._context = loader._context.copy()
            return
        first = loading = Stage("loader", loader._workers, production.load)
        self._workers = Workers(production.stopped)
        setup = _worker_setup(loader)
        self._workers.start(loading, loader._context, setup)
        if production.reads:
            # One thread reads an iterable, which may hold a lock or a connection between items.
            def read(job: Job) -> bool:
                if found := production.read(job):
                    loading.queue.put(job)
                return found

            first = Stage("reader", 1, read)
            self._workers.start(first, loader._context, setup)
        self._submit = first.queue.put
        for job in itertools.islice(self._jobs, loader._workers * loader._prefetch):
            self._window.append(job)
            self._submit(job)

    def _run_inline(self, production: Production, job: Job) -> None:
        def work() -> None:
            if not production.reads or production.read(job):
                production.load(job)

        began = perf_counter()
        try:
            _run_like_a_worker(self._context, self._loader._gpus, work)
        except StopIteration as error:
            job.error = error
        job.finish()
        self._stats.waiting += perf_counter() - began

    def _take(self, job: Job | None) -> Any:
        loader, window = self._loader, self._window
        if self._closed:
            return _END
        if job is not None and not job.finished:
            raise TimeoutError(
                f"DeviceLoader waited {loader._timeout} s for batch {job.number} of epoch"
                f" {loader.epoch}{_samples(job)}. Look for a stuck source, or raise timeout=."
            )
        if job is not None and job.error is not None:
            error, job.error = job.error, None
            try:
                if isinstance(error, (StopIteration, StopAsyncIteration)):
                    raise RuntimeError(
                        f"Loading batch {job.number} raised {type(error).__name__}, which would"
                        " have ended the pass early."
                    ) from error
                raise error
            finally:
                del error  # it would form a cycle with this frame
        if job is None or job.result is None:
            loader._finish(self._stats)
            self.close()
            return _END

        results = self._stage_and_deliver(job)
        window.popleft()
        self._stats.batches += 1
        if loader._workers and (following := next(self._jobs, None)) is not None:
            window.append(following)
            self._submit(following)
        if job.number + 1 == self._end:
            loader._finish(self._stats)
            self.close()
        return results if loader._splits else results[0]

    def _stage_and_deliver(self, job: Job) -> list[Any]:
        if not self._loader._gpus:
            return [rebuild(part.shape, part.leaves) for part in job.result]
        began = perf_counter()
        staged = self._staged
        current = staged.pop(job.number, None) or Staged(job.result)
        current.start()
        for ahead in itertools.islice(self._window, 1, 1 + _COPIES_AHEAD):
            if not ahead.finished or ahead.result is None:
                break
            if ahead.number not in staged:
                with contextlib.suppress(MemoryError):  # it is tried again, and raised, in its turn
                    staged.setdefault(ahead.number, Staged(ahead.result)).start()
        results = current.deliver()
        self._stats.copying += perf_counter() - began
        return results


def _samples(job: Job) -> str:
    return "" if job.samples is None else f", which starts with sample {job.samples[0]}"


def _worker_setup(loader: DeviceLoader) -> Any:
    """Workers bind a GPU that the user named, and follow what the consumer has queued there."""
    handoff = Handoff(loader._context, beside=True)
    return lambda: (
        variable.set(handoff.top)
        and handoff.begin(handoff.top, loader._gpus[0] if loader._gpus else None)
    )


def _run_like_a_worker(context: contextvars.Context, gpus: list[int], work: Any) -> None:
    top = context.run(variable.get)
    gpu = gpus[0] if gpus and wanted(top) is None else top.target[0]
    run_under(top, (gpu, ()), context.run, (work,), {})
