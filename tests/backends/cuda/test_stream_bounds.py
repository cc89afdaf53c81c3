"""What new streams and `wait()` may cost, however many there are."""

import asyncio
import gc
import threading

import pytest

import devicestack as ds
from devicestack import _backends
from support import eventually, need


def waiting_threads():
    return sum(thread.name == "devicestack-wait" for thread in threading.enumerate())


@pytest.fixture(autouse=True)
def no_threads_before_or_after():
    eventually(lambda: not waiting_threads())
    yield
    eventually(lambda: not waiting_threads())


@pytest.mark.parametrize("timeout", [None, 0])
def test_many_waits_on_one_stream_share_a_thread(cupy_gpus, run, timeout):
    async def wait(device):
        async with asyncio.timeout(timeout):
            await device.wait()

    async def main():
        with ds.device(cupy_gpus[1], stream="new") as device:
            release = cupy_gpus.hold()
            waits = [asyncio.create_task(wait(device)) for _ in range(1000)]
            await (asyncio.sleep(0) if timeout is None else asyncio.wait(waits))
            threads = waiting_threads()
            release.set()
            outcomes = await asyncio.gather(*waits, return_exceptions=True)
        return threads, set(map(type, outcomes))

    assert run(main()) == (1, {type(None) if timeout is None else TimeoutError})


def test_slow_stream_does_not_delay_a_finished_ones_wait(cupy_gpus, run):
    async def request(holds):
        with ds.device(cupy_gpus[1], stream="new") as device:
            cupy_gpus.late_write()
            if holds is not None:
                holds.append(cupy_gpus.hold())
            await device.wait()

    async def main():
        holds = []
        slow = asyncio.create_task(request(holds))
        await asyncio.create_task(request(None))
        overtaken = not slow.done()
        holds[0].set()
        await slow
        return overtaken

    assert run(main())


def test_waits_on_many_streams_take_a_bounded_number_of_threads(simulated, run):
    holds, streams = [], []

    async def request():
        with ds.device(1, stream="new") as device:
            holds.append(simulated.hold())
            streams.append(simulated.module.cuda.get_current_stream())
            await device.wait()

    async def main():
        tasks = [asyncio.create_task(request()) for _ in range(100)]
        await asyncio.sleep(0)
        threads = waiting_threads()
        holds[-1].set()
        streams[-1].synchronize()  # a simulated stream runs only when something waits for it
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for release in holds:
            release.set()
        await asyncio.gather(*tasks)
        return threads, done == {tasks[-1]}

    assert run(main()) == (33, True)


@pytest.mark.parametrize("freed", ["inside", "at once", "after the burst"])
def test_burst_leaves_at_most_32_streams_and_their_memory(cupy_gpus, run, freed):
    cupy, size, gpu = cupy_gpus.module, 256 << 10, cupy_gpus[3]
    together = asyncio.Barrier(200)

    async def request():
        with ds.device(gpu, stream="new"):
            await together.wait()
            array = cupy.empty(size, "u1")
            if freed == "inside":
                del array
            await together.wait()
        return array if freed == "after the burst" else None

    async def main():
        await asyncio.gather(*(request() for _ in range(together.parties)))

    def streams():
        gc.collect()
        return sum(type(x) is cupy.cuda.Stream and x.device_id == gpu for x in gc.get_objects())

    with ds.device(gpu):
        pool, before = cupy.get_default_memory_pool(), streams()
        pool.free_all_blocks()
        run(main())
        assert streams() <= before + 33  # one is where scopes meet
        if freed == "after the burst":  # nothing sees those frees, until a stream is next used
            with ds.device(gpu, stream="new"):
                pass
        assert pool.free_bytes() <= 32 * size


def test_freeing_an_array_never_waits_for_a_lock(cupy_gpus):
    """A free can come under any lock of the program's, so waiting there could deadlock."""
    with ds.device(cupy_gpus[1], stream="new") as device:
        arrays = [ds.xp.empty(1024)]
        lender = _backends.active.streams().lenders[device.id]
    used = ds.memory_stats(device).used
    with lender.lock:
        freeing = threading.Thread(target=arrays.clear)
        freeing.start()
        freeing.join(10)
        assert not freeing.is_alive()
    gc.collect()  # free-threaded Python frees it on the thread that made it
    assert ds.memory_stats(device).used == used - 8192
    ds.empty_cache(device)
    assert ds.memory_stats(device) == (used - 8192, 0)


def test_held_memory_is_bounded_while_the_gpu_lags(cupy_gpus, monkeypatch):
    monkeypatch.setattr(need("devicestack._backends.cuda.reuse"), "MAX_HELD", 16 << 10)
    with ds.device(cupy_gpus[1], stream="new"):
        addresses = {cupy_gpus.late_write()[0].data.ptr for _ in range(20)}
    assert len(addresses) <= 6  # each has 4 KiB
