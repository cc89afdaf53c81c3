"""Every short cut in the library. With DEVICESTACK_PLAIN=1 this file is not imported.

It defines no behaviour. Each function here replaces a plain one, does the ordinary case with the
calls written out, and hands every other case to the plain one before it has changed anything.
Ordinary means a `with` statement, CuPy on real CUDA, a thread that has a GPU already, no stream,
and no `steer`.
"""

from __future__ import annotations

import os
from sys import _getframe, modules

from .. import _backends
from .._backends.cuda import torch_device
from . import exit_matching, loops, scope
from .block import Enterable
from .choice import cache
from .device import Device
from .entry import leave
from .exits import close_anywhere, finish_below
from .loops.hook import Hook
from .owner import only_with
from .scope import Scope
from .stack import CLOSED, OPEN, ScopeEntry, process, variable
from .thread import Undo, followers, local

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_get, _set, _reset = variable.get, variable.set, variable.reset
_cuda, _new, _listeners = _backends.cuda, object.__new__, loops.listeners
_plain_device, _plain_step = scope.device, Hook.step


def _no_cuda(gpu: int | None = None) -> int:
    """Stands for both calls below until CUDA has been seen to work, and in a forked child."""
    return 0


# Asking for the thread's CUDA context costs what asking for its GPU does, and also shows when it
# has none. So these are CUDA's two calls, and the GPU of each context that has been seen.
_context: Any = _no_cuda
_set_gpu: Any = _no_cuda
_gpu_of: dict[int, int] = {}
# PyTorch's calls (see `torch_device`), once the program has started its CUDA. `_set_gpu` is then
# PyTorch's too.
_exchange: Any = None
_defer: Any = None
_latest_with: Any = None  # the code that was last found in `only_with`


def _learn(context: int, gpu: int | None) -> None:
    """The plain code has found that a thread with this context was on `gpu`."""
    global _context, _set_gpu
    if gpu is not None and (calls := _cuda.direct_calls()) is not None:
        _context, _set_gpu = calls[0], _set_gpu if _exchange else calls[1]
        if context:
            _gpu_of[context] = gpu


def _use_torch() -> bool:
    global _set_gpu, _exchange, _defer
    torch = torch_device.calls()
    _set_gpu, _defer = torch._cuda_setDevice, torch._cuda_maybeExchangeDevice
    _exchange = torch._cuda_exchangeDevice
    return True


def _find_asyncio() -> Any:
    """Stands for asyncio's own function, which is in C, until something has imported that."""
    global _asyncio_loop
    if "asyncio" not in modules:
        return None
    _asyncio_loop = getattr(modules["asyncio"], "_get_running_loop", _find_asyncio)
    return loops.asyncio_loop()


_asyncio_loop: Any = _find_asyncio


def _forget() -> None:
    global _context, _set_gpu, _exchange
    _context = _set_gpu = _no_cuda
    _exchange = None
    _gpu_of.clear()


def device(spec: Any, stream: Any = None) -> Scope:
    if stream is None and (type(spec) is str or type(spec) is int) and spec in cache:
        new = Scope()
        new._choice = cache[spec]
        new._stream = None
        new._entries = {}
        return new
    return _plain_device(spec, stream)


def __enter__(self: Any) -> Any:
    global _latest_with
    chosen = self._choice if type(self) is Scope and self._stream is None else self
    caller = _getframe(1)
    if type(chosen) is not Device or followers:
        return self._enter(caller)
    if (code := caller.f_code) is not _latest_with:
        if id(code) not in only_with:
            return self._enter(caller)
        _latest_with = code
    gpu, parent = chosen.id, _get()
    if gpu >= 0:
        if process.unread or _backends.active is not _cuda:
            return self._enter(caller)
        context = _context()
        if parent.streams or gpu not in _cuda.bound or context not in _gpu_of:
            self._enter(caller)
            _learn(context, getattr(_get().undo, "gpu", None))
            return chosen
    entry = ScopeEntry()
    entry.parent = parent
    entry.scope = self
    entry.device = chosen
    entry.gpu = gpu if gpu >= 0 else parent.gpu
    entry.binds_gpu = gpu >= 0
    entry.streams = parent.streams
    entry.default = entry.own_stream = entry.undo = entry.hook = None
    entry.has_pending_below = False
    entry.owner = caller
    entry.state = OPEN
    entry.token = _set(entry)
    if gpu < 0:
        if not (loops.in_task() if "trio" in modules else _asyncio_loop()):
            self._entries[entry] = None
        return chosen
    try:
        undo = _new(Undo)
        undo.thread = thread = local.thread
        undo.gpu = home = _gpu_of[context]
        undo.streams = thread.streams
        undo.announced = undo.torch_gpu = None
        undo.backend = _cuda
        undo.default_gpu = process.gpu
        entry.undo = undo
        if _exchange or (
            "torch.cuda" in modules
            and getattr(modules["torch.cuda"], "_initialized", 0)
            and _use_torch()
        ):
            undo.torch_gpu = _exchange(gpu)
        elif home != gpu:
            _set_gpu(gpu)
        if _asyncio_loop() or "trio" in modules or _listeners:
            entry.hook = loops.restore_at_step_end(undo)
    except BaseException:
        close_anywhere(entry)
        raise
    if entry.hook is None:
        self._entries[entry] = None
    return chosen


