"""Order one thread's GPU work after another's. Each thread has its own current streams."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .. import _backends
from .._core.binding import On


def take(gpus: Iterable[int]) -> dict[int, Any]:
    """For each GPU, a mark after the work that this thread has queued there."""
    marks = {}
    for gpu in gpus:
        with On(gpu):
            marks[gpu] = _backends.active.memory().mark()
    return marks


def follow(marks: dict[int, Any]) -> None:
    """Put this thread's later work after `marks`. It moves the thread, so it must be our own."""
    for gpu, mark in marks.items():
        _backends.active.switch(gpu)
        _backends.active.memory().wait(mark)


def finish(gpu: int) -> None:
    """Wait for the work that this thread has queued on `gpu`, so that any stream may read it."""
    with On(gpu):
        memory = _backends.active.memory()
        memory.finish(memory.mark())
