"""A worker's side of its blocks: it fills one for each batch."""

from __future__ import annotations

import itertools
import os
import pickle

from .shared_memory import (
    ALIGNMENT,
    FREE,
    IN_USE,
    RETIRED,
    Block,
    Layout,
    Mapping,
    Span,
    address_of,
    new_file,
)

SMALL = 1 << 15  # a smaller buffer travels inside the pickle, which is as quick
_numbers = itertools.count()


class _WorkersBlock(Block):
    def __init__(self) -> None:
        super().__init__(new_file())
        self.set_state(FREE)
        self.key = os.getpid(), next(_numbers)
        self.was_sent = False
        self.mappings: list[Mapping] = []  # one for each length that the file has had in this batch
        self._populated = 0

    def take(self, start: int, end: int) -> memoryview:
        if not self.mappings or end > self.mappings[-1].size:
            os.ftruncate(self.descriptor, 2 * end)  # pages that nobody touches take no memory
            self.mappings.append(Mapping(self, 2 * end))
            self._populated = 0
        if end > self._populated:
            self.mappings[-1].populate(start, end)
            self._populated = end
        return self.mappings[-1].view()[start:end]


class BlockWriter:
    """Call `begin`, then `allocate` and `place` for the batch's buffers, and then `finish`."""

    def __init__(self) -> None:
        self._blocks: list[_WorkersBlock] = []
        self.begin()

    def begin(self) -> None:
        self._block: _WorkersBlock | None = None  # chosen late, when most have come back
        self._used = ALIGNMENT  # the block's state comes first
        self._spans: list[Span] = []
        self._for_gpu: set[int] = set()  # offsets

    def allocate(self, size: int) -> memoryview | None:
        """Room in this batch's block. None if the system refuses it."""
        start = -(-self._used // ALIGNMENT) * ALIGNMENT
        try:
            self._block = self._block or self._free_block()
            room = self._block.take(start, start + size)
        except OSError:
            return None
        self._used = start + size
        return room

    def offset_of(self, address: int) -> int | None:
        """Where an address lies in this batch's block, if it does."""
        for mapping in self._block.mappings if self._block else ():
            if 0 <= (offset := address - mapping.address) < mapping.size:
                return offset
        return None

    def mark_for_gpu(self, address: int) -> bool:
        """Promise that the user never sees the buffer at `address`. False if the block lacks it."""
        if (offset := self.offset_of(address)) is not None:
            self._for_gpu.add(offset)
        return offset is not None

    def place(self, buffer: pickle.PickleBuffer) -> bool:
        """A pickler's `buffer_callback`. It returns True for a buffer that stays in the pickle."""
        data = buffer.raw()
        offset = None if data.readonly or not data else self.offset_of(address_of(data))
        if offset is None:
            if len(data) < SMALL or (room := self.allocate(len(data))) is None:
                return True
            room[:] = data
            offset = self._used - len(data)
        self._spans.append((offset, len(data), offset in self._for_gpu))
        return False

    def finish(self) -> tuple[Layout | None, int | None]:
        """What the reader needs: the layout, and the descriptor of a block that is new to it."""
        if (block := self._block) is None or not self._spans:
            return None, None
        block.set_state(IN_USE)
        descriptor = None if block.was_sent else block.descriptor
        block.was_sent = True
        return (block.key, self._used, self._spans), descriptor

    def _free_block(self) -> _WorkersBlock:
        states = [(block, block.state()) for block in self._blocks]
        self._blocks = [block for block, state in states if state != RETIRED]
        for block, state in states:
            if state == FREE:
                del block.mappings[:-1]
                return block
        self._blocks.append(_WorkersBlock())
        return self._blocks[-1]
