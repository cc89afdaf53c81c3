"""Datasets for the loader's tests, and what an epoch over them gives and leaves."""

import gc
import importlib
import multiprocessing
import os
import random
from pathlib import Path

import numpy

import devicestack as ds


class AnyDataset:
    """`read(self, index)` gives a sample, and `held` become attributes. Subclasses set `COUNT`."""

    def __init__(self, read=None, **held):
        self.read = read
        vars(self).update(held)

    def __len__(self):
        return self.COUNT

    def __getitem__(self, index):
        return self.read(self, index) if self.read else index


def values(loader):
    return numpy.concatenate(list(loader)).tolist()


class Numbers:
    """Sample `n` is `width` copies of `n`. Spawned processes can import it."""

    def __init__(self, count, width=1 << 13):
        self.count, self.width = count, width

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return numpy.full(self.width, index)


class Drawing:
    """It draws from every global generator that `libraries` names."""

    def __init__(self, libraries=("random", "numpy")):
        self.libraries = libraries

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return [_DRAWS[name]() for name in self.libraries]


_DRAWS = {
    "random": lambda: random.randrange(1000),
    "numpy": lambda: int(numpy.random.randint(1000)),
    "torch": lambda: int(importlib.import_module("torch").randint(1000, ())),
}


def on_gpu(item):
    with ds.device(0):
        return item


def add_shared(value, item):
    return item + (value.value if hasattr(value, "value") else int(value))


def resources():
    """This process's children, descriptors and mappings of the loader's shared memory."""
    gc.collect()
    mappings = Path("/proc/self/maps").read_text().count("devicestack-batch")
    return len(multiprocessing.active_children()), len(os.listdir("/proc/self/fd")), mappings


def _block_mappings():
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "devicestack-batch" in line:
            yield range(*(int(each, 16) for each in line.split()[0].split("-")))


def is_in_a_block(address):
    return any(address in mapping for mapping in _block_mappings())


def mapped_bytes():
    """How much of the loaders' shared memory this process has mapped."""
    gc.collect()
    return sum(map(len, _block_mappings()))
