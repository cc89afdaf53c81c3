"""The loader on a real GPU: an ImageNet pipeline, bare throughput, and how much copying hides.

On that pipeline `devicestack.torch.DataLoader` must reach 1.1 times the rate of PyTorch's, and aims
at 2. `DeviceLoader` aims to hide 95% of a copy.
"""

import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy

import devicestack as ds
from support.gpus import spin

from .gpu import start_on_gpu_0, synchronized
from .harness import call, optional, race, report, size

BATCH, BATCHES = size(64, 2), size(60, 3)
IMAGE = (3, 224, 224)


class Images:
    """Items that cost nothing to make, so that collation and copying are all there is."""

    def __init__(self):
        self.stock = numpy.random.default_rng(0).random((BATCH, *IMAGE), "f")

    def __len__(self):
        return BATCH * BATCHES

    def __getitem__(self, index):
        return self.stock[index % BATCH]


def bare_copies(cupy, nbytes):
    pinned, target = cupy.cuda.alloc_pinned_memory(nbytes), cupy.empty(nbytes, "u1")

    def copy():
        for _ in range(BATCHES):
            target.data.copy_from_host_async(pinned.ptr, nbytes)

    return synchronized(copy)


def bare_collation(cupy, images, workers):
    """Threads that only stack the items into pinned memory, which any loader must do."""
    stock = images.stock
    blocks = [cupy.cuda.alloc_pinned_memory(stock.nbytes) for _ in range(workers)]

    def fill(worker):
        batch = numpy.frombuffer(blocks[worker], stock.dtype, stock.size).reshape(stock.shape)
        for _ in range(worker, BATCHES, workers):
            for row in range(BATCH):
                batch[row] = stock[row]

    def collate():
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(fill, range(workers)))

    return call(collate)


def throughput(cupy, images, workers, prefetch=2):
    options = {"batch_size": BATCH, "device": 0, "workers": workers, "prefetch": prefetch}
    loader = ds.DeviceLoader(images, thread_safe=True, **options)
    in_processes = ds.DeviceLoader(images, processes="fork", **options)
    contestants = {
        "bare pinned copy": bare_copies(cupy, images.stock.nbytes),
        "bare collation": bare_collation(cupy, images, workers),
        "thread_safe=True": synchronized(lambda: sum(map(len, loader))),
        "processes=True": synchronized(lambda: sum(map(len, in_processes))),
    }
    times = race(contestants, 2)
    report(
        f"An epoch of {BATCHES} batches, {workers} workers, prefetch={prefetch}",
        times,
        "ms",
        speed=True,
    )
    pairs = zip(times["bare collation"], times["thread_safe=True"], strict=True)
    share = statistics.median(bare / ours for bare, ours in pairs)
    print(f"  Threads have {share:.0%} of bare collation's rate. The aim is 90%.\n{loader.stats}")
    for name, found in times.items():
        rate = images.stock.nbytes * BATCHES / statistics.median(found) / 1e9
        print(f"  {name:40}{rate:10.1f} GB/s")


def overlap(cupy, images):
    """Kernels that take little longer than the copies, so that an exposed copy would show."""
    count, stream = size(24, 3), cupy.cuda.get_current_stream()
    copy_time = min(bare_copies(cupy, images.stock.nbytes)() for _ in range(3)) / BATCHES
    spin(cupy, 1)
    cycles = int(1.5 * copy_time / synchronized(lambda: spin(cupy, 10**8))() * 10**8)

    def compute(batches):
        return synchronized(lambda: [spin(cupy, cycles) for _ in batches])()

    def fed():
        # Every batch is collated before the clock starts, which leaves only the copies to hide.
        options = {"batch_size": BATCH, "device": 0, "workers": 2, "prefetch": count}
        indices = range(BATCH * (count + 1))
        batches = iter(ds.DeviceLoader(images, sampler=indices, thread_safe=True, **options))
        next(batches)
        for job in batches._window:
            job.block(None)
        stream.synchronize()
        return compute(batches)

    times = race({"kernels alone": lambda: compute(range(count)), "fed by the loader": fed}, 11)
    report(f"{count} kernels, each 1.5 times as long as a copy", times, "ms")
    pairs = zip(*times.values(), strict=True)
    hidden = [1 - (fed - alone) / (count * copy_time) for alone, fed in pairs]
    print(
        "  {1:.0%} of the copy time is hidden ({0:.0%} to {2:.0%})".format(
            *statistics.quantiles(hidden)
        )
    )


