"""One pass, as its consumers see it: batches in order, from a bounded window of jobs."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, Self

from .._core.carry import Handoff
from .job import Job
from .plan import Plan
from .production import Production
from .progress import Progress
from .staging import Staged, deliver
from .stats import Stats
from .workers import Inline, Threaded

_COPIES_AHEAD = 2
_END, _TAKEN = object(), object()


class Pass:
    """An iterator, sync and async, for any number of consumers. It starts at its first `next`.

    `begin` is called then, with the pass. It gives where to start, and where to keep count.
    """

    def __init__(self, plan: Plan, begin: Callable[[Pass], tuple[Plan, Progress, Stats]]) -> None:
        self._plan = plan
        self._to_gpu = bool(plan.gpus)
        self._begin = begin
        self._progress, self._stats = Progress(0, 0), Stats()
        self._started = self._closed = False
        self._loading: Inline | Threaded | None = None
        self._jobs: Iterator[Job] = iter(())
        self._end: int | None = None
        self._window: deque[Job] = deque()
        self._staged: dict[int, Staged] = {}
        self._lock = threading.RLock()  # nobody waits for a worker while holding it

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            if not self._started:
                self._start(self._handoff())
            batch = _TAKEN
            while batch is _TAKEN:
                job = self._head()
                if job is not None and not job.finished:
                    began = perf_counter()
                    job.block(self._plan.timeout)
                    self._stats.waiting += perf_counter() - began
                batch = self._take(job)
        except BaseException:
            self.close()
            raise
        if batch is _END:
            raise StopIteration
        return batch

    async def __anext__(self) -> Any:
        from .._waiting import in_thread, until

        try:
            if not self._started:  # a large shuffle, or a sampler, would stall the loop
                start = functools.partial(self._start, self._handoff())
                await in_thread(functools.partial(contextvars.copy_context().run, start))
            batch = _TAKEN
            while batch is _TAKEN:
                if (job := self._head()) is not None:
                    began = perf_counter()
                    await until(job.subscribe, self._plan.timeout)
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
        loading, self._loading = self._loading, None
        window, self._window = self._window, deque()
        self._jobs = iter(())
        if loading is not None:
            loading.stop()
        for job in list(window):
            job.finish()  # wakes a consumer that waits in another thread
        self._staged.clear()

    __del__ = close

    def _handoff(self) -> Handoff:
        """Workers bind a GPU that the user named, and follow what this consumer has queued."""
        handoff = Handoff(self._plan.context, beside=True)
        handoff.gpu = self._plan.gpus[0].id if self._plan.gpus else None
        return handoff

    def _start(self, handoff: Handoff) -> None:
        with self._lock:
            if self._started or self._closed:
                return
            try:
                plan, self._progress, self._stats = self._begin(self)
                production = Production(plan, self._progress, self._stats)
                self._jobs, self._end = production.jobs, production.end
                # A sampler's first draw may be long, and must not wait for an inline `next`.
                self._jobs = itertools.chain(list(itertools.islice(self._jobs, 1)), self._jobs)
                self._loading = (Threaded if plan.workers else Inline)(plan, production, handoff)
                self._fill(self._loading.ahead)
            except Exception as error:  # the task that started it may be gone, so it waits here
                self._fail(error)
            self._started = True
            if self._closed:
                self.close()

    def _fill(self, size: int) -> None:
        loading, window = self._loading, self._window
        while loading is not None and len(window) < size:
            try:
                job = next(self._jobs, None)
            except Exception as error:  # a sampler's arrives in its place too
                self._fail(error)
                return
            if job is None:
                return
            window.append(job)
            loading.submit(job)

    def _fail(self, error: Exception) -> None:
        self._jobs = iter(())
        self._window.append(job := Job(self._progress.batch + len(self._window)))
        job.finish(error)

    def _head(self) -> Job | None:
        """The job whose batch comes next."""
        try:
            job = self._window[0]
        except IndexError:  # inline, or at the end, or while another consumer refills it
            with self._lock:
                began = perf_counter()
                self._fill(1)
                self._stats.waiting += perf_counter() - began
                window = self._window
                return window[0] if window else None
        if not job.finished and (loading := self._loading) is not None:
            loading.check_alive()
        return job

    def _take(self, job: Job | None) -> Any:
        with self._lock:
            window, progress = self._window, self._progress
            if self._closed:
                progress.ended = progress.complete
                return _END
            if job is not None and (not window or window[0] is not job):
                return _TAKEN
            if job is None or job.result is None or not job.finished:
                if job is not None:
                    self._raise_for(job)
                progress.complete = progress.ended = True
                self.close()
                return _END
            batch = self._deliver(job)
            window.popleft()
            self._stats.batches += 1
            progress.batch, progress.checksum = job.number + 1, job.checksum
            if progress.batch == self._end:
                progress.complete = True
                self.close()
            elif (loading := self._loading) is not None:
                self._fill(loading.ahead)
            return batch

    def _raise_for(self, job: Job) -> None:
        if not job.finished:
            start = "" if job.samples is None else f", which starts with sample {job.samples[0]}"
            raise TimeoutError(
                f"DeviceLoader waited {self._plan.timeout} s for batch {job.number} of epoch"
                f" {self._progress.epoch}{start}. Look for a stuck source, or raise timeout=."
            )
        error, job.error = job.error, None
        if error is None:
            return
        self.close()  # before another consumer can take this job for the end of the epoch
        try:
            if isinstance(error, (StopIteration, StopAsyncIteration)):
                raise RuntimeError(
                    f"Loading batch {job.number} raised {type(error).__name__}, which would"
                    " have ended the pass early."
                ) from error
            raise error
        finally:
            del error  # it would form a cycle with this frame

    def _deliver(self, job: Job) -> Any:
        plan, staged = self._plan, self._staged
        if not self._to_gpu:
            if plan.splits:
                return [deliver(part, part.leaves, plan.convert) for part in job.result]
            return deliver(part := job.result[0], part.leaves, plan.convert)
        began = perf_counter()
        current = staged.pop(job.number, None) or Staged(job.result)
        current.start()
        for ahead in itertools.islice(self._window, 1, 1 + _COPIES_AHEAD):
            if not ahead.finished or ahead.result is None:
                break
            if ahead.number not in staged:
                with contextlib.suppress(MemoryError):  # it is tried again, and raised, in its turn
                    staged.setdefault(ahead.number, Staged(ahead.result)).start()
        results = current.deliver(plan.convert)
        self._stats.copying += perf_counter() - began
        return results if plan.splits else results[0]
