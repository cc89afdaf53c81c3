"""`patch_threads`: put patches on other code's threads and pools, and take them off again.

`wrappers` has what each library needs.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any, Self

from . import greenlets
from .importing import ImportWatcher
from .wrappers import LIBRARIES, Wrapper

_lock = threading.RLock()


class _Patches:
    """The patches in force, and how many calls of `patch_threads` want them."""

    def __init__(self) -> None:
        self._holders = 0
        self._undos = contextlib.ExitStack()

    def hold(self) -> None:
        self._holders += 1
        if self._holders > 1:
            return
        try:
            self._undos.callback(greenlets.follow())
            watcher = ImportWatcher(LIBRARIES, self._patch_library)
            self._undos.callback(watcher.stop)
            watcher.start()
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            self._undos.close()

    def _patch_library(self, name: str, module: Any) -> None:
        """Patch all of it, or none."""
        if not self._holders:
            return
        try:
            with contextlib.ExitStack() as undos:
                LIBRARIES[name](module, functools.partial(_wrap, undos), undos)
                self._undos.push(undos.pop_all())
        except AttributeError as error:
            warnings.warn(
                f"patch_threads() does not know this version of {name.partition('.')[0]} ({error}),"
                " so scopes will not reach its threads. Give them functions made with bind().",
                RuntimeWarning,
                stacklevel=1,
            )


def _wrap(undos: contextlib.ExitStack, owner: Any, name: str, wrapper: Wrapper) -> None:
    """Replace a method, or a module's function, by `wrapper(original, *its arguments)`."""
    own = vars(owner).get(name)
    is_classmethod = isinstance(own, classmethod)
    # Not `own` itself: a tracer may have put a descriptor there, which must be bound to work.
    found = own.__func__ if isinstance(own, classmethod) else getattr(owner, name)
    active = True

    def inherited(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Looked up at each call, since another library may patch the base class later."""
        return getattr(super(owner, self), name)(*args, **kwargs)

    original: Callable[..., Any] = inherited if own is None else found

    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs) if active else original(*args, **kwargs)

    functools.update_wrapper(patched, found, updated=())
    ours: Any = classmethod(patched) if is_classmethod else patched

    def undo() -> None:
        """If another library has wrapped ours meanwhile, ours stays, and does nothing."""
        nonlocal active
        active = False
        if vars(owner).get(name) is not ours:
            return
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)

    setattr(owner, name, ours)
    undos.callback(undo)


_patches = _Patches()


class Patch:
    """One call of `patch_threads`. The patches come off when every such call has been undone."""

    def __init__(self) -> None:
        with _lock:
            _patches.hold()
        self._held = True

    def undo(self) -> None:
        """Take the patches off. Those of other libraries keep working."""
        with _lock:
            if self._held:
                self._held = False
                _patches.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch_threads() -> Patch:
    """Make scopes reach every thread of the process. It is the application's call to make.

    A `threading.Thread` then starts with the scopes of whoever calls `start`. A job gets its
    submitter's in `concurrent.futures`, `multiprocessing.pool.ThreadPool`, AnyIO and Trio, and
    greenlets keep their own GPU across a switch. An event loop is hooked when another thread gives
    it work from a GPU scope. That holds for pools made earlier and libraries imported later. No
    other context variable is carried, and it does not start CUDA.

    Returns
    -------
    object
        Its `undo()`, or the end of a `with`, takes the patches off again. After several calls
        they stay on until each has been undone.

    Warns
    -----
    RuntimeWarning
        For a version of a library that it does not know, which it leaves alone.

    Examples
    --------
    >>> from concurrent.futures import ThreadPoolExecutor as Standard
    >>> with patch_threads(), Standard() as pool, device("cpu"):
    ...     pool.submit(device_stack).result()
    (<Device cpu>,)
    """
    return Patch()
