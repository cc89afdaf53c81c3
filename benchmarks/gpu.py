"""On a real GPU: scopes, transfers, the loader's throughput, and how much of its copying hides."""

import asyncio
import contextlib
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy

import devicestack as ds
import support
from support.gpus import spin

from .harness import call, optional, race, report, size, statement
from .loops import steps

BATCH, BATCHES = size(64, 2), size(100, 3)
IMAGE = (3, 224, 224)


class Images:
    """Items that cost nothing to make, so that collation and copying are all there is."""

    def __init__(self):
        self.stock = numpy.random.default_rng(0).random((BATCH, *IMAGE), "f")

    def __len__(self):
        return BATCH * BATCHES

    def __getitem__(self, index):
        return self.stock[index % BATCH]


def synchronized(function):
    return call(lambda: (function(), ds.gpu(0).synchronize()))


def scopes(cupy, torch):
    names = {"device": ds.device, "Device": cupy.cuda.Device, "torch": torch}
    codes = {"cupy.cuda.Device": "with Device(0): pass", "device(0)": "with device(0): pass"}
    if torch:
        codes["torch.cuda.device"] = "with torch.cuda.device(0): pass"
    else:
        codes['device(0, stream="new")'] = 'with device(0, stream="new"): pass'
    contestants = {name: statement(code, names, 20_000) for name, code in codes.items()}
    report("Enter and leave a GPU scope", race(contestants, 31))


def task_steps():
    kinds = {"unhooked": contextlib.nullcontext, "in a GPU scope": lambda number: ds.device(0)}
    for module in filter(None, (asyncio, optional("uvloop"))):
        contestants = {name: steps(module.new_event_loop, kinds[name], 100) for name in kinds}
        report(f"sleep(0) under {module.__name__}, 100 tasks", race(contestants, 21))


def transfers(cupy):
    host = numpy.ones(size(64 << 20, 64), "u1")
    array = cupy.asarray(host)
    for title, theirs, ours in (
        ("to_gpu", lambda: cupy.asarray(host), lambda: ds.to_gpu(host)),
        ("to_cpu", array.get, lambda: ds.to_cpu(array)),
    ):
        times = race({"CuPy": synchronized(theirs), title: synchronized(ours)}, 31)
        report(f"{title} of {host.nbytes >> 20} MB", times, "ms", speed=True)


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


def throughput(cupy, torch, images, workers, prefetch=2):
    loader = ds.DeviceLoader(images, batch_size=BATCH, device=0, workers=workers, prefetch=prefetch)
    contestants = {
        "bare pinned copy": bare_copies(cupy, images.stock.nbytes),
        "bare collation": bare_collation(cupy, images, workers),
        "DeviceLoader": synchronized(lambda: sum(map(len, loader))),
    }
    if torch:
        theirs = torch.utils.data.DataLoader(
            images, BATCH, num_workers=workers, pin_memory=True, persistent_workers=True
        )
        contestants["DataLoader(pin_memory=True)"] = synchronized(
            lambda: sum(len(batch.cuda(non_blocking=True)) for batch in theirs)
        )
    times = race(contestants, 5)
    report(
        f"A pass of {BATCHES} batches, {workers} workers, prefetch={prefetch}",
        times,
        "ms",
        speed=True,
    )
    pairs = zip(times["bare collation"], times["DeviceLoader"], strict=True)
    share = statistics.median(bare / ours for bare, ours in pairs)
    print(f"  The loader has {share:.0%} of bare collation's rate. The aim is 90%.\n{loader.stats}")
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
        batches = iter(ds.DeviceLoader(images, sampler=range(BATCH * (count + 1)), **options))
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


def main(section):
    """`python -m benchmarks.hardware` runs each section in a process of its own."""
    if rehearsal := support.rehearsed_gpus():
        support.simulate(rehearsal)
    ds.set_default_device(0)
    import cupy

    print(f"{ds.device_info(0)}, CuPy {cupy.__version__}")
    if section == "scopes":
        scopes(cupy, None)
        ds.set_default_device(None)  # or the unhooked loop would have a GPU too
        task_steps()
    elif section == "transfers":
        transfers(cupy)
    elif section == "throughput":
        for workers in (2, 8, 14):
            throughput(cupy, None, Images(), workers)
        # If this is faster than the last, many workers are slow for their pinned memory's size.
        throughput(cupy, None, Images(), 14, prefetch=1)
    elif section == "overlap":
        print("Not run: it needs a kernel.") if rehearsal else overlap(cupy, Images())
    elif not rehearsal and (torch := optional("torch")) and torch.cuda.is_available():
        scopes(cupy, torch)
        throughput(cupy, torch, Images(), 8)
    else:
        print("Not run: it needs PyTorch with CUDA.")


if __name__ == "__main__":
    main(sys.argv[1])