def __exit__(self: Any, kind: object, error: object, traceback: object) -> None:
    entry = _get()
    if kind is not None or entry.scope is not self or entry.owner is not _getframe(1):
        return exit_matching.close(self, _getframe(1))
    undo = entry.undo
    if followers or not (
        undo is None
        or (  # setting the GPU is all that it takes to leave
            undo.backend is _cuda
            and undo.gpu is not None
            and undo.default_gpu == process.gpu
            and undo.streams is local.thread.streams
            and entry.own_stream is None
            and _set_gpu is not _no_cuda
            and (
                _exchange
                or "torch.cuda" not in modules
                or not getattr(modules["torch.cuda"], "_initialized", 0)
                or _use_torch()
            )
        )
    ):
        return None if leave(entry) else exit_matching.close(self, _getframe(1))
    try:
        _reset(entry.token)
    except (TypeError, ValueError, RuntimeError):
        return exit_matching.close(self, _getframe(1))
    entry.state = CLOSED
    entry.owner = entry.token = None
    self._entries.pop(entry, None)
    if undo is not None:
        _set_gpu(undo.gpu)
        if undo.torch_gpu is not None and undo.torch_gpu != undo.gpu:
            _defer(undo.torch_gpu)
    parent = entry.parent
    if parent.state is not OPEN or parent.has_pending_below:
        finish_below(entry)


def step(hook: Hook, top: ScopeEntry, callback: Any, args: tuple[Any, ...]) -> Any:
    gpu = top.gpu
    if (
        gpu is None
        or top.streams
        or followers
        or hook.running is not None
        or _backends.active is not _cuda
    ):
        return _plain_step(hook, top, callback, args)
    try:
        home = torch_home = _gpu_of[_context()]
        if _exchange or (
            "torch.cuda" in modules
            and getattr(modules["torch.cuda"], "_initialized", 0)
            and _use_torch()
        ):
            torch_home = _exchange(gpu)
        else:
            _set_gpu(gpu)
    except Exception:
        home = None
    if home is None:
        _learn(_context(), _cuda.peek())
        return _plain_step(hook, top, callback, args)
    hook.running = callback
    try:
        return callback(*args) if args else callback()
    finally:
        hook.running = None
        if hook.undo is None:
            _set_gpu(home)
            if torch_home != home:
                _defer(torch_home)
        else:  # the step has moved the thread itself
            hook.undo = hook.undo.with_gpu(home, torch_home)
            hook.end()


def wrap_call_soon(hook: Hook, loop: Any, unwrapped: Any, wrapped: Any) -> Any:
    """A task schedules each of its steps through this, so it makes no object for the callback."""
    in_debug_mode = loop.get_debug

    def run(callback: Any, *args: Any) -> None:
        try:
            step(hook, _get(), callback, args)
        except Exception:
            run.__qualname__ = repr(callback)  # the loop reports the error under this name
            raise

    def call_soon(callback: Any, *args: Any, context: Any = None) -> Any:
        if in_debug_mode():
            return wrapped(callback, *args, context=context)
        if args:
            return unwrapped(run, callback, *args, context=context)
        return unwrapped(run, callback, context=context)

    return call_soon


device.__doc__, device.__annotations__ = _plain_device.__doc__, _plain_device.__annotations__
vars(device)["__wrapped__"] = _plain_device  # where `inspect` and `typing` look
for _owner, _function in (
    (scope, device),
    (Enterable, __enter__),
    (Enterable, __exit__),
    (Hook, step),
    (Hook, wrap_call_soon),
):
    setattr(_owner, _function.__name__, _function)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
