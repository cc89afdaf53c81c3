"""What every kind of hook does around one step."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ... import _backends
from ..._errors import DeviceUnavailableError
from ..default import process

if TYPE_CHECKING:
    from ..._backends.protocol import Backend
    from ..stack import Frame


class Hook:
    """One loop's record of how the running step has moved the thread."""

    def __init__(self) -> None:
        self.backend: Backend | None = None  # None while the thread is where it rests
        self.home: int | None = None

    def moved(self, backend: Backend, previous: int | None, new_home: int | None) -> None:
        if self.backend is None:
            self.backend, self.home = backend, previous
        if new_home is not None and self.backend is backend:
            self.home = new_home

    def before(self, top: Frame) -> None:
        """Bind the GPU of the step's stack. Call it only while the thread rests."""
        gpu = top.gpu
        if gpu is None and (gpu := process.gpu) is None:
            return
        backend = _backends.active
        try:
            self.home = backend.switch(gpu)
        except DeviceUnavailableError:
            # The GPU is lost, as after a fork. Raising here would drop the step and hang its
            # task; the step's own CuPy calls will report it.
            return
        self.backend = backend

    def after(self) -> None:
        backend = self.backend
        if backend is not None:
            self.backend = None
            home = self.home
            backend.restore(process.gpu or 0 if home is None else home)
