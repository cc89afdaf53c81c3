"""On a real GPU: `to_cpu_async` beside `array.get()`, and a cached call beside CuPy's.

`to_cpu_async` of 64 MB must take no longer than `array.get()`, and aims at half as long.
"""

import asyncio
import statistics
import time

import numpy

import devicestack as ds
import support

from .arrays import cached_calls
from .harness import call, race, report, size


async def timed_fetch(array):
    began = time.perf_counter()
    await ds.to_cpu_async(array)
    return time.perf_counter() - began


async def longest_step(fetch):
    """The longest time for which the loop ran no other task, while `fetch` was under way."""
    task, longest = asyncio.ensure_future(fetch()), 0
    while not task.done():
        began = time.perf_counter()
        await asyncio.sleep(0.0002)
        longest = max(longest, time.perf_counter() - began)
    return longest


def compare(runner, nbytes):
    host = numpy.frombuffer(numpy.random.default_rng(0).bytes(nbytes), "u1")
    array = ds.to_gpu(host)
    assert numpy.array_equal(runner.run(ds.to_cpu_async(array)), host)
    contestants = {
        "array.get()": call(array.get),
        "await to_cpu_async(array)": lambda: runner.run(timed_fetch(array)),
    }
    report(f"Fetch {nbytes:,} bytes", race(contestants, 31), "us")

    async def get():
        array.get()

    for name, fetch in zip(contestants, (get, lambda: ds.to_cpu_async(array)), strict=True):
        stalls = [runner.run(longest_step(fetch)) for _ in range(size(11, 1))]
        print(f"  {name}: another task waited at most {statistics.median(stalls) * 1e3:.1f} ms")


def main():
    if rehearsal := support.rehearse():
        print(f"{rehearsal} simulated GPUs")
    ds.set_default_device(0)
    print(ds.device_info(0))
    with asyncio.Runner() as runner:
        for nbytes in (size(64 << 20, 5 << 20), 4096):
            compare(runner, nbytes)
    cached_calls(ds.get_array_module(ds.gpu(0)), ds.gpu, "in a GPU scope")


if __name__ == "__main__":
    main()
