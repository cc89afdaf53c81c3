"""Who made an entry, so that an exit can find its own.

A `with` statement enters and exits in one call of a function, so its entry's *owner* is that call:
Python's frame. An entry can also be made *by hand*, as `ExitStack.enter_context` makes it. That
call then returns with the scope still open, and holding its frame would keep alive its local
variables, and those of all its callers. So the owner of such an entry is a tuple that holds none.

Python calls `__enter__` alike in both cases. Only the caller's bytecode shows which it was.
"""

from __future__ import annotations

import sys
from opcode import opmap, opname  # not lazily: generators close when nothing can be imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, FrameType
    from typing import Any

PythonFrame = type(sys._getframe())
_CACHE_SIZE = 4096
# The code that enters only by `with`, under its `id`, because hashing code is slow.
only_with: dict[int, CodeType] = {}


def owner_of(caller: Any) -> Any:
    """The owner of an entry that `caller` makes. The library's own callers stand for themselves."""
    if not isinstance(caller, PythonFrame) or id(code := caller.f_code) in only_with:
        return caller
    if not has_with(caller, "__enter__"):
        return id(caller), id(code), _id_of_self(caller)
    if len(only_with) >= _CACHE_SIZE:
        only_with.clear()
    only_with[id(code)] = code
    return caller


def _id_of_self(caller: FrameType) -> int:
    is_method = caller.f_code.co_varnames[:1] == ("self",)
    return id(caller.f_locals.get("self") if is_method else None)


def is_call(owner: Any, caller: Any) -> bool:
    """Whether `caller` is the very call that made the entry."""
    if type(owner) is tuple and isinstance(caller, PythonFrame):
        return owner[:2] == (id(caller), id(caller.f_code))
    return owner is caller


def by_hand(owner: Any) -> bool:
    """Whether a call of `__enter__` made the entry, and not a `with` that is still open."""
    if isinstance(owner, PythonFrame):  # its code may have called `__enter__` by another name
        return opname[owner.f_code.co_code[owner.f_lasti]].startswith("RETURN")
    return type(owner) is tuple


def has_same_self(owner: Any, caller: FrameType) -> bool:
    """For an entry made by hand: whether `caller` is a method of the object that made it."""
    return bool((owner[2] if type(owner) is tuple else _id_of_self(owner)) == _id_of_self(caller))


def has_with(caller: FrameType, method: str) -> bool:
    """Whether this code has a `with`, and never calls `method` by name."""
    code = caller.f_code
    return method not in code.co_names and opmap["WITH_EXCEPT_START"] in code.co_code[::2]
