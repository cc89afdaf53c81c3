"""Pickle PyTorch's tensors so that their storages travel as buffers."""

from __future__ import annotations

import functools
import importlib
import pickle
from typing import Any

from .shared_memory import view_of
from .writer import SMALL, BlockWriter

torch: Any = importlib.import_module("torch")
TYPES = torch.Tensor, torch.UntypedStorage
_PROTOCOL = 5
_CPU = torch.device("cpu")


def is_plain(value: Any) -> bool:
    """Whether `value` is a dense CPU tensor that is nothing more than its elements and strides."""
    if type(value) is not torch.Tensor or not value.is_cpu or value.layout != torch.strided:
        return False
    is_special = value.is_nested or value.is_quantized or value.is_conj() or value.is_neg()
    return not (is_special or value.requires_grad or vars(value))


def new_storage(size: int) -> Any:
    return torch.UntypedStorage(size, device=_CPU)


def storage_over(buffer: Any) -> Any:
    """A storage that uses a buffer's memory, and keeps the buffer alive."""
    return torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()


def copy_into(buffer: Any, tensor: Any) -> Any:
    """A copy in `buffer`, which has just the size. Its strides are those that `.to` would give."""
    strides = torch.empty_like(tensor, device="meta").stride()
    empty = _tensor(storage_over(buffer), _name_of(tensor.dtype), 0, tensor.shape, strides)
    return empty.copy_(tensor)


def for_gpu(writer: BlockWriter, leaf: Any) -> Any:
    """See `pickling.for_gpu`."""
    if not is_plain(leaf) or not leaf.numel():
        return leaf
    if not writer.mark_for_gpu(leaf.untyped_storage().data_ptr()):
        if (room := writer.allocate(leaf.nbytes)) is not None:
            writer.mark_for_gpu((leaf := copy_into(room, leaf)).data_ptr())
    return leaf


def is_small_view(tensor: Any) -> bool:
    """Whether a tensor is a small part of its storage, as one row of a dataset's tensor is."""
    return bool(tensor.untyped_storage().nbytes() > 2 * tensor.nbytes + SMALL)


def reduce_plain(tensor: Any) -> Any:
    """Tensors that share a storage still do when they are unpickled."""
    form = _name_of(tensor.dtype), tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    return _tensor, (tensor.untyped_storage(), *form)


def reduce_storage(storage: Any) -> Any:
    if storage.device != _CPU or not (size := storage.nbytes()):
        return NotImplemented
    return _storage, (pickle.PickleBuffer(view_of(storage.data_ptr(), size, storage)),)


def reduce_by_value(value: Any) -> Any:
    """Reduce a tensor or a storage so that nothing goes through `/dev/shm`."""
    if isinstance(value, torch.UntypedStorage):
        return reduce_storage(value)
    if not is_plain(value):
        return value.__reduce_ex__(_PROTOCOL) if value.is_cpu else NotImplemented
    return reduce_plain(value.clone() if value.untyped_storage().nbytes() > value.nbytes else value)


@functools.cache
def _name_of(dtype: Any) -> str:
    """Pickling a dtype itself would import `torch` on each side, for each batch."""
    return str(dtype).removeprefix("torch.")


def _tensor(storage: Any, dtype: str, offset: int, shape: Any, strides: Any) -> Any:
    tensor = torch.empty(0, dtype=getattr(torch, dtype), device=_CPU)
    return tensor.set_(storage, offset, shape, strides)


def _storage(buffer: Any) -> Any:
    """A buffer that came inside the pickle is copied, to have the alignment of any other tensor."""
    data = torch.frombuffer(buffer, dtype=torch.uint8)
    return (data.clone() if type(buffer) is bytearray else data).untyped_storage()
