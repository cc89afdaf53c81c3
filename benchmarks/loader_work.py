"""The loader on work that people have: tensors, JPEGs, pure Python and data frames.

Batches are of 32, every contestant gives tensors, and PyTorch has one thread.
`python -m benchmarks loader` runs these after its own.

Targets, in times `DataLoader`'s rate, as a limit and an aim: JPEGs 1.1 and 1.5; pure Python 0.95
and 1.3; 600 KB samples 2 and 5; a `TensorDataset` 3 and 20; small tensors 0.7 and 1.2. A million
rows must keep 0.8 of a tenth's rate.
"""

import io
import itertools
import random
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy

import devicestack as ds

from .harness import call, optional, race, report, size

BATCH = 32


class Dataset:
    def __init__(self, length, load):
        self.length, self.load = length, load

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.load(index)


def ours(source, **options):
    """It has 2 workers, unless `options` say otherwise."""
    return ds.DeviceLoader(source, **{"batch_size": BATCH, "arrays": "torch", **options})


def theirs(source, workers, batch_size=BATCH, **options):
    return optional("torch").utils.data.DataLoader(
        source, batch_size, num_workers=workers, **options
    )


def torchdata(source):
    nodes, collate = optional("torchdata.nodes"), optional("torch").utils.data.default_collate

    def load(start):
        return collate([source[index] for index in range(start, start + BATCH)])

    starts = nodes.IterableWrapper(range(0, len(source), BATCH))
    return nodes.Loader(nodes.ParallelMapper(starts, load, 2))


def compare(title, source, loaders, rounds=9, batch_size=BATCH):
    """Whole epochs, the start of their threads or processes included."""

    def one_epoch(loader):
        assert sum(1 for _ in loader) == len(source) // batch_size

    times = race({name: call(lambda x=x: one_epoch(x)) for name, x in loaders.items()}, rounds)
    each = {name: [one / len(source) for one in found] for name, found in times.items()}
    report(f"{title}, for each sample", each, "us", speed=True)


def peers(source):
    found = {"DataLoader, 2 processes": theirs(source, 2)}
    return found | ({"torchdata, 2 threads": torchdata(source)} if optional("torchdata") else {})


def small_tensors():
    images = optional("torch").rand(BATCH * size(500, 2), 1, 28, 28)
    source = Dataset(len(images), lambda index: (images[index], index % 10))
    loaders = {"DataLoader, no workers": theirs(source, 0)}
    loaders |= {f"devicestack, workers={n}": ours(source, workers=n) for n in (0, 1)}
    compare("A 1 x 28 x 28 tensor and a label", source, loaders, 21)


def jpeg_loading():
    torch, pillow, rng = optional("torch"), optional("PIL.Image"), numpy.random.default_rng(0)
    files = []
    for _ in range(8):
        coarse = pillow.fromarray(rng.integers(256, size=(75, 100, 3), dtype="u1"))
        coarse.resize((500, 375), pillow.BICUBIC).save(file := io.BytesIO(), "JPEG", quality=90)
        files.append(file.getvalue())

    def load(index):
        left, top = random.randrange(180), random.randrange(55)
        image = pillow.open(io.BytesIO(files[index % 8])).convert("RGB")
        image = image.crop((left, top, left + 320, top + 320)).resize((224, 224), pillow.BILINEAR)
        return torch.from_numpy(numpy.array(image)).permute(2, 0, 1).float().div_(255), index % 10

    return load


def jpegs():
    source = Dataset(BATCH * size(16, 2), jpeg_loading())
    loaders = peers(source) | {
        "devicestack, processes=True": ours(source, processes=True),
        "devicestack, thread_safe=True": ours(source, thread_safe=True),
        "devicestack, default settings": ours(source),
    }
    compare("A 500 x 375 JPEG decoded, cropped and resized", source, loaders, 5)


def pure_python():
    source = Dataset(BATCH * size(100, 2), lambda n: sum(k * n % 7 for k in range(3000)))
    loaders = {
        "DataLoader, 2 processes": theirs(source, 2),
        "devicestack, processes=True": ours(source, processes=True),
    }
    compare("Pure Python", source, loaders, 11)


def large_samples():
    stock = optional("torch").rand(64, 3, 224, 224)
    source = Dataset(BATCH * size(100, 2), lambda index: (stock[index % 64], 1))
    loaders = {
        "DataLoader, 2 processes": theirs(source, 2),
        "devicestack, processes=True": ours(source, processes=True),
    }
    compare("600 KB samples that cost nothing", source, loaders, 5)


