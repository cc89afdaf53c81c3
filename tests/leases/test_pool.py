"""`DevicePool`: who gets which slot, when it comes free, and that none is ever lost."""

import asyncio
import collections
import concurrent.futures
import functools
import gc
import math
import threading

import pytest

import devicestack as ds
from devicestack._leases.slots import Slots, Ticket
from support import WAIT, eventually, in_thread, need, python, values


def is_idle(pool):
    return not any(pool.busy.values()) and not pool.waiting


async def queued(pool, count):
    while pool.waiting < count:
        await asyncio.sleep(0)


@pytest.mark.parametrize("stream", [None, "new"])
def test_lease_is_a_scope_for_the_least_busy_device(gpus, run, stream):
    pool, seen = ds.DevicePool("all", per_device=2, stream=stream), []
    together = asyncio.Barrier(2 * gpus.count)

    async def request():
        async with pool.lease() as device:
            await together.wait()
            seen.append((device.id, *gpus.both(), gpus.streams()[device.id % 4]))
            assert pool.busy[device] > 0
        return gpus.both()

    async def main():
        return await asyncio.gather(*(request() for _ in range(together.parties)))

    assert set(run(main())) == {(-1, 0)}
    assert sorted(each[:3] for each in seen) == sorted([(n, n, n) for n in range(gpus.count)] * 2)
    has_streams = stream and gpus.kind != "virtual"
    assert len({each[3] for each in seen} - {0}) == (together.parties if has_streams else 0)
    assert pool.devices == [*map(ds.gpu, range(gpus.count))] and is_idle(pool)


def test_pool_of_the_cpu():
    pool = ds.DevicePool("cpu")
    with pool.lease() as device:
        assert (device, ds.device_stack(), pool.busy) == (ds.cpu(), (ds.cpu(),), {ds.cpu(): 1})
        assert repr(pool) == "<DevicePool <Device cpu> 1/1, 0 waiting>"
    assert is_idle(pool) and ds.device_stack() == ()


def test_slots_go_to_those_who_asked_first(virtual, run):
    pool, order = ds.DevicePool([1]), []

    async def request(name):
        async with pool.lease():
            order.append(name)
        if name == 0:
            await request("again")  # it must not jump the queue, though it has just freed a slot

    async def main():
        await asyncio.gather(*map(request, range(6)))

    run(main())
    assert order == [0, 1, 2, 3, 4, 5, "again"]


def test_threads_asyncio_and_trio_share_one_pool(gpus):
    trio = need("trio")
    pool = ds.DevicePool(sorted({gpus[1], gpus[2]}), per_device=2)
    lock, inside, seen = threading.Lock(), collections.Counter(), []

    def count(device, change):
        with lock:
            inside[device] += change
            seen.append((inside[device] <= 2, gpus.both() == (device.id, device.id)))

    async def request(sleep):
        async with pool.lease() as device:
            count(device, 1)
            await sleep(0)
            count(device, -1)

    async def in_asyncio():
        await asyncio.gather(*(request(asyncio.sleep) for _ in range(30)))

    async def in_trio():
        async with trio.open_nursery() as nursery:
            for _ in range(30):
                nursery.start_soon(request, trio.sleep)

    def in_a_thread():
        for _ in range(30):
            with pool.lease() as device:
                count(device, 1)
                count(device, -1)

    users = [lambda: asyncio.run(in_asyncio()), lambda: trio.run(in_trio), in_a_thread] * 2
    start = threading.Barrier(len(users), timeout=WAIT)
    with ds.ThreadPoolExecutor(len(users)) as threads:
        list(threads.map(lambda user: (start.wait(), user()), users))
    assert seen == [(True, True)] * 360 and is_idle(pool)


