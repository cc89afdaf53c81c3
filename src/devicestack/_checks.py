"""Checks of arguments and of optional dependencies."""

from __future__ import annotations

import sys

from ._errors import quote, type_name

TYPE_CHECKING = False  # importing `typing` would slow the package's import
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_numpy: Any = None


def as_integer(value: Any) -> int | None:
    """The value of a Python or NumPy integer. None for the rest, booleans and 0-d arrays too."""
    if isinstance(value, int):
        return None if isinstance(value, bool) else int(value)
    if not hasattr(type(value), "__index__"):
        return None
    from numbers import Integral

    return int(value) if isinstance(value, Integral) else None


def check_integer(name: str, value: object, minimum: int) -> int:
    number = as_integer(value)
    if number is None:
        raise TypeError(f"{name} must be an integer, not {type_name(value)} {quote(value)}")
    if number < minimum:
        raise ValueError(f"{name} must be {minimum} or more, not {number}")
    return number


def check_callable(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be callable, not {type_name(value)} {quote(value)}")


def check_timeout(timeout: Any) -> float | None:
    """Seconds, or None for a wait with no end."""
    from _thread import TIMEOUT_MAX
    from numbers import Real

    if timeout is None:
        return None
    if isinstance(timeout, bool) or not isinstance(timeout, Real):
        raise TypeError(
            f"timeout must be a number of seconds or None, not {type_name(timeout)}"
            f" {quote(timeout)}"
        )
    if not (seconds := float(timeout)) >= 0:
        raise ValueError(f"timeout must be 0 or more, or None to wait for ever, not {timeout}")
    return None if seconds > TIMEOUT_MAX else seconds


def users_frame() -> tuple[FrameType | None, int]:
    """The nearest caller outside this library and Python's own, and its `stacklevel`."""
    frame: FrameType | None = sys._getframe(1)
    level = 1
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package != "devicestack" and package not in sys.stdlib_module_names:
            return frame, level
        frame, level = frame.f_back, level + 1
    return None, 1


def import_numpy() -> Any:
    global _numpy
    if _numpy is not None:
        return _numpy
    try:
        import numpy
    except ModuleNotFoundError as error:
        if error.name != "numpy":
            raise
        message = "devicestack needs NumPy for arrays. Install it with `pip install numpy`."
        raise ModuleNotFoundError(message, name="numpy") from None
    _numpy = numpy
    return numpy
