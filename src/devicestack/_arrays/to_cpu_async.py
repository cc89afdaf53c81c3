"""`to_cpu_async`.

The call itself only queues a copy of each array on that array's own GPU, which is quick. Nobody
else knows those *snapshots*, so they can travel to the host at leisure, whatever other tasks write.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Coroutine, Iterator
from typing import TYPE_CHECKING, Any, TypeVar, overload

from .. import _backends
from .._argument_types import Array
from .._backends.cuda.capture import relaxed
from .._core.background import in_thread
from .._core.device import DummyDevice
from .._core.queued_work import QueuedWork, queued_work
from .._core.thread import local
from .._errors import DeviceUnavailableError
from .._trees import holders
from . import log
from .copy_threads import Download
from .dense import GPU
from .kind import Kind
from .move_leaf import devices_in
from .sparse import SPARSE
from .transfer import HostArray, Transfer

if TYPE_CHECKING:
    from numpy.typing import NDArray

T = TypeVar("T")


@overload
def to_cpu_async(tree: HostArray) -> Coroutine[Any, Any, HostArray]: ...
@overload
def to_cpu_async(tree: Array) -> Coroutine[Any, Any, NDArray[Any]]: ...
@overload
def to_cpu_async(tree: T) -> Coroutine[Any, Any, T]: ...
def to_cpu_async(tree: Any) -> Coroutine[Any, Any, Any]:
    """`await to_cpu_async(tree)` is `to_cpu(tree)`, but other tasks run while it waits and copies.

    It works under asyncio and Trio, and can be cancelled. Each array is read as the current stream
    has it at the call, so you may write to it again at once. For that, the GPU holds a second copy
    until the transfer ends. An array that has no room for one is fetched in the call, by `to_cpu`.

    Parameters
    ----------
    tree
        As in `to_device`. A module, or an object with `__to_device__`, is moved last, by its own
        method. That runs on the caller's thread, once the work that was queued for it has ended.

    Returns
    -------
    awaitable
        It gives the tree. The arrays are in ordinary memory: only 16 MiB are ever pinned for them.

    Raises
    ------
    TypeError
        At the call, naming a leaf that would stay behind.

    Examples
    --------
    >>> import asyncio
    >>> with virtual_gpus(1):
    ...     asyncio.run(to_cpu_async({"x": xp.arange(2, device=0)}))
    {'x': array([0, 1])}
    """
    return _Fetch(Transfer(tree, DummyDevice)).finish()


class _Fetch:
    """Takes the arrays out of a transfer's hands, and gives it their host copies to finish with."""

    def __init__(self, transfer: Transfer) -> None:
        self._transfer = transfer
        self._download = Download()
        # These two are keyed by a leaf's id, as `transfer.moved` is.
        self._matrices: dict[int, tuple[Any, list[Any]]] = {}  # each with its parts on the host
        self._foreign: dict[int, tuple[Kind, Any]] = {}  # snapshots that their own library copies
        leaves = [leaf for group in transfer.pending.values() for leaf in group.values()]
        for kind in [mover for mover in transfer.pending if isinstance(mover, Kind)]:
            for leaf in transfer.pending.pop(kind).values():
                self._start(kind, leaf)
        self._queued = _queued_for(leaves)

    def _start(self, kind: Kind, leaf: Any) -> None:
        log.copying([leaf], DummyDevice)
        if _backends.active.virtual or not _backends.active.count():  # no event to wait for
            self._transfer.moved[id(leaf)] = kind.copy(leaf, DummyDevice)
        elif kind is GPU:
            self._transfer.moved[id(leaf)] = self._enqueue(leaf)
        elif kind is SPARSE:
            self._matrices[id(leaf)] = leaf, [self._enqueue(part) for part in SPARSE.parts(leaf)]
        elif (snapshot := _snapshot(kind, leaf)) is None:
            self._transfer.moved[id(leaf)] = kind.copy(leaf, DummyDevice)
        else:
            self._foreign[id(leaf)] = kind, snapshot

    def _enqueue(self, array: Any) -> Any:
        """The host array that will hold a CuPy array's values."""
        snapshot = _snapshot(GPU, array)
        return GPU.copy(array, DummyDevice) if snapshot is None else self._download.add(snapshot)

    async def finish(self) -> Any:
        for work in self._queued:
            await work.wait()
        await self._download.run()
        if self._foreign:
            await in_thread(self._copy_foreign)
        for key, (matrix, parts) in self._matrices.items():
            self._transfer.moved[key] = SPARSE.assemble(matrix, parts, DummyDevice)
        return self._transfer.run()

    def _copy_foreign(self) -> None:
        while self._foreign:
            key, (kind, snapshot) = self._foreign.popitem()
            with _beside_other_work(kind.locate(snapshot).id, _is_tensor(snapshot)):
                copy = self._transfer.moved[key] = kind.copy(snapshot, DummyDevice)
                kind.finish(copy)
                del snapshot  # freeing it may call CUDA


@contextlib.contextmanager
def _beside_other_work(gpu: int, with_pytorch: bool) -> Iterator[None]:
    """In this block, a new thread's copies wait for no other stream, and spoil no capture."""
    local.thread.move(gpu)  # and stay, because going back would make a context on GPU 0
    cuda = sys.modules["torch"].cuda if with_pytorch else None
    with relaxed(), contextlib.ExitStack() as entered:
        if _backends.active.streams() is not None:
            from .._backends.cuda.channel import side_stream

            stream = entered.enter_context(side_stream(gpu))
            if cuda is not None:
                entered.enter_context(cuda.stream(cuda.ExternalStream(stream.ptr, gpu)))
        elif cuda is not None:
            entered.enter_context(cuda.stream(cuda.Stream(gpu)))
        yield


def _snapshot(kind: Kind, array: Any) -> Any:
    """A copy on the array's own GPU. None if there is no room, or it is spread over several."""
    full = getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)
    try:
        return kind.copy(array, kind.locate(array))
    except (MemoryError, full, DeviceUnavailableError):
        return None


def _queued_for(leaves: list[Any]) -> list[QueuedWork]:
    """The work that is queued now on the streams that write these leaves."""
    if not leaves or _backends.active.virtual or not _backends.active.count():
        return []
    streams = {pair for leaf in leaves for pair in _streams_of(leaf)}
    return [queued_work(gpu, stream) for gpu, stream in streams]


def _streams_of(leaf: Any) -> Iterator[tuple[int, Any]]:
    """The GPU of each array in a leaf, with PyTorch's current stream, or with None for CuPy's."""
    for _, array in holders.contents(leaf):
        for device in devices_in(array) - {DummyDevice}:
            if _is_tensor(array):
                yield device.id, sys.modules["torch"].cuda.current_stream(device.id)
            else:
                yield device.id, None


def _is_tensor(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))
