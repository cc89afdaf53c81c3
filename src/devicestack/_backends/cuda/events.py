"""Order two streams of one GPU by an event, whichever GPU the calling thread is on."""

from __future__ import annotations

from typing import Any

import cupy

PER_THREAD = 2  # cudaStreamPerThread

# An event belongs to the GPU that is current when it is made, and so does the default stream.
# Each function therefore visits `gpu`, and returns. The thread must have a CUDA context already.


def mark(gpu: int, stream: Any, sleeping: bool = False) -> Any:
    """Stands for what is queued on `stream`. With `sleeping`, waiting for it frees the core."""
    with cupy.cuda.Device(gpu):
        return stream.record(cupy.cuda.Event(block=sleeping, disable_timing=True))


def wait(gpu: int, stream: Any, event: Any) -> None:
    with cupy.cuda.Device(gpu):
        stream.wait_event(event)


def order(gpu: int, first: Any, then: Any) -> Any:
    """Put later work on `then` after what is queued on `first`. Returns a mark for that."""
    event = mark(gpu, first)
    wait(gpu, then, event)
    return event
