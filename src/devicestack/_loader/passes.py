"""One pass, as its consumers see it: batches in order, from a bounded window of jobs."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, NamedTuple, Self

from .._core.carry import Handoff
from .._errors import LoaderWarning
from . import isolation
from .batch import Work
from .failures import Skips
from .job import Job
from .plan import Plan
from .staging import Staged, deliver
from .state import Progress
from .stats import Stats
from .workers import Inline, Threaded

_COPIES_AHEAD = 2
_QUICK = 0.0005  # seconds to load a batch
_MOMENT = 0.005  # as long as Python may make any thread wait for the GIL
_END, _AGAIN = object(), object()


class Start(NamedTuple):
    """What a loader gives a pass at its first `next`."""

    work: Work
    jobs: Iterator[Job]
    end: int | None  # the number after the last batch's, where that is known
    progress: Progress
    stats: Stats
    checks_draws: bool  # whether to warn if the first batch draws from a global generator


class Pass:
    """An iterator, sync and async, for any number of consumers. It starts at its first `next`."""

    def __init__(self, plan: Plan, begin: Callable[[Pass], Start]) -> None:
        self._plan = plan
        self._begin = begin
        self._progress, self._stats = Progress(0, 0), Stats()
        self._started = self._closed = self._no_grad = False
        self._began = self._next_check = 0.0
        self._work: Work | None = None
        self._workers: Inline | Threaded | None = None
        self._jobs: Iterator[Job] = iter(())
        self._end: int | None = None
        self._window: deque[Job] = deque()
        self._staged: dict[int, Staged] = {}
        self._skips = Skips()
        self._random_states: dict[str, object] = {}
        self._lock = threading.RLock()  # nobody waits for a worker while holding it

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            if not self._started:
                self._start(self._handoff())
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
        from .._waiting import in_thread, until

        try:
            if not self._started:  # a large shuffle, or a sampler, would stall the loop
                start = functools.partial(self._start, self._handoff())
                await in_thread(functools.partial(contextvars.copy_context().run, start))
            batch = _AGAIN
            while batch is _AGAIN:
                if (job := self._head()) is not None:
                    began = perf_counter()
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
        """End the pass, and its threads."""
        self._closed = True
        if self._work is not None and self._progress.complete:
            self._plan.suspects.clear()
        workers, self._workers, self._work = self._workers, None, None
        window, self._window = self._window, deque()
        self._jobs = iter(())
        if workers is not None:
            workers.stop()
        for job in list(window):
            job.set()  # wakes a consumer that waits in another thread
        self._staged.clear()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # by then this module's names may be gone, `sys` among them
            self.close()

    def _handoff(self) -> Handoff:
        """Workers bind a GPU that the user named, and follow what this consumer has queued."""
        handoff = Handoff(self._plan.context, beside=True)
        handoff.gpu = self._plan.gpus[0].id if self._plan.gpus else None
        # PyTorch keeps `no_grad` for each thread, and a forked worker would inherit it.
        torch = sys.modules.get("torch")
        self._no_grad = torch is not None and not torch.is_grad_enabled()
        return handoff

    def _start(self, handoff: Handoff) -> None:
        with self._lock:
            if self._started or self._closed:
                return
            self._began = perf_counter()
            try:
                start = self._begin(self)
                work, self._jobs, self._end, self._progress, self._stats, checks_draws = start
                self._work, self._plan = work, work.plan
                if work.plan.workers and not work.turns.needs_consumer():
                    self._workers = Threaded(work, handoff, self._no_grad)
                else:
                    self._workers = Inline(work, handoff)
                self._draw_ahead(self._workers.ahead or 1)
                self._random_states = isolation.global_states() if checks_draws else {}
                self._fill(self._workers.ahead)
            except Exception as error:  # the task that started it may be gone, so it waits here
                self._window.append(self._failed(error))
            self._stats.waiting += perf_counter() - self._began
            self._started = True
            if self._closed:
                self.close()

    def _draw_ahead(self, count: int) -> None:
        """A sampler's first draws may be long, or random. Neither must be blamed on a sample."""
        drawn = [job for _ in range(count) if (job := self._next_job())]
        taken = (drawn.pop(0) for _ in range(len(drawn)))  # the list must not keep their batches
        self._jobs = itertools.chain(taken, self._jobs)

    def _next_job(self) -> Job | None:
        try:
            return next(self._jobs, None)
        except Exception as error:  # a sampler's arrives in its place too
            return self._failed(error)

    def _failed(self, error: Exception) -> Job:
        self._jobs = iter(())
        job = Job(-1)
        job.fail(error)
        return job

    def _fill(self, size: int) -> None:
        workers, window = self._workers, self._window
        while workers is not None and len(window) < size and (job := self._next_job()):
            window.append(job)
            if not job.finished:
                workers.submit(job)

    def _head(self) -> Job | None:
        """The job whose batch comes next."""
        try:
            job = self._window[0]
        except IndexError:  # inline, or at the end, or while another consumer refills it
            pass
        else:
            if not job.finished and (workers := self._workers) is not None:
                workers.check_alive()
            return job
        with self._lock:
            began = perf_counter()
            self._fill(1)
            self._stats.waiting += perf_counter() - began
            window = self._window
            return window[0] if window else None

    def _wait(self, job: Job) -> None:
        stats, began = self._stats, perf_counter()
        # To wake this thread and hand it the GIL costs as much as a quick batch does. So where
        # batches are quick, it first gives the whole window a moment to be loaded. An iterable
        # gets no such moment, because its next item may be waiting for this one to be used.
        if stats.loading < _QUICK * stats.batches and self._plan.source.indexable:
            with contextlib.suppress(IndexError):  # another consumer has emptied it
                self._window[-1].block(_MOMENT)
        job.block(self._plan.timeout)
        stats.waiting += perf_counter() - began

    def _take(self, job: Job | None) -> Any:
        """The job's batch. `_AGAIN` if another consumer has it, or all its samples were skipped."""
        with self._lock:
            window, progress, work = self._window, self._progress, self._work
            if self._closed:
                progress.ended = progress.complete
                return _END
            if job is not None and (not window or window[0] is not job):
                return _AGAIN
            is_last = job is None or job.shares is None or job.number + 1 == self._end
            if work is not None and (is_last or perf_counter() >= self._next_check):
                self._check_and_warn(work)
            if job is not None and not job.finished:
                raise self._timed_out(job)
            if job is not None and job.error is not None:
                self._raise_from(job)
            if job is None or job.shares is None:
                progress.bookmark = progress.bookmark if job is None else job.bookmark
                progress.complete = progress.ended = True
                self._stats.elapsed = perf_counter() - self._began
                self.close()
                return _END
            if self._plan.on_error is not None:
                self._skips.report(job, self._plan, self._stats.skipped)
            batch = self._deliver(job) if job.shares else _AGAIN
            window.popleft()
            self._count(job)
            if progress.batch == self._end:
                progress.complete = True
                self.close()
            elif work is not None and (workers := self._workers) is not None:
                if job.number == work.first and not workers.ahead:
                    workers = self._choose_again(work, workers)
                self._fill(workers.ahead)
            return batch

    def _choose_again(self, work: Work, inline: Inline | Threaded) -> Inline | Threaded:
        """The first batch has shown whether the source is tied to the consumer's thread."""
        if work.plan.workers and not work.turns.needs_consumer():
            handoff = self._handoff()
            self._workers = Threaded(work, handoff, self._no_grad)
            return self._workers
        self._stats._workers = 0
        return inline

    def _count(self, job: Job) -> None:
        progress, stats = self._progress, self._stats
        progress.batch = job.number + 1
        progress.checksum, progress.bookmark = job.checksum, job.bookmark
        stats.batches += bool(job.shares)
        stats.reading += job.reading
        stats.transforming += job.transforming
        stats.collating += job.collating
        stats.cpu += job.cpu
        stats.elapsed = perf_counter() - self._began

    def _check_and_warn(self, work: Work) -> None:
        """On the consumer's thread, where the program's filters and handlers are."""
        self._next_check = perf_counter() + _MOMENT  # quick batches do not each pay for this
        work.turns.check()
        messages = work.turns.warnings
        before, self._random_states = self._random_states, {}
        after = isolation.global_states() if before else {}
        if moved := [name for name in before if before[name] != after[name]]:
            messages.append(isolation.advice(moved, self._plan.isolate_random))
        while messages:
            if (message := messages.pop(0)) not in self._plan.warned:
                self._plan.warned.add(message)
                warnings.warn(message, LoaderWarning, stacklevel=4)

    def _timed_out(self, job: Job) -> TimeoutError:
        start = "" if job.samples is None else f", which starts with sample {job.samples[0]}"
        return TimeoutError(
            f"DeviceLoader waited {self._plan.timeout} s for batch {job.number} of epoch"
            f" {self._progress.epoch}{start}. Look for a stuck source, or raise timeout=."
        )

    def _raise_from(self, job: Job) -> None:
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
                " have ended the pass early."
            ) from error

    def _deliver(self, job: Job) -> Any:
        plan, staged = self._plan, self._staged
        shares = job.shares or []
        if not plan.gpus:
            if plan.splits:
                return [deliver(share, share.leaves, plan.convert) for share in shares]
            return deliver(shares[0], shares[0].leaves, plan.convert)
        began = perf_counter()
        current = staged.pop(job.number, None) or Staged(shares)
        current.start()
        for ahead in itertools.islice(self._window, 1, 1 + _COPIES_AHEAD):
            if not ahead.finished or not ahead.shares:
                break
            if ahead.number not in staged:
                with contextlib.suppress(MemoryError):  # it is tried again, and raised, in its turn
                    staged.setdefault(ahead.number, Staged(ahead.shares)).start()
        results = current.deliver(plan.convert)
        self._stats.copying += perf_counter() - began
        return results if plan.splits else results[0]
