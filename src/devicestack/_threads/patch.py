"""Put the wrappers on other code's threads, pools and loops, and take them off again.

That happens when a program first chooses a GPU, and in `patch_threads`. `wrappers` has what each
library needs.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Collection
from typing import Any

from .._core import loops
from .._process_changes import ProcessChange
from . import greenlets
from .importing import ImportWatcher
from .wrappers import METHODS, Wrapper, carrying, methods_of


def follow_threads() -> bool:
    """Put the wrappers on for good, so that CUDA follows a scope or a default to any thread."""
    if loops.enabled():
        ProcessChange(_change, [_wrap_libraries])
    return loops.enabled()


def _change(step: Callable[[contextlib.ExitStack], None], undos: contextlib.ExitStack) -> None:
    step(undos)


def _wrap_libraries(undos: contextlib.ExitStack) -> None:
    _patch_when_imported(METHODS, undos)


def _carry_scopes(undos: contextlib.ExitStack) -> None:
    carrying.set()
    undos.callback(carrying.clear)
    greenlets.follow(undos)
    _patch_when_imported(greenlets.MODULES, undos)


def _patch_when_imported(names: Collection[str], undos: contextlib.ExitStack) -> None:
    watcher = ImportWatcher(names, functools.partial(_patch_library, undos))
    undos.callback(watcher.stop)
    watcher.start()


def _patch_library(all_undos: contextlib.ExitStack, name: str, module: Any) -> None:
    """Patch all of a module's methods, or none. An `AttributeError` means an unknown version."""
    try:
        with contextlib.ExitStack() as undos:
            if name in greenlets.MODULES:
                greenlets.imported(name, module, undos)
            for path, wrapper in methods_of(name, module).items():
                *owners, method = path.split(".")
                _wrap(undos, functools.reduce(getattr, owners, module), method, wrapper)
            all_undos.push(undos.pop_all())
    except AttributeError as error:
        warnings.warn(
            f"devicestack does not know this version of {name.partition('.')[0]} ({error}),"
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


def patch_threads() -> ProcessChange:
    """Give scopes to the threads and jobs that Python gives none. It is the application's call.

    A `threading.Thread` then starts with the scopes of whoever calls `start`. A job gets its
    submitter's in `concurrent.futures` and `multiprocessing.pool.ThreadPool`, and greenlets keep
    their own GPU across a switch. That holds for pools made earlier and libraries imported later.
    No other context variable is carried, and it does not start CUDA.

    Threads that get a scope from Python or their library, as FastAPI's do, need no such call.

    Returns
    -------
    object
        Its `undo()`, or the end of a `with`, stops the carrying. After several calls it goes on
        until each has been undone.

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
    return ProcessChange(_change, [_wrap_libraries, _carry_scopes])