def image_folder(folder, length):
    """200 JPEGs of 500 x 375, over and over, through torchvision's usual training transforms."""
    pillow, vision, rng = (
        optional("PIL.Image"),
        optional("torchvision"),
        numpy.random.default_rng(0),
    )
    for number in range(size(200, 10)):
        coarse = pillow.fromarray(rng.integers(256, size=(24, 32, 3), dtype="u1"))
        smooth = numpy.asarray(coarse.resize((500, 375), pillow.BICUBIC), "f")
        pixels = (smooth + 12 * rng.standard_normal(smooth.shape, "f")).clip(0, 255).astype("u1")
        (path := Path(folder, f"class{number % 10}", f"{number}.jpg")).parent.mkdir(exist_ok=True)
        pillow.fromarray(pixels).save(path, quality=90)
    steps = vision.transforms
    crop_and_flip = steps.RandomResizedCrop(224), steps.RandomHorizontalFlip()
    transform = steps.Compose([*crop_and_flip, steps.ToTensor(), steps.Normalize(0.5, 0.25)])
    data = vision.datasets.ImageFolder(folder, transform)
    data.samples = [data.samples[index % len(data)] for index in range(length)]
    return data


def imagenet():
    """Whole epochs with persistent workers. The loop is the same for each, but for its import."""
    torch, ours = optional("torch"), optional("devicestack.torch")
    workers = size(14, 2)
    count = workers * size(12, 2)

    def one_epoch(loader):
        for x, y in loader:
            x, y = x.cuda(0, non_blocking=True), y.cuda(0, non_blocking=True)
        torch.cuda.synchronize(0)
        assert x.shape == (BATCH, *IMAGE)

    def compare(title, data):
        options = {"num_workers": workers, "persistent_workers": True}
        loaders = {
            "DataLoader, pin_memory=True": torch.utils.data.DataLoader(
                data, BATCH, pin_memory=True, **options
            ),
            "devicestack.torch, pin_memory=True": ours.DataLoader(
                data, BATCH, pin_memory=True, device=0, **options
            ),
            "devicestack.torch": ours.DataLoader(data, BATCH, device=0, **options),
            "DeviceLoader, new workers in each epoch": ds.DeviceLoader(
                data, batch_size=BATCH, workers=workers, processes=True, arrays="torch", device=0
            ),
        }
        times = race({name: call(lambda x=x: one_epoch(x)) for name, x in loaders.items()}, 3)
        each = {name: [one / len(data) for one in found] for name, found in times.items()}
        report(f"{title}, {workers} workers, for each sample", each, "us", speed=True)

    with tempfile.TemporaryDirectory() as folder:
        compare("ImageNet's pipeline onto the GPU", image_folder(folder, count * BATCH))
    stock = torch.rand(BATCH, *IMAGE)
    compare("Samples that cost nothing", [(stock[n % BATCH], 1) for n in range(count * BATCH)])


def main(section):
    """`python -m benchmarks.hardware` runs each section in a process of its own."""
    cupy, rehearsal = start_on_gpu_0()
    if section == "throughput":
        for workers in (2, 14):
            throughput(cupy, Images(), workers)
    elif section == "overlap":
        print("Not run: it needs a kernel.") if rehearsal else overlap(cupy, Images())
    elif optional("torchvision") and optional("torch").cuda.is_available():
        imagenet()
    else:
        print("Not run: it needs torchvision, and PyTorch with CUDA.")


if __name__ == "__main__":
    main(sys.argv[1])
