"""Warn the program that uses a loader."""

import warnings

from .._checks import users_frame
from .._errors import LoaderWarning


def warn_caller(message: str) -> None:
    """The warning points at the nearest line outside this library."""
    warnings.warn(message, LoaderWarning, stacklevel=users_frame()[1])
