"""Datasets and collate functions for both PyTorch loaders. Spawned workers can import them."""

import collections
import dataclasses
import random

import numpy
import torch
from torch.utils.data import IterableDataset, default_collate, get_worker_info

import devicestack as ds

WIDE = 1 << 13  # so many numbers travel in a block, and a few travel in the pickle
Pair = collections.namedtuple("Pair", "x y")


class Made:
    """Sample `n` is `make(n)`."""

    def __init__(self, make, count):
        self.make, self.count = make, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.make(index)


class Stream(IterableDataset):
    """It splits itself among the workers."""

    def __init__(self, make, count):
        self.make, self.count = make, count

    def __iter__(self):
        info = get_worker_info()
        first, step = (0, 1) if info is None else (info.id, info.num_workers)
        return map(self.make, range(first, self.count, step))


class Tagged(torch.Tensor):
    """A subclass that knows something, and keeps it through `.to` and `torch.stack`."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        first = args[0][0] if function is torch.stack else args[0] if args else None
        if isinstance(result, Tagged) and isinstance(first, Tagged):
            vars(result).update(vars(first))
        return result


class Graph:
    """Its `.to` works in place, and below its own attributes, as PyTorch Geometric's does."""

    def __init__(self, x):
        self.store = {"x": x}

    def to(self, device):
        self.store["x"] = self.store["x"].to(device)
        return self


class Opaque:
    """It holds a tensor, and has no `.to`."""

    def __init__(self, x):
        self.x = x


@dataclasses.dataclass
class Record:
    x: object
    name: str


def wide(n):
    return torch.full((WIDE,), n)


def labelled(n):
    return wide(n), n


def tagged(n):
    tensor = wide(n).as_subclass(Tagged)
    tensor.unit = "mm"
    return tensor


def drawn(n):
    return torch.rand(WIDE) + n, random.random(), numpy.random.rand(3), numpy.float32(n)


def nested(n):
    image = torch.full((32, 64, 3), n + 0.5).permute(2, 0, 1)
    return {"pair": Pair(image, image.bfloat16()), "text": f"{n}", "list": [n > 2, torch.ones(0)]}


def arrays(n):
    return numpy.full((WIDE // 2, 2), n, "f4").T, numpy.zeros(2, "?")


def promoted(n):
    return torch.full((WIDE,), n, dtype=torch.int32 if n % 2 else torch.float32)


def ragged(n):
    return torch.full((WIDE + 3 * (n % 5 == 3),), n)


def failing(n):
    if n % 7 == 3:
        raise KeyError(n)
    return labelled(n)


def worker_facts(n):
    info = get_worker_info()
    facts = [] if info is None else [info.id, info.num_workers, info.seed, info.dataset.count]
    return [n, getattr(info and info.dataset, "started", -1), *facts]


def note_start(worker):
    get_worker_info().dataset.started = worker + torch.randint(100, ()).item()


def scope_in_force(_):
    return ds.get_device().id, torch.empty(1).is_cpu


def wrapped_default(samples):
    return default_collate(samples)


def views(samples):
    """Tensors that share storage, and that have every kind of strides."""
    base = torch.rand(4, 3, 32, 32)
    last = base.contiguous(memory_format=torch.channels_last)
    return samples, base, base, base[1:, :, ::2], last, base[0, 0, 0, 0]


def unusual(samples):
    frozen = numpy.arange(WIDE)
    frozen.flags.writeable = False
    return {
        "samples": samples,
        "sparse": torch.eye(3).to_sparse(),
        "jagged": torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged),
        "transposed": torch.rand(WIDE, 2).T,
        "parameter": torch.nn.Parameter(torch.rand(WIDE)),
        "arrays": [frozen, frozen.reshape(2, -1).T.copy("F"), frozen[::2], numpy.array(["a"])],
        "swapped": numpy.arange(WIDE, dtype=">i4"),
        "objects": [Record(torch.rand(WIDE), "a"), Opaque(torch.rand(2)), None, {1}],
    }


def described(value, storages=None):
    """All that a user can see of a batch, and which of its tensors share a storage."""
    storages = {} if storages is None else storages
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided:
            parts = value.unbind() if value.is_nested else [value.to_dense()]
            return value.layout, [part.tolist() for part in parts]
        key = value.untyped_storage().data_ptr() if value.numel() else None
        sharing = storages.setdefault(key, len(storages)), value.storage_offset()
        form = type(value), vars(value), value.dtype, value.shape, value.stride(), value.device
        content = value.detach().cpu().as_subclass(torch.Tensor).double().numpy().tobytes()
        return form, value.requires_grad, sharing, hash(content)
    if isinstance(value, numpy.ndarray):
        return value.dtype, value.shape, value.strides, hash(value.tobytes())
    if isinstance(value, (Record, Opaque)):
        return type(value), described(vars(value), storages)
    if isinstance(value, dict):
        return type(value), {key: described(each, storages) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value), [described(each, storages) for each in value]
    return value
