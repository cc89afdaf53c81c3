"""Storage for each operating-system thread, which is what owns CUDA's current device."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING or "gevent.monkey" not in sys.modules:
    from _thread import _local as ThreadLocal
else:  # gevent may have replaced it with storage for each greenlet
    ThreadLocal = sys.modules["gevent.monkey"].get_original("_thread", "_local")

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    T = TypeVar("T")

__all__ = ["ThreadLocal", "per_thread"]


def per_thread(make: Callable[[], T]) -> T:
    """An attribute of a `ThreadLocal`, made at each thread's first use.

    In the middle of an `__init__`, a finaliser would find it missing.
    """
    return _FirstUse(make)  # type: ignore[return-value]


class _FirstUse:
    def __init__(self, make: Callable[[], object]) -> None:
        self._make = make

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, local: object, owner: type) -> Any:
        return vars(local).setdefault(self._name, self._make())
