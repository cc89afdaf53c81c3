"""Keep the library's own calls from spoiling a program's CUDA graph capture.

While a stream is captured in CUDA's default mode, no thread of the process may query or wait for
an event, or allocate or free memory: the call fails, and so does the capture. A thread can excuse
itself from that rule, through a call of the driver that CuPy does not wrap.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from typing import Any

DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


@functools.cache
def _exchange_mode() -> Any:
    """The driver's call, or None where the GPUs are not NVIDIA's."""
    try:
        driver = ctypes.CDLL(DRIVER_LIBRARY)
    except OSError:
        return None
    return driver.cuThreadExchangeStreamCaptureMode


@contextlib.contextmanager
def relaxed() -> Iterator[None]:
    """In this block the thread may query, wait, allocate and free beside any capture."""
    exchange, mode = _exchange_mode(), ctypes.c_int(_RELAXED)
    excused = exchange is not None and exchange(ctypes.byref(mode)) == 0
    try:
        yield
    finally:
        if excused:
            exchange(ctypes.byref(mode))  # the first call left the earlier mode in `mode`
