"""A sample that fails: the note that names it, and `on_error`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..._errors import DeviceUnavailableError
from .job import BatchJob

OnError = Callable[[Any, Exception], object]
_MAX_FAILURES = 100  # in a row
_WORKER_INFO = ("id", "num_workers", "seed", "dataset")


def named(samples: Sequence[Any]) -> str:
    shown = ", ".join(map(str, samples[:32])) + (", ..." if len(samples) > 32 else "")
    return f"samples {shown}" if len(samples) > 1 else f"sample {shown}"


def add_note(error: BaseException, doing: str, samples: Sequence[Any], epoch: int) -> None:
    """Name the samples, and the fix where the code was written for another kind of worker."""
    error.add_note(f"DeviceLoader was {doing} {named(samples)} of epoch {epoch}")
    if _is_wrong_thread(error):
        error.add_note(
            "An SQLite connection works only on the thread that opened it. Open it with"
            " devicestack.per_worker(lambda: sqlite3.connect(path)), or pass workers=0."
        )
    if isinstance(error, AttributeError) and error.obj is None and error.name in _WORKER_INFO:
        error.add_note(
            "PyTorch's get_worker_info() gives None here, as it does with num_workers=0. If that"
            " is the cause, treat None as worker 0 of 1, or make a DataLoader the source."
        )


def blames_the_sample(error: BaseException) -> bool:
    """Whether `on_error` may skip it. No sample is to blame for its worker's thread or GPU."""
    blames_the_worker = _is_wrong_thread(error) or isinstance(error, DeviceUnavailableError)
    return isinstance(error, Exception) and not blames_the_worker


def _is_wrong_thread(error: BaseException) -> bool:
    return type(error).__module__ == "sqlite3" and "same thread" in str(error)


class Skips:
    """Reports one epoch's failures in their order, so that the outcome never depends on workers."""

    def __init__(self, on_error: OnError, even_shards: bool, skipped: list[Any]) -> None:
        self._on_error, self._even_shards, self._skipped = on_error, even_shards, skipped
        self._in_a_row = 0

    def report(self, job: BatchJob) -> None:
        failures, job.failures, previous = job.failures, (), -1
        for row, position, error in failures:
            self._in_a_row = self._in_a_row + 1 if row == previous + 1 else 1
            previous = row
            if self._in_a_row >= _MAX_FAILURES:
                error.add_note(f"{_MAX_FAILURES} samples in a row failed, so on_error gives up.")
                raise error
            self._on_error(position, error)
            self._skipped.append(position)
        if previous != len(job.samples) - 1:
            self._in_a_row = 0
        if not job.shares and self._even_shards:
            raise RuntimeError(
                f"Every sample of batch {job.number} was skipped. Without that batch this shard"
                " would be shorter than the others, which would wait for it for ever. Fix or"
                " remove those samples, or raise batch_size."
            ) from failures[-1][2]
