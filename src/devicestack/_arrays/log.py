"""The logger `devicestack.transfers`, which reports each copy between devices."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable
from typing import Any

from .. import _backends
from .._checks import users_frame
from .._core.device import Device
from .._errors import DeviceUnavailableError
from .find_kind import FOREIGN, kind_of

_logger = logging.getLogger("devicestack.transfers")


def copying_each(arrays: Iterable[Any], target: Device) -> None:
    """`copying`, with one message for each array."""
    if _logger.isEnabledFor(logging.DEBUG):
        for array in arrays:
            copying([array], target)


def copying(arrays: Iterable[Any], target: Device) -> None:
    """Call it before the copy, so that one which runs out of memory is reported too."""
    if not _logger.isEnabledFor(logging.DEBUG):
        return
    sizes: Counter[str] = Counter()
    for array in arrays:
        kind = kind_of(array) or FOREIGN
        if not kind.is_on(array, target):
            try:
                source = _backends.label(kind.locate(array).id)
            except DeviceUnavailableError:
                source = "several devices"
            sizes[source] += kind.nbytes(array)
    frame, level = users_frame()
    line = f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "a worker thread"
    for source, size in sizes.items():
        message = "%d bytes from %s to %s, by %s"
        _logger.debug(message, size, source, _backends.label(target.id), line, stacklevel=level)