def tensor_dataset():
    torch, rows = optional("torch"), 256 * size(200, 2)
    source = torch.utils.data.TensorDataset(torch.rand(rows, 32), torch.arange(rows))
    options = {"batch_size": 256, "shuffle": True}
    loaders = {
        "DataLoader, 2 processes": theirs(source, 2, **options),
        "DataLoader, no workers": theirs(source, 0, **options),
        "devicestack, default settings": ours(source, **options),
    }
    compare("A shuffled TensorDataset, in batches of 256", source, loaders, 7, 256)


def isolation():
    torch = optional("torch")
    draws = {
        "no draw": lambda: 0.5,
        "random": lambda: random.random(),
        "numpy.random": lambda: numpy.random.rand(),
        "torch.rand": lambda: torch.rand(()),
    }
    for name, draw in draws.items():
        source = Dataset(BATCH * size(150, 2), lambda _, draw=draw: draw())
        loaders = {
            f"isolate_random={on}": ours(source, workers=0, isolate_random=on)
            for on in (False, True)
        }
        compare(f"Samples that are only {name}", source, loaders, 5)


def one_batch_epochs():
    """What is paid once for each epoch."""
    source = Dataset(BATCH, abs)
    loaders = {
        "DataLoader, 2 processes": theirs(source, 2),
        "devicestack, processes=True": ours(source, processes=True),
        "devicestack, default settings": ours(source),
    }
    times = race({name: call(lambda x=x: list(x)) for name, x in loaders.items()}, 15)
    report("An epoch of one batch", times, "ms")


def batch_time(frame):
    """A contestant that gives the seconds for a shuffled batch, once the epoch has begun."""
    count, loader = size(300, 2), ours(frame, workers=0, shuffle=True)

    def measure():
        running = iter(loader)
        next(running)
        began = time.perf_counter()
        assert sum(1 for _ in itertools.islice(running, count)) == count
        return (time.perf_counter() - began) / count

    return measure


def memory(frame):
    """The most that Python, NumPy and Arrow hold during 100 batches, beyond the frame itself."""
    arrow = optional("pyarrow")
    tracemalloc.start()
    before, most = arrow.total_allocated_bytes(), 0
    for _ in itertools.islice(ours(frame, workers=0), 100):
        most = max(most, arrow.total_allocated_bytes() - before)
    most += tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return most


def frames():
    arrow, parquet, rows = optional("pyarrow"), optional("pyarrow.parquet"), size(100_000, 400)
    values = numpy.random.default_rng(0).random(rows * 16, "f")
    table = arrow.table(
        {
            "label": numpy.arange(rows),
            "text": [f"row {n}" for n in range(rows)],
            "embedding": arrow.ListArray.from_arrays(numpy.arange(rows + 1) * 16, values),
        }
    )
    readers = {
        "Polars": lambda path: optional("polars").read_parquet(path),
        "pandas": lambda path: optional("pandas").read_parquet(path, columns=["label", "text"]),
    }
    with tempfile.TemporaryDirectory() as folder:
        paths = {f"{rows * n:,} rows": Path(folder, f"{n}.parquet") for n in (1, 10)}
        for path, times in zip(paths.values(), (1, 10), strict=True):
            parquet.write_table(arrow.concat_tables([table] * times), path, rows // 2)
        for library, read in readers.items():
            found = {name: read(path) for name, path in paths.items()}
            times = race({name: batch_time(frame) for name, frame in found.items()}, 9)
            report(f"A batch of a {library} frame read from Parquet", times, "us", speed=True)
            print("  Memory for an epoch:", *(f"{memory(x) >> 10} KiB" for x in found.values()))


NEEDS = {
    small_tensors: [],
    jpegs: ["PIL"],
    pure_python: [],
    large_samples: [],
    tensor_dataset: [],
    isolation: [],
    one_batch_epochs: [],
    frames: ["pyarrow", "polars", "pandas"],
}


def main(names=()):
    for benchmark, libraries in NEEDS.items():
        if names and benchmark.__name__ not in names:
            continue
        if missing := [name for name in ("torch", *libraries) if not optional(name)]:
            print(f"\n{benchmark.__name__} was not timed: it needs {', '.join(missing)}")
            continue
        optional("torch").set_num_threads(1)
        benchmark()


if __name__ == "__main__":
    main(sys.argv[1:])
