"""The main process's side of the blocks: it lends their memory to batches, and gives them back."""

from __future__ import annotations

import ctypes
import os
import weakref
from typing import NamedTuple

from .shared_memory import ALIGNMENT, FREE, RETIRED, Block, Layout, Mapping, Pin, Span, address_of

# A buffer that the user may keep holds at most this many times its own size. Smaller ones are
# copied out of their block.
_MOST_OVERHEAD = 4
# How many blocks the user may hold beyond those in flight. Later batches are copied out.
_MOST_KEPT = 6
_MOST_IDLE = 2  # how many blocks may lie unused beyond those in flight
_MOST_WASTE = 64 << 20  # bytes by which a block may exceed the need of its latest batch


class _ReadersBlock(Block):
    mapping: Mapping | None = None
    largest = used = 0  # the bytes of its largest batch, which it still takes, and of its latest

    @property
    def is_pinned(self) -> bool:
        return self.mapping is not None and self.mapping.is_pinned


class Opened(NamedTuple):
    buffers: list[memoryview]  # for `pickle.loads`
    pinned: range = range(0)  # the addresses of the block, if it is pinned


class BlockReader:
    """Holds the blocks of one set of workers. One thread at a time may call `open`.

    Dropping it closes every descriptor. A batch that is still in use keeps its own block's memory.
    """

    def __init__(self, in_flight: int, pin: Pin | None, private: bool = False) -> None:
        """With `private`, writes to a batch stay in their process after a fork, as NumPy's do."""
        self._in_flight, self._pin, self._private = in_flight, pin, private
        self._process = os.getpid()
        self._blocks: dict[tuple[int, int], _ReadersBlock] = {}
        self._lent: set[tuple[int, int]] = set()
        _readers.add(self)

    @property
    def is_lending(self) -> bool:
        return bool(self._lent)

    def open(self, layout: Layout | None, descriptor: int | None) -> Opened:
        """A batch's buffers. Their block goes back to its worker when the last one is dropped."""
        if layout is None:
            return Opened([])
        key, used, spans = layout
        if descriptor is not None:
            self._blocks[key] = _ReadersBlock(descriptor)
        block = self._blocks[key]
        block.used, block.largest = used, max(used, block.largest)
        mapping = self._map(block, spans)
        view = mapping.view()
        may_lend = not mapping.is_pinned and len(self._lent) < self._in_flight + _MOST_KEPT
        self._lent.add(key)
        weakref.finalize(view.obj, _give_back, weakref.ref(self), key).atexit = False
        buffers = []
        for offset, size, for_gpu in spans:
            data = view[offset : offset + size]
            stays = for_gpu or (may_lend and size * _MOST_OVERHEAD >= block.largest)
            buffers.append(data if stays else _aligned_copy(data))
        pinned_size = mapping.size if mapping.is_pinned else 0
        return Opened(buffers, range(mapping.address, mapping.address + pinned_size))

    def _map(self, block: _ReadersBlock, spans: list[Span]) -> Mapping:
        if self._private and self._pin is None:
            return Mapping(block, block.used, private=True)
        if block.mapping is None or block.used > block.mapping.size:
            # A block that has been outgrown gets room to grow again, because pinning is slow.
            wanted = block.used if block.mapping is None else block.used * 3 // 2
            block.mapping = None  # first, because CUDA pins no page twice
            size, for_gpu = min(wanted, block.file_size()), any(span[-1] for span in spans)
            block.mapping = Mapping(block, size, pin=self._pin if for_gpu else None)
        return block.mapping

    def _give_back(self, key: tuple[int, int]) -> None:
        self._lent.discard(key)
        if (block := self._blocks.get(key)) is None:
            return
        is_oversized = block.largest > block.used * _MOST_OVERHEAD + _MOST_WASTE
        is_surplus = len(self._blocks) - len(self._lent) > self._in_flight + _MOST_IDLE
        if is_oversized or (is_surplus and not block.is_pinned):
            block.mapping = None
            os.ftruncate(block.descriptor, len(RETIRED))  # an idle worker would keep the pages
            self._retire(key)
        else:
            block.set_state(FREE)

    def _retire(self, key: tuple[int, int]) -> None:
        if (block := self._blocks.pop(key, None)) is not None:
            block.set_state(RETIRED)

    def _retire_lent_blocks(self) -> None:
        for key in self._lent.copy():
            if (block := self._blocks.get(key)) is not None and not block.is_pinned:
                self._retire(key)


def _give_back(reference: weakref.ref[BlockReader], key: tuple[int, int]) -> None:
    if (reader := reference()) is not None and reader._process == os.getpid():
        reader._give_back(key)


def _aligned_copy(data: memoryview) -> memoryview:
    """PyTorch aligns its tensors, and a math library's rounding can depend on that."""
    room = memoryview(bytearray(len(data) + ALIGNMENT))
    copy = room[-address_of(room) % ALIGNMENT :][: len(data)]
    ctypes.memmove(address_of(copy), address_of(data), len(data))  # it releases the GIL
    return copy


def _before_fork() -> None:
    """A forked process may go on reading a batch that this one drops. Never refill its block."""
    for reader in list(_readers):
        if reader._process == os.getpid():
            reader._retire_lent_blocks()


_readers: weakref.WeakSet[BlockReader] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
