"""Keep two new streams from using, at once, the GPU memory that CuPy keeps behind the scenes.

CuPy assumes that a thread has one stream at a time, but tasks share a thread. A cached FFT plan has
one work area, and `cupy.random` has one generator for each GPU, whose state is in GPU memory.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import cupy

CUPY_VERSION = tuple(map(int, cupy.__version__.split(".")[:2]))
_draw_lock = threading.RLock()
_last_draws: dict[int, Any] = {}  # an event after the latest draw on each GPU
_installed = False


def install() -> None:
    """Each new stream calls this. Neither patch alters a result on one stream."""
    global _installed
    if not _installed:
        with _draw_lock:
            if not _installed:
                _patch()
                _installed = True


def _patch() -> None:
    if CUPY_VERSION < (14, 3):  # from then on, CuPy itself keeps a plan for each stream
        cupy.fft._fft.get_plan_cache = _PlansOfThisStream
    with contextlib.suppress(ImportError):  # cuRAND is not installed, so nothing can draw
        from cupy_backends.cuda.libs import curand

        for name, function in list(vars(curand).items()):
            if name.startswith("generate"):
                setattr(curand, name, functools.partial(_draw_in_turn, function))


class _PlansOfThisStream:
    """A view of the thread's cache of FFT plans, which adds the current stream to each key."""

    def __init__(self) -> None:
        self._cache = cupy.fft.config.get_plan_cache()
        stream = cupy.cuda.get_current_stream()
        self._suffix = (stream.ptr,) if stream.ptr else ()

    def get(self, key: tuple[Any, ...]) -> Any:
        return self._cache.get(key + self._suffix)

    def __setitem__(self, key: tuple[Any, ...], plan: Any) -> None:
        self._cache[key + self._suffix] = plan


def _draw_in_turn(generate: Callable[..., None], *args: Any) -> None:
    """Draws run in the order of their calls, so a seed gives the numbers of a single stream."""
    gpu, stream = cupy.cuda.runtime.getDevice(), cupy.cuda.get_current_stream()
    if stream.is_capturing():
        return generate(*args)
    with _draw_lock:
        if gpu in _last_draws:
            stream.wait_event(_last_draws[gpu])
        generate(*args)
        _last_draws[gpu] = stream.record(cupy.cuda.Event(disable_timing=True))
