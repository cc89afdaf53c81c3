"""`to_cpu_async`.

The call itself only queues a copy of each array on that array's own GPU, which is quick. Nobody
else knows those *snapshots*, so they can travel to the host at leisure, whatever other tasks write.
"""

from __future__ import annotations

import sys
from collections.abc import Coroutine, Iterator
from typing import TYPE_CHECKING, Any, TypeVar, overload

from .. import _backends
from .._core.device import DummyDevice
from .._core.thread import local
from .._core.watch import queued_work
from .._data import holders
from .._errors import DeviceUnavailableError
from .._typing import Array
from .._waiting import in_thread
from . import log
from .dense import GPU
from .downloads import Download
from .kind import Kind
from .move import places_of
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
        streams: set[tuple[int, Any]] = set()
        for mover, leaves in list(transfer.pending.items()):
            for leaf in leaves.values():
                streams.update(_streams_of(leaf))
            if isinstance(mover, Kind):
                for leaf in transfer.pending.pop(mover).values():
                    self._start(mover, leaf)
        self._queued = [queued_work(gpu, _as_cupys(stream)) for gpu, stream in streams]

    def _start(self, kind: Kind, leaf: Any) -> None:
        log.copying([leaf], DummyDevice)
        if _backends.active.streams() is None:  # virtual GPUs have nothing to wait for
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
            for gpu in _gpus_of(snapshot):
                local.thread.move(gpu)  # or this new thread would end on GPU 0, and make a context
            copy = self._transfer.moved[key] = kind.copy(snapshot, DummyDevice)
            kind.finish(copy)


def _snapshot(kind: Kind, array: Any) -> Any:
    """A copy on the array's own GPU. None if there is no room, or it is spread over several."""
    full = getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)
    try:
        return kind.copy(array, kind.locate(array))
    except (MemoryError, full, DeviceUnavailableError):
        return None


def _gpus_of(leaf: Any) -> list[int]:
    return [place.id for place in places_of(leaf) if place is not DummyDevice]


def _streams_of(leaf: Any) -> Iterator[tuple[int, Any]]:
    """The GPU of each array in a leaf, with PyTorch's current stream, or with None for CuPy's."""
    torch: Any = sys.modules.get("torch")
    for _, array in holders.contents(leaf):
        is_tensor = isinstance(array, getattr(torch, "Tensor", ()))
        for gpu in _gpus_of(array):
            if _backends.active.streams() is not None:
                yield gpu, torch.cuda.current_stream(gpu) if is_tensor else None


def _as_cupys(stream: Any) -> Any:
    owner = _backends.active.streams()
    return None if stream is None or owner is None else owner.adopt(stream)
