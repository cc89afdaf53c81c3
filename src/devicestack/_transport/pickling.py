"""Pickle a batch, and leave its large buffers in a block.

Pickle's protocol 5 hands each buffer of a NumPy array to a callback, which is the block's writer.
`tensors` makes PyTorch's storages do the same.
"""

from __future__ import annotations

import functools
import importlib
import io
import math
import sys
from multiprocessing.reduction import ForkingPickler
from typing import IO, Any

from .._checks import import_numpy
from .writer import SMALL, BlockWriter

PROTOCOL = 5
_import = functools.cache(importlib.import_module)


def _tensors() -> Any:
    """The module `tensors`, or None in a program that has not imported PyTorch."""
    return sys.modules.get("torch") and _import(f"{__package__}.tensors")


class Pickler(ForkingPickler):
    """Pickles as `multiprocessing` does, but for tensors, which that sends through `/dev/shm`."""

    def __init__(self, file: IO[bytes], writer: BlockWriter | None = None) -> None:
        super().__init__(file, PROTOCOL, True, None if writer is None else writer.place)
        self.tensors = _tensors()
        self._ndarray = getattr(sys.modules.get("numpy"), "ndarray", None)

    def reducer_override(self, value: Any) -> Any:
        if type(value) is self._ndarray:
            return self.reduce_array(value)
        if self.tensors is not None and isinstance(value, self.tensors.TYPES):
            return self.reduce_tensor(value)
        return NotImplemented

    def reduce_array(self, value: Any) -> Any:
        """NumPy gives a strided array no buffer, and a read-only one would arrive read-only."""
        is_ready = value.flags.writeable and value.flags.forc
        return NotImplemented if is_ready else value.copy("A").__reduce_ex__(PROTOCOL)

    def reduce_tensor(self, value: Any) -> Any:
        """`value` is a tensor or a storage. NotImplemented sends it as PyTorch would."""
        return self.tensors.reduce_by_value(value)


def dumps(value: Any, writer: BlockWriter | None = None, pickler: type[Pickler] = Pickler) -> bytes:
    pickler(file := io.BytesIO(), writer).dump(value)
    return file.getvalue()


def empty_array(writer: BlockWriter, shape: tuple[int, ...], dtype: Any, least: int = SMALL) -> Any:
    """A NumPy array to collate into. It lies in the block if it has at least `least` bytes."""
    size = math.prod(shape) * dtype.itemsize
    room = writer.allocate(size) if size >= least and not dtype.hasobject else None
    return import_numpy().ndarray(shape, dtype, room)


def for_gpu(writer: BlockWriter, leaf: Any) -> Any:
    """An array or tensor that the loader will copy to a GPU, as it should be pickled.

    It then lies in the block, and stays there as it is unpickled. A leaf from outside the block is
    replaced by a copy, because some other part of the batch may lead to that leaf too.
    """
    if type(leaf) is not getattr(sys.modules.get("numpy"), "ndarray", None):
        return leaf if (tensors := _tensors()) is None else tensors.for_gpu(writer, leaf)
    if not leaf.nbytes or (leaf.flags.c_contiguous and writer.mark_for_gpu(leaf.ctypes.data)):
        return leaf
    copy = empty_array(writer, leaf.shape, leaf.dtype, least=0)
    copy[...] = leaf
    writer.mark_for_gpu(copy.ctypes.data)
    return copy
