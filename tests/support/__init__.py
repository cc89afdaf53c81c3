"""What the tests share."""

from .concurrency import FREE_THREADED, WAIT, eager_factory, eventually, in_thread, runner
from .gpus import (
    Gpus,
    can_simulate_torch,
    cupy_gpus,
    installed,
    need,
    need_simulated_torch,
    need_simulator,
    rehearse,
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
    "can_simulate_torch",
    "cupy_gpus",
    "eager_factory",
    "environment",
    "eventually",
    "in_thread",
    "installed",
    "machine",
    "need",
    "need_simulated_torch",
    "need_simulator",
    "python",
    "rehearse",
    "rehearsed_gpus",
    "runner",
    "simulate",
    "values",
    "why_no_simulator",
]
