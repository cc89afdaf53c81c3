"""`with device(None):` matches the thread to the stack as it is, and pushes nothing."""

from __future__ import annotations

from sys import _getframe

from . import loops
from .choice import current
from .owner import by_hand, owner_of
from .stack import ScopeEntry, variable, wanted
from .thread import followers, local

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .device import Device
    from .thread import Undo


class _Binding:
    def __init__(self, top: ScopeEntry) -> None:
        self.top = top
        self.gpu = wanted(top)
        self.undo: Undo = local.thread.match(top)

    def leave(self) -> None:
        thread, top = local.thread, variable.get()
        if self.undo.thread is not thread:
            return
        # If entering moved nothing, the undo may lead into a scope that has closed since.
        if top is self.top or self.undo.gpu != self.gpu:
            thread.restore(self.undo)
        if wanted(top) != self.gpu or (followers and top is not self.top):  # `use()` outlasts it
            thread.match(top)


class Rebind:
    """`device(None)` has no entry to hold its undos, so this class files them by their caller."""

    def __init__(self) -> None:
        self._open: dict[Any, list[_Binding]] = {}

    def __enter__(self) -> Device:
        device, top = current(), variable.get()
        if wanted(top) is not None or followers:
            binding = _Binding(top)
            self._open.setdefault(owner_of(_getframe(1)), []).append(binding)
            loops.restore_at_step_end(binding.undo)
        return device

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        owner = self._owner(owner_of(_getframe(1)))
        if owner is not None:
            binding = self._open[owner].pop()
            if not self._open[owner]:
                del self._open[owner]
            binding.leave()

    def _owner(self, caller: Any) -> Any:
        """The caller whose entry this exit closes, or None if the entry had nothing to do."""
        if caller in self._open:
            return caller
        if by_hand(caller):  # an `ExitStack` takes this thread's newest that is no `with`
            for owner, bindings in reversed(self._open.copy().items()):
                if bindings and bindings[-1].undo.thread is local.thread and by_hand(owner):
                    return owner
        return None
