"""Open, close and replace entries on the stack, in every case but the CPU's fast path."""

from __future__ import annotations

import sys
from _thread import get_ident

from .._errors import ScopeWarning
from . import hooks
from .binding import bind, follow
from .stack import (
    Binding,
    Frame,
    Root,
    binding_of,
    frames,
    is_hidden,
    make,
    new_root,
    owner_of,
    push_again,
    variable,
    wanted,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

    from .device import Device

    # A scope's open bindings that no loop hook will undo, each with the code that made it. An exit
    # in another context has no frame to find them through.
    Unhooked = dict[Binding, FrameType]

_ASYNC_CODE = 0x80 | 0x200  # CO_COROUTINE, CO_ASYNC_GENERATOR
_RESUMABLE_CODE = _ASYNC_CODE | 0x20  # and CO_GENERATOR
_OUT_OF_ORDER = (
    "A scope for {device} closed while a newer one was still open, which stays in force. The"
    " usual cause is a generator that yields inside `with device(...)`, which leaks the scope to"
    " its caller. Use @device(...) as a decorator on the generator instead."
)
_OTHER_CONTEXT = (
    "A device scope was closed in another context than the one that opened it, so it did not cover"
    " the code in between, and the opening thread may still be on its GPU. The usual cause is a"
    " synchronous FastAPI dependency that yields inside the scope: make it `async def`."
)


def enter(scope: object, device: Device, caller: FrameType, unhooked: Unhooked) -> None:
    below = variable.get()
    binding = bind(device.id, below) if device.id >= 0 else None
    frame = make(below, device, scope, caller, binding)
    frame.token = variable.set(frame)
    if binding is not None and not binding.in_task:
        unhooked[binding] = caller


def leave(scope: object, caller: FrameType, unhooked: Unhooked, on_cpu: bool) -> None:
    top = variable.get()
    frame = _find(top, scope, caller)
    if frame is None or not _pop(frame):
        _leave_elsewhere(caller, unhooked, on_cpu)
        return
    frame.caller = None  # child tasks may keep the frame, and need not keep the caller's locals
    binding = binding_of(frame)
    if frame is top:
        if binding is not None:
            unhooked.pop(binding, None)
            binding.undo(frame.parent)
        return

    above = []
    while top is not frame:
        above.append(top)
        top = top.parent
    above.reverse()
    heir = next(filter(None, map(binding_of, above)), None)
    if binding is not None and heir is not None:
        # The next scope up must now return to where this one would have. No other context can
        # close that scope, so its binding may change in place.
        heir.previous, heir.outer = binding.previous, binding.outer
    push_again(above)
    if binding is not None:
        unhooked.pop(binding, None)
        if heir is None:
            binding.undo(variable.get())
    _warn(_OUT_OF_ORDER.format(device=repr(frame.device)))


def _find(top: Frame, scope: object, caller: FrameType) -> Frame | None:
    """The entry that an exit from `caller` closes."""
    if top.caller is caller and owner_of(top) is scope:
        return top
    own = (frame for frame in frames(top) if owner_of(frame) is scope)
    if _can_suspend(caller) and _is_with_statement(caller, "__exit__"):
        return next((frame for frame in own if frame.caller is caller), None)
    # A `with` leaves from the frame that entered, but `ExitStack` and its like do not.
    last_resort = None
    for frame in own:
        entered = frame.caller
        if entered is None:  # closed already, in the context that this one was copied from
            continue
        if entered is caller or not _is_with_statement(entered, "__enter__"):
            return frame
        if last_resort is None and not _can_suspend(entered):
            last_resort = frame
    return last_resort


def _can_suspend(caller: FrameType) -> bool:
    return bool(caller.f_code.co_flags & _RESUMABLE_CODE)


def _is_with_statement(caller: FrameType, method: str) -> bool:
    """Whether this code has a `with`, and never calls `method` by name."""
    from opcode import opmap

    code = caller.f_code
    return method not in code.co_names and opmap["WITH_EXCEPT_START"] in code.co_code[::2]


def _pop(frame: Frame) -> bool:
    """Make `frame.parent` the top, unless this context merely inherited `frame`."""
    try:
        variable.reset(frame.token)
    except (ValueError, RuntimeError):  # made in another context; already used there
        return False
    return True


def _leave_elsewhere(caller: FrameType, unhooked: Unhooked, on_cpu: bool) -> None:
    binding = take(unhooked, caller)
    if binding is not None and binding.thread == get_ident():
        binding.undo(variable.get())
    # A CPU entry records nothing more than it must, so the exit's own place stands in for it.
    if binding is not None or (
        on_cpu and not caller.f_code.co_flags & _ASYNC_CODE and not hooks.in_task()
    ):
        _warn(_OTHER_CONTEXT)


def take(unhooked: Unhooked, caller: FrameType) -> Binding | None:
    """Remove the binding that an exit from `caller` closes: its own, else this thread's newest."""
    thread = get_ident()
    candidates = [
        (entered is caller, binding.thread == thread, age, binding)
        for age, (binding, entered) in enumerate(unhooked.copy().items())
        if entered is caller or not _is_with_statement(entered, "__enter__")
    ]
    if not candidates:
        return None
    binding = max(candidates)[-1]
    unhooked.pop(binding, None)
    return binding


def _warn(message: str) -> None:
    import warnings

    package = __file__.removesuffix("entries.py")
    level = 2
    while sys._getframe(level - 1).f_code.co_filename.startswith(package):
        level += 1
    warnings.warn(message, ScopeWarning, stacklevel=level)


def use(device: Device) -> None:
    """Replace the innermost scope's device, or the context's default where none is open."""
    top = target = variable.get()
    hidden = []
    while is_hidden(target):
        hidden.append(target)
        target = target.parent
    binding = binding_of(target)
    if device.id >= 0:
        moved = bind(device.id, top)
        # A scope still returns to what it found at entry.
        binding = moved if binding is None or isinstance(target, Root) else binding
    if isinstance(target, Root):
        new: Frame = new_root(device, binding if device.id >= 0 else None)
    else:
        new = make(target.parent, device, owner_of(target), target.caller, binding)
        new.token = target.token
    if device.id < 0 and wanted(new) != wanted(top):
        follow(new, top, may_await=True)
    variable.set(new)
    push_again(reversed(hidden))
