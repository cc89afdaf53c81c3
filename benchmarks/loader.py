"""The loader on the CPU, with 2 workers and batches of 32, against its peers.

In the first tables every contestant loads a batch at a time, in order, and ends with one NumPy
array for each batch.

Limits: NumPy work at the pool's rate; a shuffled array 20 times `DataLoader`'s; a data frame half
an array's.
"""

import collections
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy

import devicestack as ds

from . import loader_work
from .harness import call, optional, race, report, size

WORKERS, BATCH, IN_FLIGHT = 2, 32, 4


class Items:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length


class Trivial(Items):
    def __getitem__(self, index):
        return index


class Heavy(Items):
    """600 KB and about 1 ms of NumPy, which releases the GIL."""

    image = numpy.linspace(0, 1, 150_000, dtype="f")

    def __getitem__(self, index):
        return numpy.cos(numpy.exp(numpy.sin(numpy.tanh(self.image + index))))


class PurePython(Items):
    def __getitem__(self, index):
        total = 0
        for number in range(4000):
            total += number * index % 7
        return total


class Batches:
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items) // BATCH

    def __getitem__(self, number):
        items = self.items
        return numpy.array([items[i] for i in range(number * BATCH, (number + 1) * BATCH)])


def plain_loop(batches):
    return map(batches.__getitem__, range(len(batches)))


def hand_written_pool(batches):
    with ThreadPoolExecutor(WORKERS) as pool:
        jobs = (pool.submit(batches.__getitem__, number) for number in range(len(batches)))
        window = collections.deque(itertools.islice(jobs, IN_FLIGHT))
        while window:
            batch = window.popleft().result()
            window.extend(itertools.islice(jobs, 1))
            yield batch


def devicestack(batches):
    return ds.DeviceLoader(batches.items, batch_size=BATCH, workers=WORKERS, thread_safe=True)


def torch_dataloader(batches):
    # Tensors cross between processes in shared memory, which is its fast way.
    return optional("torch.utils.data").DataLoader(batches, batch_size=None, num_workers=WORKERS)


def torchdata_nodes(batches):
    nodes = optional("torchdata.nodes")
    numbers = nodes.IterableWrapper(range(len(batches)))
    mapper = nodes.ParallelMapper(numbers, batches.__getitem__, WORKERS)
    return nodes.Loader(mapper)


def spdl(batches):
    builder = optional("spdl.pipeline").PipelineBuilder().add_source(range(len(batches)))
    builder.pipe(batches.__getitem__, concurrency=WORKERS, output_order="input").add_sink(IN_FLIGHT)
    pipeline = builder.build(num_threads=WORKERS)
    with pipeline.auto_stop():
        yield from pipeline


def compare(title, items, contestants):
    def one_epoch(make):
        delivered = sum(len(batch) for batch in make(Batches(items)))
        assert delivered == len(items), (make.__name__, delivered)

    times = race({make.__name__: call(lambda m=make: one_epoch(m)) for make in contestants}, 11)
    per_item = {name: [each / len(items) for each in found] for name, found in times.items()}
    report(f"{title}, for each item", per_item, "us", speed=True)


def epochs(title, length, contestants):
    def one_epoch(make):
        assert sum(1 for _ in make()) == length // BATCH

    times = race(
        {name: call(lambda m=make: one_epoch(m)) for name, make in contestants.items()}, 11
    )
    report(
        f"{title}, for each item",
        {n: [t / length for t in ts] for n, ts in times.items()},
        "us",
        True,
    )


class Lists(Batches):
    def __getitem__(self, number):
        items = self.items
        return list([items[i] for i in range(number * BATCH, (number + 1) * BATCH)])  # noqa: C411


def sources():
    length, options = BATCH * size(2000, 4), {"batch_size": BATCH, "workers": WORKERS}
    lists, data = Lists(Trivial(length)), optional("torch.utils.data")
    contestants = {
        "hand_written_pool": lambda: hand_written_pool(lists),
        "devicestack": lambda: ds.DeviceLoader(
            lists.items, collate=list, thread_safe=True, **options
        ),
    }
    if data:
        contestants["torch_dataloader"] = lambda: data.DataLoader(
            lists.items, BATCH, num_workers=WORKERS, collate_fn=list
        )
    if optional("torchdata"):
        contestants["torchdata_nodes"] = lambda: torchdata_nodes(lists)
    epochs("Trivial items with collate=list", length, contestants)

    array = numpy.random.default_rng(0).random((length, 8))
    contestants = {"devicestack": lambda: ds.DeviceLoader(array, shuffle=True, **options)}
    if data:
        theirs = {
            f"DataLoader, {n} workers": lambda n=n: data.DataLoader(
                array, BATCH, True, num_workers=n
            )
            for n in (WORKERS, 0)
        }
        epochs("A shuffled NumPy array", length, theirs | contestants)
    if pandas := optional("pandas"):
        frame = pandas.DataFrame(array)
        contestants["the same, as a data frame"] = lambda: ds.DeviceLoader(
            frame, shuffle=True, **options
        )
        epochs("A shuffled array of 8 columns", length, contestants)


def main():
    libraries = {"torch": torch_dataloader, "torchdata": torchdata_nodes, "spdl": spdl}
    peers = [make for name, make in libraries.items() if optional(name)]
    trivial, heavy = Trivial(BATCH * size(3000, 4)), Heavy(BATCH * size(40, 2))
    compare("Trivial items", trivial, [hand_written_pool, devicestack, *peers])
    compare("NumPy work, 600 KB", heavy, [plain_loop, hand_written_pool, devicestack, *peers])
    sources()
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        pure = PurePython(BATCH * size(400, 2))
        compare("Pure Python, without the GIL", pure, [plain_loop, hand_written_pool, devicestack])
    loader_work.main()


if __name__ == "__main__":
    main()
