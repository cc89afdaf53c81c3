"""What new streams, `wait()` and leases cost, through real CuPy on simulated GPUs.

Each ratio compares two ways of making the same simulated calls. The times are not a GPU's.

Waits and waiting leases must use fewer than 10 threads, and a GPU keeps 32 idle streams.
"""

import asyncio
import contextlib
import gc
import sys
import threading
import time

import devicestack as ds
import support

from .harness import race, report, size, statement


async def threads_for_waits(gpus, count, timeout):
    async def wait(device):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await device.wait()

    support.eventually(lambda: threading.active_count() == 1)
    with ds.device(1, stream="new") as device:
        release = gpus.hold()
        waits = [asyncio.create_task(wait(device)) for _ in range(count)]
        await (asyncio.sleep(0) if timeout is None else asyncio.wait(waits))
        threads = threading.active_count() - 1
        release.set()
        await asyncio.wait(waits)
    return threads


async def threads_for_leases(gpus, count):
    pool, releases = ds.DevicePool("all", per_device=2), []

    async def request():
        async with pool.lease():
            if len(releases) < 8:
                releases.append(gpus.hold())

    support.eventually(lambda: threading.active_count() == 1)
    tasks = [asyncio.create_task(request()) for _ in range(count + 8)]
    while pool.waiting < count or len(releases) < 8:
        await asyncio.sleep(0)
    threads = threading.active_count() - 1
    for release in releases:
        release.set()
    await asyncio.wait(tasks)
    return threads


async def left_by_a_burst(cupy, count, nbytes):
    async def request():
        with ds.device(2, stream="new"):
            cupy.empty(nbytes, "u1")
            await together.wait()

    together = asyncio.Barrier(count)
    await asyncio.gather(*(request() for _ in range(count)))
    gc.collect()
    streams = sum(type(x) is cupy.cuda.Stream and x.device_id == 2 for x in gc.get_objects())
    return streams, ds.memory_stats(2).cached // nbytes


def bounds(gpus):
    count = size(2000)
    waiting = asyncio.run(threads_for_waits(gpus, count, None))
    timed_out = asyncio.run(threads_for_waits(gpus, count // 2, 0))
    streams, blocks = asyncio.run(left_by_a_burst(gpus.module, 200, 256 << 10))
    print("\nBounds, on simulated GPUs")
    print(f"  threads for {count} wait() calls on one busy stream: {waiting}")
    print(f"  threads after {count // 2} that timed out, while it is still busy: {timed_out}")
    leased = asyncio.run(threads_for_leases(gpus, count // 2))
    print(f"  threads while {count // 2} leases wait for four busy GPUs: {leased}")
    print(f"  after 200 requests at once: {streams} streams and {blocks} cached blocks")


def requests(guard, count):
    """A contestant that gives the seconds for each of `count` requests, which all come at once."""

    async def main():
        enter = guard()

        async def request():
            async with enter():
                await asyncio.sleep(0)

        tasks = [asyncio.create_task(request()) for _ in range(count)]
        began = time.perf_counter()
        await asyncio.gather(*tasks)
        return (time.perf_counter() - began) / count

    return lambda: asyncio.run(main())


def by_hand(waits):
    def guard():
        semaphore = asyncio.Semaphore(2)

        @contextlib.asynccontextmanager
        async def enter():
            async with semaphore:
                with ds.device(1, stream="new") as device:
                    yield
                    if waits:
                        await device.wait()

        return enter

    return guard


def leases():
    def guard():
        return ds.DevicePool([1], per_device=2, stream="new").lease

    count = size(500)
    contestants = {
        "a semaphore and a new stream": requests(by_hand(waits=False), count),
        "the same, with wait()": requests(by_hand(waits=True), count),
        "a lease": requests(guard, count),
    }
    report("One request", race(contestants, 11), "us")
    contestants = {f"{n} waiting": requests(guard, n) for n in (count, 10 * count)}
    report("One lease", race(contestants, 7), "us")


def free_hook(cupy):
    with ds.device(1):
        given = cupy.cuda.Stream(non_blocking=True)
    scopes = {"in a scope with a given stream": given, 'with stream="new"': "new"}
    contestants = {
        name: statement("empty(8)", {"empty": cupy.empty}, 5000, lambda s=stream: ds.device(1, s))
        for name, stream in scopes.items()
    }
    report("Allocate and free an array", race(contestants, 21), "us")


def main():
    if (reason := support.why_no_simulator()) is not None:
        print(f"\nStreams were not measured: {reason}")
        sys.exit()
    support.simulate()
    gpus = support.Gpus("simulated")
    free_hook(gpus.module)
    leases()
    bounds(gpus)


if __name__ == "__main__":
    main()
