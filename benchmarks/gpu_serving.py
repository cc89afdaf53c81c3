"""On a real GPU: requests a second through a pool, and how well new streams overlap."""

import asyncio
import functools
import time

import devicestack as ds
import support
from support.gpus import spin

from .harness import call, race, report, size

# Times the rate of the first contestant. A pool must reach 0.9 and aims at 1.2. Eight kernels on
# new streams must reach 4 and aim at 7.
SECONDS = size(0.15, 0.01)


def kernel_of(cupy, seconds):
    """A call that keeps one multiprocessor busy for that long."""
    wait = ds.gpu(0).synchronize
    spin(cupy, 1), wait()
    cycles_a_second = 10**8 / call(lambda: (spin(cupy, 10**8), wait()))()
    return functools.partial(spin, cupy, int(seconds * cycles_a_second))


def serving(make_request, clients):
    """A contestant that gives the seconds for each request, while `clients` keep asking."""

    async def main():
        request, served = make_request(), 0
        await asyncio.gather(*(request() for _ in range(clients)))
        began = time.perf_counter()

        async def client():
            nonlocal served
            while time.perf_counter() < began + SECONDS:
                await request()
                served += 1

        await asyncio.gather(*(client() for _ in range(clients)))
        return (time.perf_counter() - began) / served

    return lambda: asyncio.run(main())


def by_hand(cupy, kernel, places, own_streams):
    semaphore = asyncio.Semaphore(places)
    idle = [cupy.cuda.Stream(null=not own_streams, non_blocking=own_streams) for _ in range(places)]

    async def request():
        async with semaphore:
            with idle.pop() as stream:
                kernel()
            await asyncio.to_thread(stream.synchronize)
            idle.append(stream)

    return request


def by_pool(kernel, places, own_streams):
    pool = ds.DevicePool([0], per_device=places, stream="new" if own_streams else None)

    async def request():
        async with pool.lease():
            kernel()

    return request


def requests(cupy, seconds, places, own_streams):
    kernel = kernel_of(cupy, seconds)
    contestants = {
        "a semaphore and to_thread": lambda: by_hand(cupy, kernel, places, own_streams),
        "DevicePool": lambda: by_pool(kernel, places, own_streams),
    }
    times = race({name: serving(make, places) for name, make in contestants.items()}, 5)
    streams = "a stream each" if own_streams else "the default stream"
    report(f"Requests of {seconds * 1e6:.0f} us, {places} at once, {streams}", times, "us", True)


def overlap(cupy):
    kernel = kernel_of(cupy, 0.002)

    async def request(stream):
        with ds.device(0, stream=stream) as device:
            result = cupy.empty(1024)  # it outlives the scope, as results do
            kernel()
            await device.wait()
        return result

    def eight(stream):
        async def main():
            began = time.perf_counter()
            for _ in range(10):
                await asyncio.gather(*(request(stream) for _ in range(8)))
            return (time.perf_counter() - began) / 10

        return lambda: asyncio.run(main())

    times = race({"one after another": eight(None), "on new streams": eight("new")}, 5)
    report("Eight small kernels of 2 ms", times, "ms", speed=True)


def main():
    """No default GPU is set, so that the hand-written server's loop has none of our hooks."""
    if support.rehearsed_gpus():
        return print("Not run: it needs a kernel.")
    import cupy

    print(f"{ds.device_info(0)}, CuPy {cupy.__version__}")
    for seconds in (20e-6, 2e-3):
        for places, own_streams in ((1, False), (8, False), (8, True)):
            requests(cupy, seconds, places, own_streams)
    overlap(cupy)


if __name__ == "__main__":
    main()
