"""`steer`: make other libraries follow the scopes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, Self

from .._checks import check_callable
from .._core.device import Device
from .._core.following import Follower


class Steering:
    """One call of `steer`."""

    def __init__(self, undos: contextlib.ExitStack) -> None:
        self._undos = undos

    def undo(self) -> None:
        """Stop steering. Another thread that is in a scope is let go at its next change."""
        self._undos.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def steer(*libraries: Callable[[Device | None, Any], object]) -> Steering:
    """Make other libraries follow the scopes. It is the application's call to make."""
    for each in libraries:
        check_callable("each library", each)
    with contextlib.ExitStack() as undos:
        for each in libraries:
            follower = Follower(each)
            follower.start()
            undos.callback(follower.stop)
        return Steering(undos.pop_all())
