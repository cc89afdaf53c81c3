"""A dataset that a test builds from a function, and what a pass over it gives."""

import numpy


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
