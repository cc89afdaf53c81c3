"""Classify a leaf as an array, an object that moves itself, or neither, and move it accordingly."""

from __future__ import annotations

import contextlib
import sys
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from .. import _backends
from .._checks import users_frame
from .._core.device import Device, DummyDevice
from .._core.entry import run_under
from .._core.resolve import device_of
from .._core.stack import detached, variable
from .._errors import DeviceError, type_name
from .._trees import holders
from .._trees import tree as trees
from .._trees.holders import is_holder
from .._trees.holders import moves_itself as moves_itself
from .._trees.location import SCALARS
from . import log
from .dense import Own
from .find_kind import kind_of, of_library
from .kind import Mover, working_on

_warned: weakref.WeakSet[type] = weakref.WeakSet()


class SelfMover(Mover):
    """Asks an object to move by a method of its own, which may work in place."""

    def way_back(self, leaf: Any) -> Callable[[], None]:
        """A call that takes the object back to where it is now."""
        before = devices_in(leaf)

        def go_back() -> None:
            if len(before) == 1 and devices_in(leaf) != before:
                with contextlib.suppress(Exception):  # the caller is about to see the first failure
                    self.copy(leaf, *before)

        return go_back


class _ByToDevice(SelfMover):
    def is_on(self, leaf: Any, device: Device) -> bool:
        return False  # only its own method knows what else it keeps for a device

    def obstacle(self, leaf: Any, target: Device) -> str | None:
        return None

    def copy(self, leaf: Any, target: Device) -> Any:
        gpu = None if target is DummyDevice else target.id
        result = run_under(detached(variable.get()), lambda: leaf.__to_device__(target), gpu)
        if result is None:
            raise TypeError(
                f"{type_name(leaf)}.__to_device__ returned None. Return the moved object."
            )
        return result


class _ByTo(SelfMover):
    """Moves a PyTorch module, or any other object that holds tensors and has `.to`."""

    def is_on(self, leaf: Any, device: Device) -> bool:
        return all(device_of(tensor) == device for _, tensor in holders.tensors_of(leaf))

    def obstacle(self, leaf: Any, target: Device) -> str | None:
        return of_library("torch").lacks(target)

    def copy(self, leaf: Any, target: Device) -> Any:
        gpu = max(devices_in(leaf), key=int, default=target) if target is DummyDevice else target
        log.copying((tensor for _, tensor in holders.tensors_of(leaf)), target)
        with working_on(gpu):
            moved = leaf.to(sys.modules["torch"].device(str(target)))
        moved = leaf if moved is None else moved
        for path, array in holders.arrays_in(moved):
            if (kind := kind_of(array)) is not None and not kind.is_on(array, target):
                _warn_once(
                    leaf,
                    f"{type_name(leaf)}.to left its array {path} where it was. If it belongs there,"
                    " give that class a __to_device__(device) method that calls .to.",
                )
        return moved


_BY_TO_DEVICE, _BY_TO = _ByToDevice(), _ByTo()


def classify(leaf: object) -> Mover | None:
    """What moves this leaf. None for a leaf that passes through."""
    if moves_itself(leaf):
        return _BY_TO_DEVICE
    return _BY_TO if is_holder(leaf) else kind_of(leaf)


def needs_copy(
    leaf: Any, mover: Mover | None, target: Device, path: Callable[[], str], copy: bool
) -> bool:
    """Whether the leaf's mover has work to do. An array that would stay behind is an error."""
    if mover is None:
        _warn_of_strays(leaf, None if copy else target.id, path)
        return False
    if not copy and mover.is_on(leaf, target):
        return False
    if (reason := mover.obstacle(leaf, target)) is not None:
        raise TypeError(f"Cannot copy {path()} to {_backends.label(target.id)}: {reason}")
    return True


def move_all(leaves: Sequence[Any], mover: Mover, target: Device) -> list[Any]:
    """Put on `target` leaves that `needs_copy` has passed."""
    if not isinstance(mover, SelfMover):  # what such an object copies is logged as it does so
        log.copying_each(leaves, target)
    return mover.copy_all(leaves, target)


def must_move(leaf: Any, target: Device, path: Callable[[], str], copy: bool = False) -> bool:
    """`needs_copy`, for a leaf that the caller has not classified."""
    return needs_copy(leaf, classify(leaf), target, path, copy)


def move(leaf: Any, target: Device, out: Any = None) -> Any:
    """Put on `target` one leaf that `must_move` has passed.

    For a NumPy or CuPy array, `out` may give a C-contiguous array on `target`, of the same shape
    and dtype, to copy into.
    """
    mover = classify(leaf)
    assert mover is not None
    if out is None or not isinstance(mover, Own):
        return move_all([leaf], mover, target)[0]
    log.copying([leaf], target)
    return mover.copy(leaf, target, out)


def devices_in(leaf: Any) -> set[Device]:
    """The devices of the arrays in a leaf, except devices that no backend knows."""
    found = set()
    for _, array in holders.contents(leaf):
        with contextlib.suppress(DeviceError):
            found.add(device_of(array))
    return {device for device in found if device is not None}


def _warn_of_strays(leaf: Any, target: int | None, path: Callable[[], str]) -> None:
    if type(leaf) in SCALARS or type(leaf) in _warned:
        return
    if (inside := holders.stray(leaf, target)) is not None:
        _warn_once(
            leaf,
            f"{path()}{inside} is an array, but stays where it is, because devicestack cannot move"
            f" the {type_name(leaf)} that holds it. Give that class a __to_device__(device) method,"
            " make it a dataclass, or keep it out of the tree.",
        )


def warn_of_links(shape: trees.Shape, target: int | None) -> None:
    """Warn if a record's link leads out of the tree, to an array that is not on `target`."""
    seen: set[int] = set()  # many links may lead to one parent, which is searched once
    for record, name in trees.outer_links(shape):
        if type(record) in _warned:
            continue
        if (inside := holders.stray(vars(record)[name], target, seen)) is not None:
            _warn_once(
                record,
                f"{type_name(record)}.{name}{inside} is an array, but stays where it is, because"
                f" .{name} is not a declared field, and leads to a cycle or to a"
                f" {type_name(record)}. Declare the field, or move what it refers to in the same"
                " call.",
            )


def _warn_once(leaf: Any, message: str) -> None:
    if type(leaf) not in _warned:
        warnings.warn(message, RuntimeWarning, stacklevel=users_frame()[1])
        _warned.add(type(leaf))
