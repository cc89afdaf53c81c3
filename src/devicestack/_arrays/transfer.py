"""Move the arrays in a tree."""

from __future__ import annotations

import contextlib
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from numbers import Number
from typing import TYPE_CHECKING, Any, TypeVar, overload

from .. import _backends
from .._argument_types import Array, DeviceLike
from .._core.choice import as_device, existing
from .._core.device import Device, DummyDevice
from .._core.thread import on_gpu
from .._errors import InvalidDeviceError, quote, type_name
from .._trees import tree as trees
from .._trees.holders import is_holder, reachable
from .._trees.location import SCALARS, array_types, host_types, is_numpy_scalar
from .kind import Mover
from .move_leaf import SelfMover, classify, move_all, needs_copy, warn_of_links

if TYPE_CHECKING:
    from numpy.typing import NDArray

T = TypeVar("T")
HostArray = TypeVar("HostArray", bound="NDArray[Any]")


# A NumPy or CuPy array changes its class as it moves. Anything else keeps its class.
@overload
def to_device(tree: Array, device: DeviceLike = None, *, copy: bool = False) -> Any: ...
@overload
def to_device(tree: T, device: DeviceLike = None, *, copy: bool = False) -> T: ...
def to_device(tree: Any, device: DeviceLike = None, *, copy: bool = False) -> Any:
    """Put every array of a tree on one device.

    Each copy follows the work queued on the source's current stream, and precedes later work on
    the target's. The source of a copy between two GPUs is held until the first transfer,
    `synchronize()` or `empty_cache()` after that copy has ended.

    Parameters
    ----------
    tree
        An array, a PyTorch module, an object with a `__to_device__(device)` method, or a tree of
        them. A tensor stays a tensor, and a JAX array a JAX array. A `Parameter` outside a module
        becomes a plain tensor, as by `.to`. A NumPy scalar is a number, and stays.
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
    ValueError
        If the tree contains itself, or is over 100 levels deep.
    DeviceUnavailableError, MemoryError
        If the GPU is missing, or full. Nothing is kept. An object that has moved in place goes
        back, unless it was spread over several devices.

    Warns
    -----
    RuntimeWarning
        Once for each class of any other leaf that holds an array, such as a deque or an optimizer.
        Likewise where a dataclass's undeclared attribute links it to arrays outside the tree.

    Examples
    --------
    >>> to_device({"x": numpy.arange(2), "name": "a"}, "cpu")
    {'x': array([0, 1]), 'name': 'a'}
    """
    return Transfer(tree, existing(as_device(device)), copy).run()


class Transfer:
    """One tree on its way to one device. Making it checks every leaf, and copies nothing yet."""

    def __init__(self, tree: Any, target: Device, copy: bool = False) -> None:
        self._tree, self._target, self._copy = tree, target, copy
        self._leaves, self._shape = trees.flatten(tree, trees.moves_whole)
        if self._shape is None:
            check_movable(tree)
        if copy and not array_types.issuperset(map(type, self._leaves)):
            self._leaves = with_own_copies(self._leaves, is_holder)
        # The leaves that have to move, each once under its id, by what moves them.
        self.pending: defaultdict[Mover, dict[int, Any]] = defaultdict(dict)
        self.moved: dict[int, Any] = {}  # what has become of a leaf, under that leaf's id
        self._classify()
        warn_of_links(self._shape, None if copy else target.id)

    def _classify(self) -> None:
        target, copy, at = self._target, self._copy, 0

        def path() -> str:
            return trees.path_of(self._shape, at, "tree")

        settled = SCALARS if copy or target is not DummyDevice else SCALARS | host_types
        for at, leaf in enumerate(self._leaves):  # noqa: B007 (`path` reads it)
            if type(leaf) not in settled:
                mover = classify(leaf)
                if needs_copy(leaf, mover, target, path, copy) and mover is not None:
                    self.pending[mover][id(leaf)] = leaf

    def run(self) -> Any:
        """Move what is pending, and give the new tree. A failure keeps nothing."""
        if not (self.pending or self.moved or self._copy):
            release_sources()
            return self._tree
        moved, target = self.moved, self._target
        with contextlib.ExitStack() as undo, dropping_on_failure(moved, [target]):
            for mover, leaves in self.pending.items():
                if isinstance(mover, SelfMover):
                    for leaf in leaves.values():
                        undo.callback(mover.way_back(leaf))
                moved.update(zip(leaves, move_all([*leaves.values()], mover, target), strict=True))
            release_sources()
            result = trees.rebuild(self._shape, [moved.get(id(x), x) for x in self._leaves])
            undo.pop_all()
            return result


def with_own_copies(
    leaves: list[Any], wanted: Callable[[Any], bool], kept: Callable[[Any], bool] | None = None
) -> list[Any]:
    """The leaves, with deep copies of the `wanted` ones. What those share, their copies share.

    The values inside them that are `kept` are not copied.
    """
    memo: dict[int, Any] = {}
    for leaf in filter(wanted, leaves):
        for _, value in reachable(leaf):
            # PyTorch refuses to deep-copy a tensor that has a history, but clones it.
            if getattr(type(value), "grad_fn", None) is not None and value.grad_fn is not None:
                memo.setdefault(id(value), value.clone())
            elif kept is not None and kept(value):
                memo[id(value)] = value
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
    """Refuse a value that is the whole tree by itself, and that nothing can move."""
    is_number = isinstance(value, Number) or is_numpy_scalar(value)
    if not (value is None or is_number or classify(value)):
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
