"""On a real GPU: scopes, transfers, the loader's throughput, and how much of its copying hides."""

import statistics
import sys

import numpy

import devicestack as ds

from .harness import call, optional, race, report, size, statement

BATCH, BATCHES = size(64, 2), size(100, 3)
IMAGE = (3, 224, 224)
SPIN = """extern "C" __global__ void spin(long long cycles) {
    long long began = clock64();
    while (clock64() - began < cycles);
}"""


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
    contestants = {name: statement(code, names, 20_000) for name, code in codes.items()}
    report("Enter and leave a GPU scope", race(contestants, 31))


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


def throughput(cupy, torch, images, workers):
    loader = ds.DeviceLoader(images, batch_size=BATCH, device=0, workers=workers)
    contestants = {
        "bare pinned copy": bare_copies(cupy, images.stock.nbytes),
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
    report(f"A pass of {BATCHES} batches, {workers} workers", times, "ms", speed=True)
    for name, found in times.items():
        rate = images.stock.nbytes * BATCHES / statistics.median(found) / 1e9
        print(f"  {name:40}{rate:10.1f} GB/s")


def overlap(cupy, images):
    kernel = cupy.RawKernel(SPIN, "spin")
    loader = ds.DeviceLoader(images, batch_size=BATCH, device=0, workers=8)

    def compute(batches):
        # Timed from the first batch on, because nothing can hide that one's loading.
        batches = iter(batches)
        next(batches)
        cupy.cuda.get_current_stream().synchronize()
        return synchronized(lambda: [spin() for _ in batches])()

    def spin():
        kernel((1,), (1,), (numpy.int64(20_000_000),))  # about 10 ms

    contestants = {
        "kernels alone": lambda: compute(range(BATCHES)),
        "kernels fed by the loader": lambda: compute(loader),
        "copies alone": bare_copies(cupy, images.stock.nbytes),
    }
    times = race(contestants, 5)
    report("Copies behind a running kernel", times, "ms")
    alone, fed, copies = map(statistics.median, times.values())
    print(f"  {1 - (fed - alone) / copies:.0%} of the copy time is hidden")


def main():
    try:
        ds.set_default_device(0)
    except ds.DeviceUnavailableError as error:
        sys.exit(f"The GPU benchmarks need a GPU. {error}")
    import cupy

    torch = optional("torch")
    torch = torch if torch and torch.cuda.is_available() else None
    print(f"{ds.device_info(0)}, CuPy {cupy.__version__}")
    scopes(cupy, torch)
    transfers(cupy)
    images = Images()
    for workers in (2, 8):
        throughput(cupy, torch, images, workers)
    overlap(cupy, images)


if __name__ == "__main__":
    main()
