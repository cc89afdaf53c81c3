"""PyTorch's own workers, whose batches travel in blocks.

The seam is `collate_fn`. In a worker, ours collates into a block and returns a small message.
PyTorch puts that message on its queue, and unpickling it in the main process gives the batch. So a
batch that PyTorch discards gives its block back, as any other does.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import pickle
from collections.abc import Callable, Sequence
from multiprocessing import reduction
from typing import Any

import torch
from torch.utils.data import default_collate

from .._core.device import Device, DummyDevice
from .._loader.workers.processes.cpu_scope import enter_cpu_scope
from .._transport import pickling, tensor_copies, tensors
from .._transport.reader import BlockReader
from .._transport.shared_memory import HAS_MEMORY_FILES, Layout
from .._transport.writer import SMALL, BlockWriter
from .._trees import tree as trees
from . import _private_api

_numbers = itertools.count()
_readers: dict[int, BlockReader] = {}  # those whose workers are running


class Arguments:
    """What PyTorch's iterator reads in place of the loader, whose attributes stay the user's."""

    def __init__(self, loader: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _loader=loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class WorkersIterator(_private_api.WorkersIterator):  # type: ignore[misc]
    def __init__(self, loader: Any, device: Device) -> None:
        self.for_gpu = for_gpu = device is not DummyDevice
        pin = functools.partial(tensor_copies.pin, device.id) if for_gpu else None
        _readers[number := next(_numbers)] = BlockReader(
            loader.num_workers * loader.prefetch_factor, pin
        )
        self._drop_reader = functools.partial(_readers.pop, number, None)
        collate = loader.collate_fn
        if HAS_MEMORY_FILES:
            collate = _CollateIntoBlocks(collate, number, for_gpu)
        start = functools.partial(_start_worker, loader.worker_init_fn)
        super().__init__(Arguments(loader, collate_fn=collate, worker_init_fn=start))

    def _shutdown_workers(self) -> None:
        try:
            super()._shutdown_workers()
        finally:
            self._drop_reader()


def _start_worker(users_function: Callable[[int], None] | None, worker: int) -> None:
    enter_cpu_scope()
    if users_function is not None:
        users_function(worker)


class _CollateIntoBlocks:
    """Each worker has its own copy, which owns that worker's blocks."""

    def __init__(self, collate: Callable[[Any], Any], reader: int, for_gpu: bool) -> None:
        self._collate, self._reader, self._for_gpu = collate, reader, for_gpu
        self._writer = BlockWriter()

    def __call__(self, samples: Any) -> _Message:
        writer = self._writer
        writer.begin()
        batch = (
            self._default(samples) if self._collate is default_collate else self._collate(samples)
        )
        if self._for_gpu:
            leaves, shape = trees.flatten(batch, trees.moves_whole)
            if any(map(tensors.is_plain, leaves)):
                batch = trees.rebuild(shape, [tensors.for_gpu(writer, leaf) for leaf in leaves])
        payload = pickling.dumps(batch, writer, _Pickler)
        layout, descriptor = writer.finish()
        handle = None if descriptor is None else reduction.DupFd(descriptor)
        return _Message(self._reader, payload, layout, handle)

    def _default(self, samples: Any) -> Any:
        functions = _private_api.collate_fn_map  # a program may have registered its own
        if functions.get(torch.Tensor) is _private_api.collate_tensor_fn:
            functions = {**functions, torch.Tensor: self._stack}
        return _private_api.collate(samples, collate_fn_map=functions)

    def _stack(self, samples: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
        """Stack as PyTorch does in a worker, but into our memory. PyTorch raises any error."""
        first = samples[0]
        is_dense = first.layout == torch.strided and not (first.is_nested or first.is_quantized)
        if is_dense and first.is_cpu:
            size = len(samples) * first.nbytes
            room = self._writer.allocate(size) if size >= SMALL else None
            storage = tensors.storage_over(room) if room else tensors.new_storage(size)
            with contextlib.suppress(Exception):
                out = first.new(storage).resize_(len(samples), *first.shape)
                return torch.stack(tuple(samples), out=out)
        return _private_api.collate_tensor_fn(samples, collate_fn_map=collate_fn_map)


class _Pickler(pickling.Pickler):
    """Tensors arrive as through PyTorch's queue, and share a storage exactly when they did there.

    PyTorch moves a storage to shared memory once, and then sends only a handle. That is the better
    way for a large storage that the dataset owns, which is one that shows in a second batch, or of
    which the batch views only a part.
    """

    def reduce_array(self, value: Any) -> Any:
        if not value.dtype.isnative:  # PyTorch's protocol decides whether the bytes are swapped
            return value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return super().reduce_array(value)

    def reduce_tensor(self, value: Any) -> Any:
        if isinstance(value, torch.UntypedStorage):
            if value.is_shared() or hasattr(value, _OUTLIVES_ITS_BATCH):
                return NotImplemented
            if value.nbytes() >= SMALL:
                setattr(value, _OUTLIVES_ITS_BATCH, True)  # which is so if it is ever seen again
            return tensors.reduce_storage(value)
        if not tensors.is_plain(value):
            return NotImplemented
        if tensors.is_small_view(value):
            setattr(value.untyped_storage(), _OUTLIVES_ITS_BATCH, True)
        return tensors.reduce_plain(value)


_OUTLIVES_ITS_BATCH = "_devicestack_outlives_its_batch"


class _Message:
    """Unpickles as the batch."""

    def __init__(self, *parts: Any) -> None:
        self._parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return _open_message, self._parts


def _open_message(reader: int, payload: bytes, layout: Layout | None, handle: Any) -> Any:
    if (blocks := _readers.get(reader)) is None:  # PyTorch's pinning thread is about to stop
        return None
    opened = blocks.open(layout, None if handle is None else handle.detach())
    return pickle.loads(payload, buffers=opened.buffers)
