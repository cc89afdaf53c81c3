"""The process's default device, kept outside the `ContextVar` so that every thread sees it."""

from __future__ import annotations

import os
from _thread import RLock

from .. import _backends
from .._errors import DeviceError, quote
from .._names import spelling
from .._names.spec import DeviceSpec

VARIABLE = "DEVICESTACK_DEVICE"


class ProcessDefault:
    __slots__ = ("_lock", "gpu", "id", "unread", "unset")

    def __init__(self) -> None:
        self.id: int | None = None  # -1 is the CPU, None no choice
        self.gpu: int | None = None  # `id` where that is a GPU
        self.unread = True  # the environment is read at the first need, not at import
        self.unset = False  # known to be no choice
        self.renew_lock()

    def renew_lock(self) -> None:
        self._lock = RLock()

    def set(self, id: int | None) -> None:
        with self._lock:
            self.id = id
            self.gpu = id if id is not None and id >= 0 else None
            self.unread, self.unset = False, id is None

    def read_environment(self) -> None:
        if not self.unread:
            return
        id = _from_environment()
        with self._lock:
            if not self.unread:
                return
            self.set(id)
        backend = _backends.active
        # A GPU that is missing is reported where it is first used.
        if id is not None and 0 <= id < backend.count() and backend.peek() is None:
            backend.switch(id)


def _from_environment() -> int | None:
    text = os.environ.get(VARIABLE, "")
    if not text.strip():
        return None
    if spelling.is_auto(text):
        return 0 if _backends.active.count() else -1
    try:
        spec = DeviceSpec.parse(text)
        spelling.check_local(spec.job, spec.replica, spec.task, spec.type, str(spec))
    except DeviceError as error:
        raise type(error)(f"Correct or unset {VARIABLE}={quote(text)}: {error}") from None
    return spec.index or 0 if spec.type == "GPU" else -1


process = ProcessDefault()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=process.renew_lock)
