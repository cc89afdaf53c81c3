"""Move the calling thread's CUDA device, and put it back."""

from __future__ import annotations

from _thread import get_ident

from .. import _backends
from .._errors import DeviceUnavailableError
from . import hooks
from .default import process
from .stack import Binding, Frame, root_of, variable, wanted


def bind(gpu: int, below: Frame) -> Binding:
    """Move to `gpu` for code that may `await`, so the running loop is hooked."""
    binding = move(gpu, below)
    try:
        binding.in_task = hooks.chose(binding.backend, binding.previous)
    except BaseException:
        binding.undo(below)
        raise
    return binding


def move(gpu: int, below: Frame) -> Binding:
    """Move to `gpu` for code that cannot `await`. If that fails, nothing has changed."""
    if process.unread:
        process.read_environment()
    binding = Binding()
    binding.outer = wanted(below)
    binding.thread = get_ident()
    binding.in_task = False
    binding.backend = backend = _backends.active
    binding.previous = backend.switch(gpu)
    return binding


def is_on_cpu(top: Frame) -> bool:
    """Whether a scope or `use()` chose the CPU."""
    device = top.device or root_of(top).default
    return device is not None and device.id < 0


def follow(top: Frame, below: Frame, may_await: bool) -> Binding | None:
    """Move to the GPU that `top` wants, if it wants one."""
    if process.unread:
        process.read_environment()
    gpu = wanted(top)
    if gpu is None:
        return None
    try:
        return bind(gpu, below) if may_await else move(gpu, below)
    except DeviceUnavailableError:
        # CPU work goes on although the GPU around it is lost, as it is in a forked child.
        if is_on_cpu(top):
            return None
        raise


class On:
    """Binds a GPU around the library's own calls, without opening a scope. The CPU binds none."""

    __slots__ = ("_binding", "_gpu")

    def __init__(self, gpu: int) -> None:
        self._gpu = gpu

    def __enter__(self) -> None:
        self._binding = move(self._gpu, variable.get()) if self._gpu >= 0 else None

    def __exit__(self, *exception: object) -> None:
        if self._binding is not None:
            self._binding.undo(variable.get())
