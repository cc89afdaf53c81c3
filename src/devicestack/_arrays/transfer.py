"""Move the arrays in a tree."""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from numbers import Number
from typing import TYPE_CHECKING, Any, TypeVar, overload

from .. import _backends
from .._core.choice import as_device, existing
from .._core.device import Device, DummyDevice
from .._core.thread import on_gpu
from .._data import tree as trees
from .._data.holders import is_holder, reachable
from .._data.location import host_types, is_numpy_scalar
from .._errors import InvalidDeviceError, quote, type_name
from .._typing import Array, DeviceLike
from .kinds import kind_of
from .move import move, moves_itself, moves_whole, must_move, way_back

if TYPE_CHECKING:
    from numpy.typing import NDArray

T = TypeVar("T")
HostArray = TypeVar("HostArray", bound="NDArray[Any]")


# A bare NumPy or CuPy array changes its class as it moves. Anything else keeps its own.
@overload
def to_device(tree: Array, device: DeviceLike = None, *, copy: bool = False) -> Any: ...
@overload
def to_device(tree: T, device: DeviceLike = None, *, copy: bool = False) -> T: ...
def to_device(tree: Any, device: DeviceLike = None, *, copy: bool = False) -> Any:
    """Put every array of a tree on one device.

    Each copy follows the work queued on the source's current stream, and precedes later work on
    the target's.

    Parameters
    ----------
    tree
        An array, a PyTorch module, an object with a `__to_device__(device)` method, or a tree of
        them. A tensor stays a tensor, and a JAX array a JAX array.
    device : DeviceLike, optional
        By default, `get_device()`.
    copy : bool
        Copy even an array that is already there. Otherwise it comes back as the same object.

    Returns
    -------
    tree
        Of the same types. The original is not touched, but for objects that a method of their own
        moves in place, as a module's `.to` does. With `copy`, a module is copied first.

    Raises
    ------
    TypeError
        Before the first copy, naming a leaf that would stay behind.
    DeviceUnavailableError, MemoryError
        If the GPU is missing, or full. Nothing is kept.

    Examples
    --------
    >>> to_device({"x": numpy.arange(2), "name": "a"}, "cpu")
    {'x': array([0, 1]), 'name': 'a'}
    """
    target = existing(as_device(device))
    leaves, shape = trees.flatten(tree, moves_whole)
    if shape is None:
        check_movable(tree)
    if copy:
        leaves = with_own_copies(leaves, is_holder)
    moving = {
        id(leaf): leaf
        for at, leaf in enumerate(leaves)
        if (copy or target is not DummyDevice or type(leaf) not in host_types)
        and must_move(leaf, target, functools.partial(trees.path_of, shape, at, "tree"), copy)
    }
    if not moving and not copy:
        release_sources()
        return tree
    moved: dict[int, Any] = {}
    with contextlib.ExitStack() as undo, dropping_on_failure(moved, [target]):
        for key, leaf in moving.items():
            if is_holder(leaf):
                undo.callback(way_back(leaf))
            moved[key] = move(leaf, target)
        release_sources()
        result = trees.rebuild(shape, [moved.get(id(leaf), leaf) for leaf in leaves])
        undo.pop_all()
        return result


def with_own_copies(leaves: list[Any], wanted: Callable[[Any], bool]) -> list[Any]:
    """The leaves, with deep copies of the `wanted` ones. What those share, their copies share."""
    memo: dict[int, Any] = {}
    for leaf in filter(wanted, leaves):
        for _, value in reachable(leaf):
            # PyTorch refuses to deep-copy a tensor that has a history, but clones it.
            if getattr(type(value), "grad_fn", None) is not None and value.grad_fn is not None:
                memo.setdefault(id(value), value.clone())
    return [deepcopy(leaf, memo) if wanted(leaf) else leaf for leaf in leaves]


@overload
def to_gpu(tree: Array, device: DeviceLike = None, *, copy: bool = False) -> Any: ...
@overload
def to_gpu(tree: T, device: DeviceLike = None, *, copy: bool = False) -> T: ...
def to_gpu(tree: Any, device: DeviceLike = None, *, copy: bool = False) -> Any:
    """`to_device` for a GPU.

    Parameters
    ----------
    tree, copy
        As in `to_device`.
    device : DeviceLike, optional
        By default `"cuda"`: the nearest GPU.

    Raises
    ------
    InvalidDeviceError
        If `device` is the CPU. The other errors are `to_device`'s.
    """
    target = as_device("cuda" if device is None else device)
    if target is DummyDevice:
        raise InvalidDeviceError(
            f"to_gpu() needs a GPU, but {quote(device)} is the CPU. Call to_device() to allow both."
        )
    return to_device(tree, target, copy=copy)


@overload
def to_cpu(tree: HostArray, *, copy: bool = False) -> HostArray: ...
@overload
def to_cpu(tree: Array, *, copy: bool = False) -> NDArray[Any]: ...
@overload
def to_cpu(tree: T, *, copy: bool = False) -> T: ...
def to_cpu(tree: Any, *, copy: bool = False) -> Any:
    """`to_device` for the CPU.

    Parameters
    ----------
    tree, copy
        As in `to_device`.

    Returns
    -------
    tree
        It is ready to read.

    Raises
    ------
    TypeError
        Naming a leaf that would stay behind.
    """
    return to_device(tree, DummyDevice, copy=copy)


def check_movable(value: object) -> None:
    """For a value that is a whole tree by itself."""
    is_number = isinstance(value, Number) or is_numpy_scalar(value)
    has_method = moves_itself(value) or is_holder(value)
    if not (value is None or is_number or has_method or kind_of(value)):
        raise TypeError(
            f"Cannot move {type_name(value)} {quote(value)}: it is no array, tree or number."
            " Give its class a __to_device__(device) method that returns it moved."
        )


@contextlib.contextmanager
def dropping_on_failure(made: Any, targets: Iterable[Device]) -> Iterator[None]:
    """A handler that retries after running out of memory still holds the traceback."""
    try:
        yield
    except BaseException as error:
        made.clear()
        traceback.clear_frames(error.__traceback__)
        for target in targets if isinstance(error, MemoryError) else ():
            if target is not DummyDevice:
                with on_gpu(target.id) as memory:
                    memory.release(wait=True)
        raise


def release_sources() -> None:
    """Let go of the arrays that finished copies read. Polling with no context would create one."""
    backend = _backends.active
    if not backend.virtual and backend.has_context():
        backend.memory().release()