def test_timeouts_and_exceptions_lose_no_slot(gpus, run):
    pool = ds.DevicePool([gpus[1]])

    def too_late(timeout):
        with pytest.raises(TimeoutError, match="No slot came free"), pool.lease(timeout):
            pass
        return ds.device_stack()

    async def too_late_in_a_task(timeout):
        with pytest.raises(TimeoutError, match="1/1"):
            async with pool.lease(timeout):
                pass

    async def failing():
        with pytest.raises(KeyError):
            async with pool.lease(0):
                raise KeyError

    with pytest.raises(KeyError), pool.lease(0):
        for timeout in (0, 0.001):
            assert in_thread(too_late, timeout) == ()
            in_thread(run, too_late_in_a_task(timeout))
        raise KeyError
    run(failing())
    with pytest.raises(KeyboardInterrupt), pool.lease(math.inf):
        raise KeyboardInterrupt
    eventually(lambda: is_idle(pool))


@pytest.mark.parametrize("when", ["waiting", "just served", "in the block"])
def test_cancellation_loses_no_slot(gpus, run, when):
    pool = ds.DevicePool([gpus[1]])

    async def request(gate):
        async with pool.lease():
            inside.release()
            await gate.wait()

    async def main():
        gate, opened = asyncio.Event(), asyncio.Event()
        opened.set()
        tasks = [asyncio.create_task(request(each)) for each in (gate, asyncio.Event(), opened)]
        await inside.acquire()
        await queued(pool, 2)
        if when != "waiting":
            gate.set()
            await tasks[0]
        if when == "in the block":
            await inside.acquire()
        tasks[1].cancel()
        gate.set()
        return await asyncio.gather(*tasks, return_exceptions=True)

    inside = asyncio.Semaphore(0)
    assert [type(each) for each in run(main())] == [type(None), asyncio.CancelledError, type(None)]
    eventually(lambda: is_idle(pool))


def test_cancellation_under_trio_loses_no_slot(gpus):
    trio, pool = need("trio"), ds.DevicePool([gpus[1]])

    async def request():
        async with pool.lease():
            await trio.sleep_forever()

    async def main():
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(request)
            while pool.waiting < 2:
                await trio.sleep(0)
            nursery.cancel_scope.cancel()

    trio.run(main)
    eventually(lambda: is_idle(pool))


def test_abandoned_lease_frees_its_slot(virtual):
    pool = ds.DevicePool([1])

    def generator():
        with pool.lease():
            yield

    in_thread(lambda: next(generator()))
    gc.collect()
    assert is_idle(pool)


def test_missing_gpu_loses_no_slot():
    with ds.testing.virtual_gpus(64):
        pool = ds.DevicePool([63])
    with pytest.raises(ds.DeviceUnavailableError), pool.lease():
        pass
    assert is_idle(pool) and ds.device_stack() == ()


def test_slow_gpu_work_keeps_its_slot_and_delays_no_other(cupy_gpus, run):
    pool, holds = ds.DevicePool([cupy_gpus[1]], per_device=2, stream="new"), []

    async def slow():
        async with pool.lease():
            holds.append(cupy_gpus.hold())

    async def quick():
        async with pool.lease():
            array, expected = cupy_gpus.late_write()
            return values(array) == expected

    async def main():
        task = asyncio.create_task(slow())
        assert await asyncio.gather(quick(), quick(), quick()) == [True] * 3
        assert (task.done(), sum(pool.busy.values())) == (False, 1)
        holds[0].set()
        await task

    run(main())
    assert is_idle(pool)


@pytest.mark.parametrize("stream", [None, "new"])
def test_cancelled_lease_ends_at_once_and_keeps_its_slot_for_its_work(cupy_gpus, run, stream):
    pool = ds.DevicePool([cupy_gpus[1]], stream=stream)

    async def request(held):
        async with pool.lease():
            held.set_result(cupy_gpus.hold())
            await asyncio.Event().wait()

    async def main():
        task = asyncio.create_task(request(held := asyncio.Future()))
        release = await held
        task.cancel()
        await asyncio.wait([task])
        return release

    release = run(main())
    assert sum(pool.busy.values()) == 1
    release.set()
    eventually(lambda: is_idle(pool))


