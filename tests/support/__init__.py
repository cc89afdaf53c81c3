"""What the tests share."""

from .concurrency import FREE_THREADED, WAIT, eager_factory, eventually, in_thread, runner
from .gpus import (
    Gpus,
    cupy_gpus,
    installed,
    need,
    need_simulator,
    rehearsed_gpus,
    simulate,
    values,
    why_no_simulator,
)
from .processes import ROOT, SETTINGS, SIMULATE, environment, python

machine = None  # the simulated machine, once `simulate` has run

__all__ = [
    "FREE_THREADED",
    "ROOT",
    "SETTINGS",
    "SIMULATE",
    "WAIT",
    "Gpus",
    "cupy_gpus",
    "eager_factory",
    "environment",
    "eventually",
    "in_thread",
    "installed",
    "machine",
    "need",
    "need_simulator",
    "python",
    "rehearsed_gpus",
    "runner",
    "simulate",
    "values",
    "why_no_simulator",
]
