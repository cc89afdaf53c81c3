"""Long runs through real CuPy on simulated GPUs. Exits 1 on a wrong placement or on growth."""

import asyncio
import gc
import random
import sys
import threading
import time
import tracemalloc

import numpy

import devicestack as ds
import support
from support.loading import resources

from .harness import optional, size

ROUNDS = 10
SLACK = 2000  # Python memory blocks; one leaked for each operation would be far more
failures = []


def verdict(title, **facts):
    """Each fact is a value and its limit."""
    print(f"\n{title}")
    for name, (value, limit) in facts.items():
        print(f"  {name.replace('_', ' '):36}{value:>12,.6g}  (limit {limit:,})", flush=True)
        if value > limit:
            failures.append(name)


def blocks():
    gc.collect()
    return sys.getallocatedblocks()


def in_rounds(one_round):
    """The wrong placements, and the growth in memory after the first two rounds."""
    wrong, sizes = 0, []
    for _ in range(ROUNDS):
        wrong += one_round()
        sizes.append(blocks())
    return {"wrong_placements": (wrong, 0), "growth_in_blocks": (sizes[-1] - sizes[1], SLACK)}


def threads(cupy):
    count, turns = 64, size(7813)
    scopes = [ds.device(gpu) for gpu in range(4)]
    together = threading.Barrier(count)  # or the pool would reuse threads, and start fewer

    def work(number):
        together.wait()
        wrong = 0
        for turn in range(turns):
            outer, inner = (number + turn) % 4, (number + turn // 4) % 4
            with scopes[outer]:
                with scopes[inner]:
                    wrong += not ds.get_device().id == cupy.empty(0).device.id == inner
                wrong += not ds.get_device().id == cupy.empty(0).device.id == outer
        return wrong

    def one_round():
        with ds.ThreadPoolExecutor(count) as pool:
            return sum(pool.map(work, range(count)))

    verdict(f"{count} threads, {count * turns * 2 * ROUNDS:,} entries", **in_rounds(one_round))


def tasks(cupy, module):
    count, switches = size(10_000), 10

    async def work(number):
        wrong, gpu = 0, number % 5 - 1
        with ds.device(gpu):
            for _ in range(switches):
                await asyncio.sleep(0)
                wrong += (ds.get_device().id, cupy.empty(0).device.id) != (gpu, max(gpu, 0))
        return wrong

    async def main():
        return sum(await asyncio.gather(*map(work, range(count))))

    with asyncio.Runner(loop_factory=module.new_event_loop) as runner:
        title = f"{module.__name__}: {count:,} tasks, {count * switches * ROUNDS:,} switches"
        verdict(title, **in_rounds(lambda: runner.run(main())))


def new_streams(cupy, machine):
    count, entries = 32, size(313, 2)
    pool, held = cupy.get_default_memory_pool(), []

    async def work(together):
        wrong = 0
        for _ in range(entries):
            with ds.device(1, stream="new"):
                stream, array = cupy.cuda.get_current_stream(), cupy.empty(256)
                await together.wait()
                wrong += (cupy.cuda.get_current_stream(), array.device.id) != (stream, 1)
                del array
        return wrong

    async def main():
        together = asyncio.Barrier(count)
        return sum(await asyncio.gather(*(work(together) for _ in range(count))))

    def one_round():
        wrong = asyncio.run(main())
        machine.drain()
        with ds.device(1):
            held.append((machine.calls["streamCreate"], pool.total_bytes()))
        return wrong

    facts = in_rounds(one_round)
    streams, pooled = (last - early for last, early in zip(held[-1], held[1], strict=True))
    title = f'{count} tasks, {count * entries * ROUNDS:,} entries of stream="new"'
    verdict(title, **facts, new_streams=(streams, 0), growth_in_pooled_bytes=(pooled, 0))


def leases(cupy, machine):
    count, pool, held = size(10_000, 100), ds.DevicePool("all", per_device=2), []

    async def request(number):
        async with pool.lease() as device:
            landed = cupy.zeros(256).device.id
            if number % 10 == 0:
                asyncio.current_task().cancel()
            await asyncio.sleep(0)
            return landed != device.id

    async def main():
        tasks = [asyncio.create_task(request(number)) for number in range(count)]
        await asyncio.sleep(0)
        for waiting in tasks[11::10]:
            waiting.cancel()
        await asyncio.wait(tasks)
        return sum(task.result() for task in tasks if not task.cancelled())

    def one_round():
        wrong = asyncio.run(main())
        for thread in threading.enumerate():
            if thread.name == "devicestack-wait":
                thread.join(10)
        cached = sum(ds.memory_stats(device).cached for device in pool.devices)
        held.append((threading.active_count(), machine.calls["streamCreate"], cached))
        return wrong

    facts = in_rounds(one_round)
    threads, streams, cached = (last - early for last, early in zip(held[-1], held[1], strict=True))
    verdict(
        f"{count * ROUNDS:,} leases, a fifth of them cancelled",
        **facts,
        places_lost=(sum(pool.busy.values()) + pool.waiting, 0),
        growth_in_threads=(threads, 0),
        new_streams=(streams, 0),
        growth_in_cached_bytes=(cached, 0),
    )


def epochs(cupy, machine, **where):
    chance, broken, width = random.Random(0), [None], 2048
    pool = cupy.get_default_memory_pool()

    def load(number):
        if number == broken[0]:
            raise KeyError(number)
        return numpy.full(width, number)

    loader = ds.DeviceLoader(range(64), transform=load, batch_size=4, device=1, workers=3, **where)

    def one_round():
        wrong = 0
        for _ in range(size(100, 5)):
            broken[0], stop = chance.randrange(128), chance.randrange(32)
            try:
                for number, batch in enumerate(loader):
                    wrong += batch.device.id != 1 or batch.get()[0, 0] != 4 * number
                    if number == stop:
                        break
            except KeyError:
                pass
        kept.append(resources()[1])
        loader.close()
        with ds.device(1):
            held.append((machine.calls["streamCreate"], machine.pinned_bytes(), pool.total_bytes()))
        left.append(resources())
        return wrong

    held, kept, left = [], [], []
    facts = in_rounds(one_round)
    for thread in set(threading.enumerate()) - {threading.current_thread()}:
        thread.join(10)
    streams, pinned, pooled = (last - early for last, early in zip(held[-1], held[1], strict=True))
    batch_bytes = 4 * width * 8
    verdict(
        f"{size(100, 5) * ROUNDS:,} loader epochs with breaks and errors, {next(iter(where))}=True",
        **facts,
        threads_left=(threading.active_count() - 1, 0),
        processes_left=(left[-1][0], 0),
        growth_in_descriptors=(left[-1][1] - left[1][1], 0),
        descriptors_kept_between_passes=(max(kept) - left[1][1], 20),
        shared_blocks_left=(left[-1][2], 0),
        new_streams=(streams, 0),
        growth_in_pinned_batches=(pinned / batch_bytes, 6),
        growth_in_pooled_batches=(pooled / batch_bytes, 3),
    )


def data_frame(length):
    return optional("pandas").DataFrame({"n": numpy.arange(length), "x": numpy.ones(length, "f")})


def scaling(kind, **where):
    def one_epoch(length, traced):
        loader = ds.DeviceLoader(kind(length), batch_size=32, shuffle=True, **where)
        if traced:
            tracemalloc.start()
        began = time.perf_counter()
        assert sum(1 for _ in loader) == len(loader)
        seconds, peak = time.perf_counter() - began, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak - 8 * length if traced else seconds

    small = size(20_000 if where else 200_000, 2000)  # a process takes longer over each batch
    one_epoch(small, False)
    ratio = min(one_epoch(10 * small, False) for _ in "abc") / min(
        one_epoch(small, False) for _ in "abc"
    )
    growth = one_epoch(10 * small, True) - one_epoch(small, True)
    verdict(
        f"Shuffling {10 * small:,} items against {small:,}: {kind.__name__} {where or ''}",
        time_ratio=(ratio, size(15, 1000)),
        extra_bytes_beyond_the_index=(growth, 100_000),
    )


def main():
    if (reason := support.why_no_simulator()) is not None:
        sys.exit(f"The soaks cannot run: {reason}")
    machine = support.simulate()
    import cupy

    threads(cupy)
    for module in filter(None, (asyncio, optional("uvloop"))):
        tasks(cupy, module)
    new_streams(cupy, machine)
    leases(cupy, machine)
    epochs(cupy, machine, thread_safe=True)
    epochs(cupy, machine, processes="fork")
    for kind in (range, numpy.arange, *([data_frame] if optional("pandas") else [])):
        scaling(kind)
    scaling(range, processes="fork")
    sys.exit(f"FAILED: {failures}" if failures else 0)


if __name__ == "__main__":
    main()