@pytest.mark.parametrize("stream", [None, "new"])
def test_results_are_safe_on_any_stream_after_the_block(cupy_gpus, run, stream):
    pool = ds.DevicePool([cupy_gpus[1]], stream=stream)

    def in_a_thread():
        with pool.lease():
            return cupy_gpus.late_write()

    async def in_a_task():
        async with pool.lease():
            return await asyncio.to_thread(cupy_gpus.late_write)

    for request in (in_a_thread, lambda: run(in_a_task())):
        array, expected = request()
        with ds.device(cupy_gpus[1]), cupy_gpus.module.cuda.Stream(non_blocking=True):
            assert values(array) == expected


def test_lease_sees_what_was_queued_before_it(cupy_gpus):
    with ds.device(cupy_gpus[1]):
        weights, expected = cupy_gpus.late_write()
    with ds.DevicePool([cupy_gpus[1]]).lease():
        assert values(weights) == expected


def test_leases_share_a_cached_array_that_has_only_just_been_queued(cupy_gpus, run):
    pool, together = ds.DevicePool([cupy_gpus[1]], per_device=2), asyncio.Barrier(2)
    cached = functools.cache(cupy_gpus.late_write)

    async def request():
        async with pool.lease():
            await together.wait()
            array, expected = cached()
            await together.wait()
            return values(array) == expected

    async def main():
        return await asyncio.gather(request(), request())

    assert run(main()) == [True, True]


def test_devices_narrows_the_choice_and_holds_up_nobody_else(gpus, run):
    gpus.need(3)
    pool, order = ds.DevicePool([1, 2]), []

    async def request(name, devices):
        async with pool.lease(devices=devices):
            order.append((name, gpus.landed()))
            await gates[name].wait()

    async def main():
        wishes = {"a": [2], "b": "cuda:2", "c": " ALL ", "d": None, "e": [2, 2]}
        gates.update({name: asyncio.Event() for name in wishes})
        tasks = [asyncio.create_task(request(*wish)) for wish in wishes.items()]
        await queued(pool, 3)
        for name in "acbde":
            gates[name].set()
            await tasks["abcde".index(name)]

    gates = {}
    run(main())
    assert order == [("a", 2), ("c", 1), ("b", 2), ("d", 1), ("e", 2)] and is_idle(pool)


@pytest.mark.parametrize("stream", [None, "new"])
def test_closed_loop_holds_no_slot(gpus, run, stream):
    pool, loop = ds.DevicePool([gpus[1]], per_device=2, stream=stream), run.new_loop()

    async def request():
        async with pool.lease():
            await loop.create_future()

    async def failing():
        await queued(pool, 3)
        raise KeyError

    def from_a_thread():
        with pool.lease(WAIT):
            return gpus.landed()

    tasks = [loop.create_task(request()) for _ in range(5)]
    with pytest.raises(KeyError):
        loop.run_until_complete(failing())
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        waiter = threads.submit(from_a_thread)
        eventually(lambda: pool.waiting == 4)
        loop.close()
        assert waiter.result() == gpus[1]
    eventually(lambda: is_idle(pool))
    with pool.lease(0):
        for task in tasks:  # their exits come late, and must not free this slot
            task._log_destroy_pending = False
            in_thread(task.get_coro().close)
        assert sum(pool.busy.values()) == 1


def test_ctrl_c_at_any_moment_loses_no_slot():
    """Python takes a signal as a function begins, and when one that is written in C returns."""
    script = """
        import contextvars, gc, itertools, sys, devicestack as ds
        def lease(moment):
            events = itertools.count()
            def interrupt(frame, event, argument):
                if event in ("call", "c_return") and next(events) == moment:
                    raise KeyboardInterrupt
            try:
                sys.setprofile(interrupt)
                with pool.lease(0):
                    pass
                sys.setprofile(None)
            except KeyboardInterrupt:
                pass
            return next(events)
        with ds.testing.virtual_gpus(2):
            pool = ds.DevicePool([1])
            total = min(lease(None), lease(None))
            gc.freeze()
            for moment in range(total):
                contextvars.Context().run(lease, moment)
                gc.collect()
                assert (pool.busy, pool.waiting) == ({ds.gpu(1): 0}, 0), moment
        print(total > 100)
    """
    assert python(script) == "True"


