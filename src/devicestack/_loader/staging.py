"""Copy a batch to its GPUs ahead of use, and hand it to the consumer's stream."""

from __future__ import annotations

import traceback
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import _backends
from .._arrays import log
from .._arrays.kind import native
from .._arrays.kinds import GPU, HOST, MASKED, kind_of
from .._backends.protocol import Backend
from .._core.streams import order
from .._core.thread import on_gpu
from .._data import tree as trees
from .collate import has_numbers
from .pinning import Share

# How many copies may be unfinished on one GPU. A host that ran further ahead of its GPU would
# pile up pinned memory.
BACKLOG = 6


class _Copy(NamedTuple):
    arrays: list[Any]
    done: Any
    stream: Any  # the one that allocated the arrays, and gets their memory back


def deliver(share: Share, leaves: list[Any], convert: Callable[[Any], Any] | None) -> Any:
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


class Staged:
    """One batch on its way. Use it on the consumer's thread, whose streams it follows."""

    __slots__ = ("__weakref__", "_backend", "_copies", "_shares")

    def __init__(self, shares: list[Share]) -> None:
        self._shares = shares
        self._copies: dict[int, _Copy] = {}
        self._backend = _backends.active
        # Unlike `__del__`, this keeps the collector from first destroying their events and streams.
        weakref.finalize(self, _abandon, self._backend, self._copies).atexit = False

    def start(self) -> None:
        """Start each copy that has not started, or that was made for another stream."""
        try:
            for at, share in enumerate(self._shares):
                if share.to_copy:
                    self._start(at, share)
        except MemoryError as error:
            # A handler that tries again with less still holds the traceback, and so this object.
            _abandon(self._backend, self._copies)
            traceback.clear_frames(error.__traceback__)
            raise

    def _start(self, at: int, share: Share) -> None:
        with on_gpu(share.device.id) as memory:
            earlier = self._copies.get(at)
            if earlier is not None and earlier.stream == memory.stream():
                return
            if earlier is not None:
                memory.wait(earlier.done, earlier.stream)
                del self._copies[at], earlier
            sources = [share.leaves[leaf] for leaf in share.to_copy]
            log.copying(sources, share.device)
            self._copies[at] = _Copy(*memory.stage(sources, share.ready, BACKLOG))

    def deliver(self, convert: Callable[[Any], Any] | None) -> list[Any]:
        """One tree for each device, safe on the streams that `start` last saw."""
        results = []
        for at, share in enumerate(self._shares):
            leaves = share.leaves
            if share.to_copy:
                copy = self._copies[at]
                with on_gpu(share.device.id) as memory:
                    memory.wait(copy.done)
                leaves = leaves.copy()
                for leaf, array in zip(share.to_copy, copy.arrays, strict=True):
                    leaves[leaf] = array
            results.append(deliver(share, leaves, convert))
        self._copies.clear()
        return results


def _abandon(backend: Backend, copies: dict[int, _Copy]) -> None:
    """Let go of copies that nobody will read. Their memory must outlast the writes to it."""
    while copies and backend is _backends.active and backend.count():
        copy = copies.popitem()[1]
        with on_gpu(copy.arrays[0].device.id) as memory:
            memory.wait(copy.done, copy.stream)
