"""Copy a batch to its GPUs ahead of use, and hand it to the consumer's stream."""

from __future__ import annotations

import traceback
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from ... import _backends
from ..._arrays import log
from ..._arrays.find_kind import GPU, HOST, MASKED, kind_of, of_library
from ..._arrays.kind import native
from ..._backends.protocol import Backend, Memory
from ..._core.streams import order
from ..._core.thread import on_gpu
from ..._trees import tree as trees
from ..batch.collate import has_numbers
from .pinning import DeviceShare

# How many copies may be unfinished on one GPU. A host that ran further ahead of its GPU would
# pile up pinned memory.
BACKLOG = 6


class _Copy(NamedTuple):
    arrays: list[Any]
    done: Any
    stream: Any  # the one that allocated the arrays, and gets their memory back


def deliver(share: DeviceShare, convert: Callable[[Any], Any] | None) -> Any:
    leaves = share.leaves
    for at, library, dtype in share.to_adopt:
        leaves[at] = library.adopt(leaves[at], dtype)
    if convert is not None:
        leaves = [_converted(leaf, convert) for leaf in leaves]
    return leaves[0] if share.shape is None else trees.rebuild(share.shape, leaves)


def _converted(leaf: Any, convert: Callable[[Any], Any]) -> Any:
    kind = kind_of(leaf)
    if kind is GPU:
        with on_gpu(leaf.device.id):  # DLPack orders the hand-over by the current GPU's stream
            _outlast_default_stream(leaf)
            return convert(leaf)
    if kind is not HOST and kind is not MASKED:
        return convert(leaf) if kind is not None and kind.library else leaf
    if not has_numbers(leaf.dtype):
        return leaf
    if kind is MASKED:
        raise TypeError("convert= would lose a masked array's mask. Fill in the missing values.")
    # DLPack cannot describe the others, and the caller may write to what it gets.
    plain = leaf.flags.writeable and leaf.dtype.isnative and min(leaf.strides, default=0) >= 0
    return convert(leaf if plain else leaf.astype(native(leaf.dtype), "C"))


def _outlast_default_stream(array: Any) -> None:
    """PyTorch reads a converted array on the default stream, whichever is current in CuPy.

    The current stream gets the memory back when the array is dropped, so it must then wait.
    """
    owner, gpu = _backends.active.streams(), array.device.id
    if owner is not None and (stream := owner.current(gpu)) is not owner.shared_default:
        if not owner.is_per_thread(stream):  # CUDA itself keeps that in order with the default
            weakref.finalize(array, order, owner, gpu, owner.shared_default, stream).atexit = False


class _ArrayCopies:
    """The leaves of one share that land in the backend's own arrays."""

    def __init__(self, share: DeviceShare) -> None:
        self.share, self.leaves = share, share.to_copy

    def stream(self, memory: Memory) -> Any:
        """The consumer's stream, which allocates the copies and will read them."""
        return memory.stream()

    def start(self, memory: Memory, sources: list[Any]) -> _Copy:
        return _Copy(*memory.stage(sources, self.share.ready, BACKLOG))


class _TensorCopies(_ArrayCopies):
    """The leaves that land in PyTorch's memory, which `record_stream` and its cache then cover."""

    def __init__(self, share: DeviceShare) -> None:
        self.share, self.leaves = share, tuple(at for at, _ in share.to_tensors)
        self._kind: Any = of_library("torch")

    def stream(self, memory: Memory) -> Any:
        return memory.stream(self._kind.current_stream(self.share.device))

    def start(self, memory: Memory, sources: list[Any]) -> _Copy:
        share, stream = self.share, self.stream(memory)
        pairs = zip(sources, share.to_tensors, strict=True)
        tensors = [self._kind.empty_like(each, dtype, share.device) for each, (_, dtype) in pairs]
        addresses = [tensor.data_ptr() for tensor in tensors]
        done = memory.stage_into(addresses, stream, sources, share.ready, BACKLOG)
        return _Copy(tensors, done, stream)


class Staged:
    """One batch on its way. Use it on the consumer's thread, whose streams it follows."""

    __slots__ = ("__weakref__", "_backend", "_copies", "_groups", "_shares")

    def __init__(self, shares: list[DeviceShare]) -> None:
        self._shares = shares
        self._groups = [_ArrayCopies(share) for share in shares if share.to_copy]
        self._groups += [_TensorCopies(share) for share in shares if share.to_tensors]
        self._copies: dict[_ArrayCopies, _Copy] = {}
        self._backend = _backends.active
        # Unlike `__del__`, this keeps the collector from first destroying their events and streams.
        weakref.finalize(self, _abandon, self._backend, self._copies).atexit = False

    def start(self) -> None:
        """Start each copy that has not started, or that was made for another stream."""
        try:
            for group in self._groups:
                self._start(group)
        except Exception as error:
            # A handler that tries again with less still holds the traceback, and so this object.
            _abandon(self._backend, self._copies)
            traceback.clear_frames(error.__traceback__)
            raise

    def _start(self, group: _ArrayCopies) -> None:
        share = group.share
        with on_gpu(share.device.id) as memory:
            earlier = self._copies.get(group)
            if earlier is not None and earlier.stream == group.stream(memory):
                return
            if earlier is not None:
                memory.wait(earlier.done, earlier.stream)
                del self._copies[group], earlier
            sources = [share.leaves[at] for at in group.leaves]
            log.copying(sources, share.device)
            self._copies[group] = group.start(memory, sources)

    def deliver(self, convert: Callable[[Any], Any] | None) -> list[Any]:
        """One tree for each device, safe on the streams that `start` last saw."""
        for group, copy in self._copies.items():
            with on_gpu(group.share.device.id) as memory:
                memory.wait(copy.done, copy.stream)
            for at, array in zip(group.leaves, copy.arrays, strict=True):
                group.share.leaves[at] = array
        self._copies.clear()
        return [deliver(share, convert) for share in self._shares]


def _abandon(backend: Backend, copies: dict[_ArrayCopies, _Copy]) -> None:
    """Let go of copies that nobody will read. Their memory must outlast the writes to it."""
    while copies and backend is _backends.active and backend.count():
        group, copy = copies.popitem()
        with on_gpu(group.share.device.id) as memory:
            memory.wait(copy.done, copy.stream)
