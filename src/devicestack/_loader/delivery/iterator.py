"""One epoch, as its consumers see it: batches in order, from a bounded window of jobs."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, NamedTuple, Self

from .. import randomness
from ..batch.failures import Skips
from ..batch.job import BatchJob
from ..order.progress import Progress
from ..plan import Plan
from ..warning import warn_caller
from ..workers import turns
from ..workers.pipeline import Consumer, Workers
from .staging import Staged, TensorCopiers, deliver
from .stats import Stats

_COPIES_AHEAD = 2
_QUICK = 0.00003  # seconds to load a batch. A slower one gains from loading beside the consumer
_MOMENT = 0.005  # as long as Python may make any thread wait for the GIL
_END, _AGAIN = object(), object()


class Start(NamedTuple):
    """What a loader gives an iterator at its first `next`."""

    plan: Plan
    workers: Workers  # they have not started
    jobs: Iterator[BatchJob]
    end: int | None  # the number after the last batch's, where that is known
    progress: Progress
    stats: Stats
    on_delivery: Callable[[Progress], None]
    checks_draws: bool  # whether to warn if the first batch draws from a global generator


class EpochIterator:
    """An iterator, sync and async, for any number of consumers. It starts at its first `next`."""

    _on_delivery: Callable[[Progress], None]

    def __init__(self, plan: Plan, begin: Callable[[EpochIterator, Consumer], Start]) -> None:
        self._plan = plan
        self._begin = begin
        self._progress, self._stats = Progress(0, 0), Stats()
        self._prepared = self._started = self._closed = False
        self._began, self._process = 0.0, 0
        self._workers: Workers | None = None
        self._jobs: Iterator[BatchJob] = iter(())
        self._end: int | None = None
        self._window: deque[BatchJob] = deque()
        self._staged: dict[int, Staged] = {}
        self._copiers = TensorCopiers()
        self._skips: Skips | None = None
        self._generators: dict[str, object] = {}  # as they were before the first batch
        self._lock = threading.RLock()  # nobody waits for a worker while holding it

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            if not self._started:
                self._start(Consumer(self._plan))
            batch = _AGAIN
            while batch is _AGAIN:
                job = self._head()
                if job is not None and not job.finished:
                    self._wait(job)
                batch = self._take(job)
        except BaseException as error:
            self._abort(error)
            raise
        if batch is _END:
            raise StopIteration
        return batch

    async def __anext__(self) -> Any:
        from ..._core.background import in_thread
        from ..._waiting import until

        try:
            if not self._started:
                # A large shuffle, or a sampler, would stall the loop. But a fork must copy this
                # very thread, because an SQLite connection works on no other.
                consumer, forks = Consumer(self._plan), self._plan.start_method == "fork"
                start = functools.partial(self._prepare if forks else self._start, consumer)
                await in_thread(functools.partial(contextvars.copy_context().run, start))
                self._start(consumer)
            batch = _AGAIN
            while batch is _AGAIN:
                if (job := self._head()) is not None:
                    began = perf_counter()
                    with turns.waiting_for(job, in_a_task=True):
                        await until(job.subscribe, self._plan.timeout)
                    self._stats.waiting += perf_counter() - began
                batch = self._take(job)
        except (Exception, KeyboardInterrupt) as error:  # a cancelled wait leaves its batch there
            self._abort(error)
            raise
        if batch is _END:
            raise StopAsyncIteration
        return batch

    def close(self) -> None:
        """End the epoch, and its workers."""
        self._closed = True
        self._drop_jobs()  # first, because their batches may lie in the workers' memory
        if (workers := self._workers) is not None:
            workers.stop()
            self._workers = None  # last, so that a stop which Ctrl-C cuts short is made again

    def _drop_jobs(self) -> None:
        window, self._window = self._window, deque()
        self._jobs = iter(())
        for job in list(window):
            job.set()  # wakes a consumer that waits in another thread
        self._staged.clear()
        self._copiers.clear()  # each waits for its copies as it is dropped

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # by then this module's names may be gone, `sys` among them
            self.close()

    def _prepare(self, consumer: Consumer) -> None:
        """Take the next epoch, and draw its first indices."""
        with self._lock:
            if self._prepared or self._closed:
                return
            self._began, self._process = perf_counter(), os.getpid()
            try:
                start = self._begin(self, consumer)
                self._plan, self._workers, self._jobs, self._end = start[:4]
                self._progress, self._stats, self._on_delivery = start[4:7]
                if (on_error := self._plan.on_error) is not None:
                    self._skips = Skips(on_error, self._plan.even_shards, self._stats.skipped)
                self._draw_ahead(start.workers.ahead or 1)
                self._generators = randomness.fingerprints() if start.checks_draws else {}
            except Exception as error:  # the calling task may be gone, so the next `next` raises it
                self._window.append(self._failed(error))
            self._prepared = True

    def _start(self, consumer: Consumer) -> None:
        with self._lock:
            self._prepare(consumer)
            if self._started:
                return
            if (workers := self._workers) is not None and not self._window:
                try:
                    workers.start()
                    self._fill(workers.ahead)
                except Exception as error:
                    self._window.append(self._failed(error))
                if self._closed:  # by another thread, which may have come before `start`
                    workers.stop()
            self._stats.waiting += perf_counter() - self._began
            self._started = True

    def _draw_ahead(self, count: int) -> None:
        """A sampler's first draws may be long, or random. Neither must be blamed on a sample."""
        drawn = [job for _ in range(count) if (job := self._next_job())]
        taken = (drawn.pop(0) for _ in range(len(drawn)))  # the list must not keep their batches
        self._jobs = itertools.chain(taken, self._jobs)

    def _next_job(self) -> BatchJob | None:
        try:
            return next(self._jobs, None)
        except Exception as error:  # a sampler's error arrives in order too
            return self._failed(error)

    def _failed(self, error: Exception) -> BatchJob:
        self._jobs = iter(())
        job = BatchJob(-1)
        job.fail(error)
        return job

    def _fill(self, size: int) -> None:
        workers, window = self._workers, self._window
        while workers is not None and len(window) < size and (job := self._next_job()):
            window.append(job)
            if not job.finished:
                workers.submit(job)

    def _head(self) -> BatchJob | None:
        """The job whose batch comes next."""
        try:
            job = self._window[0]
        except IndexError:  # inline, or at the end, or while another consumer refills it
            pass
        else:
            if not job.finished and self._process != os.getpid():
                raise RuntimeError("This epoch began before a fork. Start a new one in the child.")
            return job
        with self._lock:
            began = perf_counter()
            self._fill(1)
            self._stats.waiting += perf_counter() - began
            window = self._window
            return window[0] if window else None

    def _wait(self, job: BatchJob) -> None:
        stats, began = self._stats, perf_counter()
        with turns.waiting_for(job):
            # Waking this thread costs as much as a quick batch does. So where batches are quick, it
            # first gives the whole window a moment to load. An iterable gets no such moment,
            # because its next item may be waiting for this one to be used.
            if stats.loading < _QUICK * stats.batches and self._plan.source.indexable:
                with contextlib.suppress(IndexError):  # another consumer has emptied the window
                    self._window[-1].block(_MOMENT)
            job.block(self._plan.timeout)
        stats.waiting += perf_counter() - began

    def _take(self, job: BatchJob | None) -> Any:
        """The job's batch. `_AGAIN` if another consumer has it, or all its samples were skipped."""
        with self._lock:
            window, progress = self._window, self._progress
            if self._closed:
                progress.ended = progress.complete
                return _END
            if job is not None and (not window or window[0] is not job):
                return _AGAIN
            if job is not None and not job.finished:
                raise self._timed_out(job)
            if job is not None and job.error is not None:
                self._raise_from(job)
            if self._generators:
                self._warn_of_draws()
            if job is None or job.shares is None:
                if self._closed:  # just now, by another thread, which has set the job unfilled
                    return _END
                progress.bookmark = progress.bookmark if job is None else job.bookmark
                progress.complete = progress.ended = True
                self._stats.elapsed = perf_counter() - self._began
                self.close()
                return _END
            if self._skips is not None:
                self._skips.report(job)
            batch = self._deliver(job) if job.shares else _AGAIN
            window.popleft()
            self._count(job)
            if progress.batch == self._end:
                progress.complete = True
                self.close()
            elif (workers := self._workers) is not None and workers.ahead:
                self._fill(workers.ahead)
            return batch

    def _count(self, job: BatchJob) -> None:
        progress, stats = self._progress, self._stats
        progress.batch = job.number + 1
        progress.checksum, progress.bookmark = job.checksum, job.bookmark
        self._on_delivery(progress)
        stats.batches += bool(job.shares)
        stats.reading += job.reading
        stats.transforming += job.transforming
        stats.collating += job.collating
        stats.cpu += job.cpu
        stats.elapsed = perf_counter() - self._began

    def _warn_of_draws(self) -> None:
        before, self._generators = self._generators, {}
        if (message := randomness.advice(before)) is not None:
            warn_caller(message)

    def _timed_out(self, job: BatchJob) -> TimeoutError:
        job.given_up_after = self._plan.timeout
        if (error := turns.earlier_timeout(job)) is not None:
            return error
        start = "" if job.samples is None else f", which starts with sample {job.samples[0]}"
        return TimeoutError(
            f"DeviceLoader waited {self._plan.timeout} s for batch {job.number} of epoch"
            f" {self._progress.epoch}{start}. Look for a stuck source, or raise timeout=."
        )

    def _raise_from(self, job: BatchJob) -> None:
        error, job.error = job.error, None
        assert error is not None
        self.close()  # before another consumer can take this job for the end of the epoch
        try:
            raise error
        finally:
            del error  # it would form a cycle with this frame

    def _abort(self, error: BaseException) -> None:
        self.close()
        if isinstance(error, (StopIteration, StopAsyncIteration)):
            raise RuntimeError(
                f"Loading batch {self._progress.batch} raised {type(error).__name__}, which would"
                " have ended the epoch early."
            ) from error

    def _deliver(self, job: BatchJob) -> Any:
        plan, staged = self._plan, self._staged
        shares = job.shares or []
        if not plan.gpus:
            if plan.splits:
                return [deliver(share, plan.convert) for share in shares]
            return deliver(shares[0], plan.convert)
        began = perf_counter()
        current = staged.pop(job.number, None) or Staged(shares, self._copiers)
        current.start()
        for ahead in itertools.islice(self._window, 1, 1 + _COPIES_AHEAD):
            if not ahead.finished or not ahead.shares:
                break
            if ahead.number not in staged:
                with contextlib.suppress(Exception):  # memory is short: it is tried again in turn
                    staged.setdefault(ahead.number, Staged(ahead.shares, self._copiers)).start()
        results = current.deliver(plan.convert)
        self._stats.copying += perf_counter() - began
        return results if plan.splits else results[0]
