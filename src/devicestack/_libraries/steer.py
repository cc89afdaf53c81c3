"""`steer`: make other libraries follow the scopes."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, cast

from .._core.device import Device
from .._core.following import Follower
from .._errors import quote, type_name
from . import NAMES, read_name

Follow = Callable[[Device | None, Any], object]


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


def steer(*libraries: str | Follow, factories: bool = False) -> Steering:
    """Make other libraries follow the scopes and defaults, in every thread and task they reach.

    It is the application's call to make, not a library's. Where no device is chosen, they behave
    as before. A library that is steered twice stays so until both calls are undone.

    Parameters
    ----------
    *libraries : {"torch", "jax"} or callable
        "torch" steers PyTorch's current CUDA device and stream, and "jax" JAX's default device.
        A function `f(device, stream)` is called on a thread whenever what is in force there
        changes, with `None` for what is not chosen. If it raises, the scope is not entered.
    factories : bool
        Make `torch.ones(3)` and new modules follow too. On a GPU, that costs each of PyTorch's
        operations a few microseconds.

    Returns
    -------
    object
        Its `undo()`, or the end of a `with`, stops the steering.

    Raises
    ------
    TypeError, ValueError, ModuleNotFoundError
        If an argument is no name or function, or a library is unknown or missing. Nothing is
        steered then.

    Examples
    --------
    >>> with steer(lambda device, stream: print(device)), cpu():
    ...     pass
    cpu
    None
    """
    if not libraries:
        raise TypeError('steer() needs a library, as in steer("torch", "jax"), or a function.')
    functions = [function for each in libraries for function in _functions(each, factories)]
    with contextlib.ExitStack() as undos:
        for function in functions:
            undos.callback(_stop, _start(function))
        return Steering(undos.pop_all())


def _functions(library: object, factories: bool) -> list[Follow]:
    if isinstance(library, str):
        module = importlib.import_module(f".{read_name(library, NAMES)}", __package__)
        if not hasattr(module, "followers"):
            raise ValueError(f"{quote(library)} has no current device, so it needs no steering.")
        return list(module.followers(factories))
    if not _takes_two(library):
        raise TypeError(
            'steer() takes names, as in steer("torch", "jax"), or functions f(device, stream),'
            f" not {type_name(library)} {quote(library)}."
        )
    return [cast(Follow, library)]


def _takes_two(function: Any) -> bool:
    """One that does not would fail only later, at the entry of every scope."""
    try:
        inspect.signature(function).bind(None, None)
    except TypeError:
        return False
    except ValueError:  # it is written in C, and has no signature
        pass
    return True


@dataclass
class _Shared:
    """A function's one follower, however many calls of `steer` have asked for it."""

    function: Follow
    follower: Follower
    calls: int = 0


_shared: list[_Shared] = []
_lock = threading.RLock()


def _start(function: Follow) -> _Shared:
    with _lock:
        shared = next((each for each in _shared if each.function == function), None)
        if shared is None:
            shared = _Shared(function, Follower(function))
            shared.follower.start()
            _shared.append(shared)
        shared.calls += 1
        return shared


def _stop(shared: _Shared) -> None:
    with _lock:
        shared.calls -= 1
        if not shared.calls:
            _shared.remove(shared)
            shared.follower.stop()
