"""Order two streams of one GPU by an event, whichever GPU the calling thread is on."""

from __future__ import annotations

from typing import Any

import cupy

PER_THREAD = 2  # cudaStreamPerThread

# An event belongs to the GPU that is current when it is made, and so does the default stream.
# Each function therefore visits `gpu`, and returns. The thread must have a CUDA context already.


def record(gpu: int, stream: Any, sleeping: bool = False) -> Any:
    """An event after the work queued on `stream`. With `sleeping`, a wait for it uses no CPU."""
    with cupy.cuda.Device(gpu):
        return stream.record(cupy.cuda.Event(block=sleeping, disable_timing=True))


def wait(gpu: int, stream: Any, event: Any) -> None:
    with cupy.cuda.Device(gpu):
        stream.wait_event(event)


def order(gpu: int, first: Any, then: Any) -> Any:
    """Put later work on `then` after what is queued on `first`. Returns the event between."""
    event = record(gpu, first)
    wait(gpu, then, event)
    return event
