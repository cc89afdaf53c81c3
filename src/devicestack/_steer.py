"""`steer`: make other libraries follow the scopes."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import weakref
from collections.abc import Callable
from typing import Any, cast

from . import _backends
from ._array_libraries import NAMES, read_name
from ._core import loops
from ._core.device import Device, from_id
from ._core.stack import EMPTY, ScopeEntry, chosen_in, process, variable, wanted, worker
from ._core.thread import ThreadState, followers, local, read_default
from ._errors import quote, type_name
from ._process_changes import ProcessChange

Follow = Callable[[Device | None, Any], object]
_NOTHING = None, None


def steer(*libraries: str | Follow, factories: bool = False) -> ProcessChange:
    """Make other libraries follow the scopes and defaults, in every thread and task they reach.

    It is the application's call to make, not a library's. Where no device is chosen, they behave
    as before. A library that is steered twice stays so until both calls are undone.

    Parameters
    ----------
    *libraries : {"torch", "jax"} or callable
        "torch" steers PyTorch's current stream; its current device follows without this call.
        Where CuPy is not installed, "torch" also lets "auto" and `num_gpus` count PyTorch's GPUs.
        "jax" steers JAX's default device.
        JAX keeps streams of its own. A stream that PyTorch has seen is kept for good, because its
        allocator may use it at any free, so reuse yours or ask for `stream="new"`.
        A function `f(device, stream)` is called on a thread whenever what is in force there
        changes, with `None` for what is not chosen. If it raises at an entry, the scope is not
        entered. At an `await` or an exit, the logger `devicestack` reports the error.
    factories : bool
        Make `torch.ones(3)` and new modules follow too. On a GPU, that costs each of PyTorch's
        operations a few microseconds. Call `set_default_device` in place of
        `torch.set_default_device`, which would stay with the scope in which it was called.

    Returns
    -------
    object
        Its `undo()`, or the end of a `with`, stops the steering. Another thread that is in a scope
        is let go at its next change.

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
    subjects = [subject for each in libraries for subject in _subjects(each, factories)]
    return ProcessChange(_follow, subjects)


def _subjects(library: object, factories: bool) -> list[str | Follow]:
    """A library's name and its followers, or the user's own function."""
    if isinstance(library, str):
        name = read_name(library, NAMES)
        module = importlib.import_module(f"._array_libraries.{name}", __package__)
        if not hasattr(module, "followers"):
            raise ValueError(f"{quote(library)} has no current device, so it needs no steering.")
        return [name, *module.followers(factories)]
    if not _takes_two(library):
        raise TypeError(
            'steer() takes names, as in steer("torch", "jax"), or functions f(device, stream),'
            f" not {type_name(library)} {quote(library)}."
        )
    return [cast(Follow, library)]


def _takes_two(function: Any) -> bool:
    """A follower that cannot take two arguments would fail later, at every scope's entry."""
    try:
        inspect.signature(function).bind(None, None)
    except TypeError:
        return False
    except ValueError:  # it is written in C, and has no signature
        pass
    return True


def _follow(subject: str | Follow, undos: contextlib.ExitStack) -> None:
    """Note a library's name, or put a follower to work, beginning with the calling thread."""
    if isinstance(subject, str):
        _backends.steered.append(subject)
        undos.callback(_backends.steered.remove, subject)
        return
    read_default()
    follower, thread = _Follower(subject), local.thread
    followers.append(follower)
    undos.callback(follower.stop)
    undo = thread.snapshot()
    thread.announce_or_raise(variable.get())
    if thread in follower.told:
        loops.restore_at_step_end(undo)


class _Follower:
    """`function(device, stream)` gets None for what is not chosen, and never the same pair twice.

    The stream is the one that a scope put in force on the GPU in force, even under a CPU scope.
    """

    def __init__(self, function: Follow) -> None:
        self._function = function
        self._at_every_entry = getattr(function, "at_every_entry", False)  # see `_setting`
        self._stopped = False
        # The last pair of each thread that has something chosen.
        self.told: weakref.WeakKeyDictionary[ThreadState, Any] = weakref.WeakKeyDictionary()

    def stop(self) -> None:
        """Tell this thread that nothing is chosen, and any other at its next change."""
        self._stopped = True
        self(EMPTY)

    def __call__(self, top: ScopeEntry) -> None:
        thread = local.thread
        # The thread is listed before `_stopped` is read. So `stop` on another thread either is
        # seen here, or sees this thread, and then keeps the follower until this one is let go.
        before = self.told.setdefault(thread, _NOTHING)
        pair = _NOTHING if self._stopped else _in_force(thread, top)
        has_changed = pair[0] is not before[0] or pair[1] is not before[1]
        if has_changed or (self._at_every_entry and pair[0] is not None):
            self.told[thread] = pair  # first, so that a failure is followed by the way back
            self._function(*pair)
        if pair[0] is None:
            self.told.pop(thread, None)
        if self._stopped and not self.told:
            with contextlib.suppress(ValueError):  # another thread was first
                followers.remove(self)
        if self._stopped and not followers:
            thread.announced = EMPTY


def _in_force(thread: ThreadState, top: ScopeEntry) -> tuple[Device | None, Any]:
    device = chosen_in(top) or worker.device
    if device is None and process.id is not None:
        device = from_id(process.id)
    scoped = thread.scope_stream(wanted(top)) if thread.streams else None
    return device, None if scoped is None else scoped.stream
