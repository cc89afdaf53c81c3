"""A job that a lease gave to a pool of threads holds the slot until it returns."""

import asyncio
import concurrent.futures
import contextlib
import multiprocessing.pool
import threading

import pytest

import devicestack as ds
from support import WAIT, eventually, need


def taken(pool):
    return sum(pool.busy.values())


async def to_thread(job):
    await asyncio.to_thread(job)


async def own_pool(job):
    threads = ds.ThreadPoolExecutor(1)
    future = threads.submit(job)
    threads.shutdown(wait=False)
    await asyncio.wrap_future(future)


async def anyio_pool(job):
    await need("anyio.to_thread").run_sync(job, abandon_on_cancel=True)


async def own_thread(job):
    ds.Thread(target=job).start()
    await asyncio.Event().wait()


async def own_thread_from_a_daemon(job):
    """AnyIO's workers are daemons, and so by default is a thread that one of them makes."""
    await need("anyio.to_thread").run_sync(lambda: ds.Thread(target=job).start())
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    "way", [to_thread, own_pool, anyio_pool, own_thread, own_thread_from_a_daemon]
)
def test_requests_that_time_out_still_run_one_at_a_time(gpus, run, way):
    pool, started, finish = ds.DevicePool([gpus[1]]), [], threading.Semaphore(0)

    def infer():
        started.append(gpus.landed())
        finish.acquire(timeout=WAIT)

    async def request():
        async with pool.lease():
            await way(infer)

    async def main():
        tasks = [asyncio.create_task(request()) for _ in range(3)]
        for number, task in enumerate(tasks, 1):
            await asyncio.to_thread(eventually, lambda number=number: len(started) == number)
            task.cancel()
            await asyncio.wait([task])
            assert (taken(pool), pool.waiting) == (1, 3 - number)
            finish.release()

    run(main())
    eventually(lambda: not taken(pool))
    assert started == [gpus[1]] * 3


def test_abandoned_thread_under_trio(gpus):
    trio, pool, finish = need("trio"), ds.DevicePool([gpus[1]]), threading.Event()

    async def main():
        with trio.CancelScope() as timeout:
            async with pool.lease():
                timeout.deadline = trio.current_time() + 0.05
                await trio.to_thread.run_sync(finish.wait, WAIT, abandon_on_cancel=True)

    trio.run(main)
    assert taken(pool) == 1
    finish.set()
    eventually(lambda: not taken(pool))


def test_pool_of_the_cpu(run):
    pool, finish = ds.DevicePool("cpu"), threading.Event()

    async def main():
        async with pool.lease():
            job = asyncio.get_running_loop().run_in_executor(None, finish.wait, WAIT)
        during = taken(pool)
        finish.set()
        await job
        return during, taken(pool)

    assert run(main()) == (1, 0)


@pytest.mark.parametrize("kind", ["ours", "patched", "ThreadPool", "cancelled"])
def test_job_that_is_still_queued(virtual, kind):
    pool, gate = ds.DevicePool([1]), threading.Event()
    with contextlib.ExitStack() as exits:
        exits.enter_context(ds.patch_threads())
        if kind == "ThreadPool":
            submit = exits.enter_context(multiprocessing.pool.ThreadPool(1)).apply_async
        else:
            module = concurrent.futures if kind == "patched" else ds
            submit = exits.enter_context(module.ThreadPoolExecutor(1)).submit
        submit(lambda: gate.wait(WAIT))
        with pool.lease():
            result = submit(virtual.landed)  # it is kept, and must not keep the slot
        assert taken(pool) == 1
        assert kind != "cancelled" or result.cancel()
        gate.set()
        eventually(lambda: not taken(pool))


def test_gpu_work_of_a_job_that_outlives_its_block(cupy_gpus):
    pool, gate = ds.DevicePool([cupy_gpus[1]]), threading.Event()
    with ds.ThreadPoolExecutor(1) as threads:
        with pool.lease():
            job = threads.submit(lambda: gate.wait(WAIT) and cupy_gpus.hold())
        gate.set()
    assert taken(pool) == 1
    job.result().set()
    eventually(lambda: not taken(pool))


def test_job_that_asks_for_a_lease_of_its_own_gives_its_slot_up(virtual):
    pool, gate = ds.DevicePool([1]), threading.Event()

    def job():
        gate.wait(WAIT)
        with pool.lease(WAIT):
            return virtual.landed(), taken(pool)

    with ds.ThreadPoolExecutor(1) as threads:
        with pool.lease():
            future = threads.submit(job)
        gate.set()
    assert (future.result(), taken(pool)) == ((1, 1), 0)


def test_job_that_asks_for_a_lease_waits_for_its_sibling(virtual):
    pool, gate, finish, order = ds.DevicePool([1]), threading.Event(), threading.Event(), []

    def sibling():
        finish.wait(WAIT)
        order.append("sibling")

    def asker():
        gate.wait(WAIT)
        with pool.lease(WAIT):
            order.append("asker")

    with ds.ThreadPoolExecutor(2) as threads:
        with pool.lease():
            threads.submit(sibling), threads.submit(asker)
        gate.set()
        eventually(lambda: pool.waiting or order)
        finish.set()
    assert (order, taken(pool)) == (["sibling", "asker"], 0)


@pytest.mark.parametrize("kind", ["daemon=True", ".daemon = True", "plain", "plain, patched"])
def test_threads_that_hold_no_slot(virtual, kind):
    pool, finish = ds.DevicePool([1]), threading.Event()
    cls = threading.Thread if "plain" in kind else ds.Thread
    thread = cls(target=finish.wait, args=(WAIT,), daemon=True if kind == "daemon=True" else None)
    if kind == ".daemon = True":
        thread.daemon = True
    with ds.patch_threads() if "patched" in kind else contextlib.nullcontext(), pool.lease():
        thread.start()
    during = taken(pool)
    finish.set()
    thread.join()
    assert during == 0


def test_thread_that_outlives_its_block_can_take_a_lease(virtual):
    pool, gate, seen = ds.DevicePool([1]), threading.Event(), []
    thread = ds.Thread(
        target=lambda: gate.wait(WAIT) and seen.append(pool.lease(1)(virtual.both)())
    )
    with pool.lease():
        thread.start()
    gate.set()
    thread.join()
    assert (seen, taken(pool)) == ([(1, 1)], 0)