def test_lease_inside_a_lease_is_an_error(virtual, run):
    pool, other = ds.DevicePool("0,1"), ds.DevicePool("0,1")

    def refused():
        with pytest.raises(RuntimeError, match="inside a lease of the same pool"), pool.lease():
            pass

    async def lease_after(gate):
        await gate.wait()
        async with pool.lease() as device:
            return device

    async def main():
        async with pool.lease():
            with other.lease(), ds.device("cpu"):
                refused()
            await asyncio.to_thread(refused)
            background = asyncio.create_task(lease_after(gate := asyncio.Event()))
        gate.set()
        return await background

    assert run(main()) == ds.gpu(0) and is_idle(pool)


def test_plain_with_never_stops_a_loop(virtual):
    pool = ds.DevicePool([0])

    async def main():
        with pytest.raises(RuntimeError, match="async with"), pool.lease():
            pass

    with pool.lease():
        in_thread(asyncio.run, main())
    assert is_idle(pool)


def test_one_lease_serves_one_block_at_a_time(virtual):
    pool = ds.DevicePool("0,1")
    lease = pool.lease()
    for _ in range(2):
        with lease, pytest.raises(RuntimeError, match="for each block"):
            in_thread(lease.__enter__)
    assert is_idle(pool)


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: ds.DevicePool([]), ValueError, "devices"),
        (lambda: ds.DevicePool("0,0"), ValueError, "0"),
        (lambda: ds.DevicePool([9]), ds.DeviceUnavailableError, "9"),
        (lambda: ds.DevicePool("all", 0), ValueError, "per_device"),
        (lambda: ds.DevicePool("all", 1.5), TypeError, "per_device"),
        (lambda: ds.DevicePool("all", True), TypeError, "per_device"),
        (lambda: ds.DevicePool("all", stream="fresh"), ValueError, "'new'"),
        (lambda: ds.DevicePool("all", stream=True), TypeError, "'new' or None"),
        (lambda: ds.DevicePool("0,1").lease(devices=[]), ValueError, "empty"),
        (lambda: ds.DevicePool("0,1").lease(devices=""), ValueError, "empty"),
        (lambda: ds.DevicePool("0,1").lease(devices="1,2"), ValueError, "cuda:2, which is not in"),
        (lambda: ds.DevicePool("0,1").lease(devices=[9]), ds.DeviceUnavailableError, "9"),
        (lambda: ds.DevicePool("all").lease()(int), TypeError, "@pool.lease"),
        (lambda: ds.DevicePool("all").lease(print), TypeError, "timeout"),
        (lambda: ds.DevicePool("all").lease(-1), ValueError, "timeout"),
        (lambda: ds.DevicePool("all").lease(math.nan), ValueError, "timeout"),
        (lambda: ds.DevicePool("all").lease("1"), TypeError, "timeout"),
    ],
)
def test_bad_arguments(virtual, call, kind, words):
    with pytest.raises(kind, match=words):
        call()


def test_oldest_request_chooses_first_when_two_slots_come_free_together():
    """That happens when the collector ends a lease in the middle of another's end."""
    slots, served = Slots([ds.gpu(0), ds.gpu(1)], 1), []
    held = [Ticket([ds.gpu(0)]), Ticket([ds.gpu(1)])]
    for ticket in held:
        slots.ask(ticket, lambda: None)
    slots.ask(Ticket([ds.gpu(1)]), lambda: served.append("older"))
    slots.ask(Ticket([ds.gpu(0)]), lambda: served.append("newer"))
    slots.taken[ds.gpu(1)].clear()
    slots.leave(held[0])
    assert served == ["older", "newer"]
