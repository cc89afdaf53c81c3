"""Copy a batch to its GPUs ahead of use, and hand it to the consumer's stream."""

from __future__ import annotations

import traceback
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from ... import _backends
from ..._arrays import log
from ..._arrays.find_kind import GPU, HOST, MASKED, kind_of
from ..._arrays.kind import native
from ..._backends.protocol import Backend
from ..._core.device import Device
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


class TensorCopiers(dict[Device, Any]):
    """One epoch's `TensorCopier` for each GPU, made at first use, because it imports PyTorch."""

    def __missing__(self, device: Device) -> Any:
        from ..._transport.tensor_copies import TensorCopier

        return self.setdefault(device, TensorCopier(device, BACKLOG))


class Staged:
    """One batch on its way. Use it on the consumer's thread, whose streams it follows."""

    __slots__ = ("__weakref__", "_arrays", "_backend", "_copiers", "_shares", "_tensors")

    def __init__(self, shares: list[DeviceShare], copiers: TensorCopiers) -> None:
        self._shares, self._copiers = shares, copiers
        self._arrays: dict[DeviceShare, _Copy] = {}
        self._tensors: dict[DeviceShare, Any] = {}
        self._backend = _backends.active
        # Unlike `__del__`, this keeps the collector from first destroying their events and streams.
        weakref.finalize(self, _abandon, self._backend, self._arrays).atexit = False

    def start(self) -> None:
        """Start each copy that has not started, or that was made for another stream."""
        try:
            for share in self._shares:
                if share.to_copy:
                    self._start_arrays(share)
                if (share.to_tensors or share.gpu_tensors) and share not in self._tensors:
                    sources = [share.leaves[at] for at in share.to_tensors]
                    self._tensors[share] = self._copiers[share.device].start(sources)
        except Exception as error:
            # A handler that tries again with less still holds the traceback, and so this object.
            _abandon(self._backend, self._arrays)
            self._tensors.clear()
            traceback.clear_frames(error.__traceback__)
            raise

    def _start_arrays(self, share: DeviceShare) -> None:
        with on_gpu(share.device.id) as memory:
            earlier = self._arrays.get(share)
            if earlier is not None and earlier.stream == memory.stream():
                return
            if earlier is not None:
                memory.wait(earlier.done, earlier.stream)
                del self._arrays[share], earlier
            sources = [share.leaves[at] for at in share.to_copy]
            log.copying(sources, share.device)
            self._arrays[share] = _Copy(*memory.stage(sources, share.ready, BACKLOG))

    def deliver(self, convert: Callable[[Any], Any] | None) -> list[Any]:
        """One tree for each device, safe on the streams that `start` last saw."""
        for share, copy in self._arrays.items():
            with on_gpu(share.device.id) as memory:
                memory.wait(copy.done, copy.stream)
            share.replace(share.to_copy, copy.arrays)
        self._arrays.clear()
        for share, copies in self._tensors.items():
            tensors = self._copiers[share.device].deliver(copies, share.gpu_tensors)
            share.replace(share.to_tensors, tensors)
        return [deliver(share, convert) for share in self._shares]


def _abandon(backend: Backend, copies: dict[DeviceShare, _Copy]) -> None:
    """Let go of copies that nobody will read. Their memory must outlast the writes to it."""
    while copies and backend is _backends.active and backend.count():
        share, copy = copies.popitem()
        with on_gpu(share.device.id) as memory:
            memory.wait(copy.done, copy.stream)
