"""Do jobs on one thread in the background, or on several."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from queue import SimpleQueue

from ..._core import loops
from ..._core.background import without_scopes
from ..batch.job import BatchJob
from ..delivery.stats import CpuClock
from ..per_worker import closing_opened
from ..plan import Where
from .inline import Inline
from .pipeline import Consumer, Pipeline, Workers

_JOIN_SECONDS = 0.25  # how many seconds stopping waits for threads that are inside the user's code
JobQueue = SimpleQueue[BatchJob | None]
JobStep = Callable[[BatchJob], None]


class Threads:
    """An iterable is read on a single thread, because it may hold a lock between its items."""

    def __init__(self, pipeline: Pipeline, consumer: Consumer) -> None:
        self.ahead = pipeline.plan.workers * pipeline.plan.prefetch
        self._pipeline, self._consumer = pipeline, consumer
        self._pool = WorkerPool(pipeline, consumer)
        self._submitted: JobQueue = SimpleQueue()

    def start(self) -> None:
        pipeline, pool, clock = self._pipeline, self._pool, CpuClock()
        running.add(self)

        def finishing(step: JobStep) -> JobStep:
            def do(job: BatchJob) -> None:
                pipeline.in_turn(step, job)
                job.cpu += clock.lap()
                job.set()

            return do

        def read(job: BatchJob) -> None:
            has_items = pipeline.in_turn(pipeline.read, job)
            job.cpu += clock.lap()
            loading.put(job) if has_items else job.set()

        if pipeline.plan.where is Where.THREADS:
            loading = self._submitted if pipeline.reader is None else SimpleQueue()
            for number in range(pipeline.plan.workers):
                pool.add(f"loader-{number}", loading, finishing(pipeline.load))
            if pipeline.reader is not None:
                pool.add("reader-0", self._submitted, read, pipeline.close_reader)
        elif pipeline.reader is None:
            pool.add("loader-0", self._submitted, finishing(pipeline.load))
        else:
            both = Inline(pipeline, self._consumer)
            pool.add("reader-0", self._submitted, finishing(both.do), both.stop)

    def submit(self, job: BatchJob) -> None:
        self._submitted.put(job)

    def stop(self) -> None:
        self._pool.stop()


class WorkerPool:
    """Daemon threads that each take jobs from a queue, as the consumer would, until they stop."""

    def __init__(self, pipeline: Pipeline, consumer: Consumer) -> None:
        self._pipeline, self._consumer = pipeline, consumer
        self._threads: list[tuple[threading.Thread, JobQueue]] = []
        self._process = os.getpid()

    def add(
        self, name: str, queue: JobQueue, do: JobStep, last: Callable[[], None] | None = None
    ) -> None:
        """`last` is called on the new thread, as it ends."""
        args = self._consumer, self._pipeline, queue, do, last
        thread = threading.Thread(None, _take_jobs, f"devicestack-{name}", args, daemon=True)
        self._threads.append((thread, queue))  # first, because Ctrl-C may come inside `start`
        without_scopes(thread.start)

    def stop(self) -> None:
        self._pipeline.stopped.set()
        if self._process == os.getpid():
            for _, queue in self._threads:
                queue.put(None)
            wait_for_threads([thread for thread, _ in self._threads], _JOIN_SECONDS)


def wait_for_threads(threads: list[threading.Thread], seconds: float) -> None:
    """Wait a while for them to end, unless that would stall an event loop."""
    if sys.is_finalizing():
        return
    deadline = time.monotonic() + (0 if loops.in_task() else seconds)
    for thread in threads:
        # The garbage collector may stop a pass on any of its threads.
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(max(0, deadline - time.monotonic()))


def _take_jobs(
    consumer: Consumer,
    pipeline: Pipeline,
    queue: JobQueue,
    do: JobStep,
    last: Callable[[], None] | None,
) -> None:
    began: list[bool] = []

    def serve(do: JobStep = do) -> None:
        began.append(True)
        with closing_opened():
            while (job := queue.get()) is not None:
                try:
                    job.set() if pipeline.stopped.finished else do(job)
                except BaseException as error:
                    job.set() if pipeline.stopped.finished else job.fail(error)
                del job  # an idle thread must not keep a batch alive
            if last is not None:
                last()

    try:
        consumer.lend_to(serve)
    except BaseException as error:
        if began:
            raise
        # The thread cannot have its GPU, which each job must report.
        serve(functools.partial(BatchJob.fail, error=error))


running: weakref.WeakSet[Workers] = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    """Get daemon threads out of CUDA before the interpreter takes it down."""
    for workers in list(running):
        workers.stop()
