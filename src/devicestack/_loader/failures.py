"""A sample that fails: the note that names it, and `on_error`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from . import handles
from .job import Job
from .plan import Plan

_MAX_FAILURES = 100  # in a row
_WORKER_INFO = ("id", "num_workers", "seed", "dataset")


class Failed(NamedTuple):
    """Keeps the place of an item that could not be read, for `on_error`."""

    error: Exception


def add_note(error: BaseException, doing: str, samples: Sequence[Any], epoch: int) -> None:
    """Name the samples, and the cure where the code was written for worker processes."""
    shown = ", ".join(map(str, samples[:32])) + (", ..." if len(samples) > 32 else "")
    noun = "samples" if len(samples) > 1 else "sample"
    error.add_note(f"DeviceLoader was {doing} {noun} {shown} of epoch {epoch}")
    if handles.is_wrong_thread(error):
        error.add_note(handles.THREAD_CURE)
    if isinstance(error, AttributeError) and error.obj is None and error.name in _WORKER_INFO:
        error.add_note(
            "PyTorch's get_worker_info() gives None here, as it does with num_workers=0. If that"
            " is the cause, treat None as worker 0 of 1, or make a DataLoader the source."
        )


class Skips:
    """Reports one pass's failures in their order, so that the outcome never depends on workers."""

    def __init__(self) -> None:
        self._in_a_row = 0

    def report(self, job: Job, plan: Plan, skipped: list[Any]) -> None:
        assert plan.on_error is not None
        failures, job.failures, previous = job.failures, (), -1
        for row, position, error in failures:
            self._in_a_row = self._in_a_row + 1 if row == previous + 1 else 1
            previous = row
            if self._in_a_row >= _MAX_FAILURES:
                error.add_note(f"{_MAX_FAILURES} samples in a row failed, so on_error gives up.")
                raise error
            plan.on_error(position, error)
            skipped.append(position)
        if previous != len(job.samples) - 1:
            self._in_a_row = 0
        if not job.shares and plan.even_shards:
            raise RuntimeError(
                f"Every sample of batch {job.number} was skipped. Without that batch this shard"
                " would be shorter than the others, which would wait for it for ever. Mend or"
                " remove those samples, or raise batch_size."
            ) from failures[-1][2]
