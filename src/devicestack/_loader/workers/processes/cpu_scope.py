"""Put a worker process of either loader on the CPU."""

from __future__ import annotations

import contextlib

from ...._core.scope import device
from ...._core.stack import EMPTY, process, variable

_never_closed = contextlib.ExitStack()


def enter_cpu_scope() -> None:
    """Drop the scopes and the default that the process inherited, for the rest of its life."""
    process.set(-1)
    variable.set(EMPTY)
    _never_closed.enter_context(device("cpu"))  # the entry takes steered libraries there too
