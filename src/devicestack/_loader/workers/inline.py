"""Do each job on the thread that submits it."""

from __future__ import annotations

import contextvars
import sys
import time
from collections.abc import Callable
from typing import Any

from ..._core import py311
from ..._core.entry import run_under
from ..._core.stack import variable, wanted
from ..batch.job import BatchJob
from . import calls
from .pipeline import Consumer, Pipeline


class Inline:
    """The consumer's thread does each job when it is asked for, on its own current streams."""

    ahead = 0

    def __init__(self, pipeline: Pipeline, consumer: Consumer) -> None:
        self._pipeline = pipeline
        self._spare = consumer.handoff.gpu
        # One each, as on threads: a scope that the source leaks must not reach the transform.
        self._reading, self._loading = pipeline.plan.context.copy(), pipeline.plan.context.copy()
        for context in (self._reading, self._loading):
            context.run(variable.set, consumer.handoff.top)

    def start(self) -> None:
        """There is nothing to start."""

    def submit(self, job: BatchJob) -> None:
        cpu = time.thread_time()
        try:
            self._pipeline.in_turn(self.do, job)
        except BaseException as error:
            job.error = error
        job.cpu = time.thread_time() - cpu
        job.set()

    def do(self, job: BatchJob) -> None:
        if self._pipeline.reader is None or self.read(job):
            self._run(self._loading, self._pipeline.load, job)

    def read(self, job: BatchJob) -> bool:
        return bool(self._run(self._reading, self._pipeline.read, job))

    def stop(self) -> None:
        self._pipeline.stopped.set()
        reader = self._pipeline.reader
        if reader is not None and reader.is_open and not sys.is_finalizing():
            py311.protect_context()  # the collector may be the caller
            try:
                self._run(self._reading, self._pipeline.close_reader)
            except RuntimeError:  # another thread is reading, or the GPU has gone
                pass

    def _run(self, context: contextvars.Context, step: Callable[..., Any], *args: Any) -> Any:
        context.run(calls.current.set, calls.current.get())
        top = context.run(variable.get)
        gpu = self._spare if wanted(top) is None else None
        return run_under(top, lambda: context.run(step, *args), gpu)
