"""`@pool.lease()`, on each kind of function."""

import asyncio
import contextlib
import functools
import gc
import inspect
import threading

import pytest

import devicestack as ds
from devicestack._leases import idle_generators
from support import WAIT, eventually, in_thread, values


@pytest.fixture(params=[None, "new"])
def pool(gpus, request):
    pool = ds.DevicePool([gpus[1]], stream=request.param)
    yield pool
    assert (sum(pool.busy.values()), pool.waiting, ds.device_stack()) == (0, 0, ())


def look(gpus, pool):
    return *gpus.both(), sum(pool.busy.values())


def test_functions_and_methods(gpus, pool):
    lease = pool.lease()

    class Model:
        @lease
        def method(self):
            return look(gpus, pool)

        @lease
        @staticmethod
        def failing():
            raise KeyError

    with pytest.raises(KeyError):
        Model().failing()
    assert Model().method() == in_thread(Model().method) == (gpus[1], gpus[1], 1)
    assert Model.method.__name__ == "method"


def test_each_call_takes_a_slot_of_its_own(virtual):
    together = threading.Barrier(2, timeout=WAIT)

    @ds.DevicePool([1, 2]).lease()
    def call(_):
        together.wait()
        return virtual.landed()

    with ds.ThreadPoolExecutor(2) as threads:
        assert set(threads.map(call, "ab")) == {1, 2}


def test_coroutines_wait_without_stopping_the_loop(gpus, pool, run):
    @pool.lease()
    async def request():
        await asyncio.sleep(0)
        return look(gpus, pool)

    async def main():
        return await asyncio.gather(*(request() for _ in range(3)))

    assert inspect.iscoroutinefunction(request)
    assert run(main()) == [(gpus[1], gpus[1], 1)] * 3


@pytest.mark.parametrize("end", ["exhausted", "closed", "dropped"])
def test_generator_that_any_thread_advances(gpus, pool, end):
    """Gradio runs each step of a streaming `def` handler on whichever thread is free."""

    @pool.lease()
    def chunks():
        sent = yield look(gpus, pool)
        yield look(gpus, pool), sent

    steps, inside = chunks(), (gpus[1], gpus[1], 1)
    assert inspect.isgeneratorfunction(chunks) and not any(pool.busy.values())
    assert (next(steps), look(gpus, pool)) == (inside, (-1, 0, 1))
    assert in_thread(steps.send, 7) == (inside, 7)
    if end != "dropped":
        in_thread(list, steps) if end == "exhausted" else in_thread(steps.close)
    del steps
    wait_until_idle(pool)


def wait_until_idle(pool):
    with pool.lease(WAIT):
        pass


def test_generator_outlives_the_loop_that_started_it(virtual):
    pool = ds.DevicePool([1])
    steps = pool.lease()(lambda: (yield from iter(virtual.landed, None)))()

    async def first():
        return next(steps)

    assert (asyncio.run(first()), next(steps), pool.busy) == (1, 1, {ds.gpu(1): 1})


def test_async_generator(gpus, pool, run):
    closed_on = []

    @pool.lease()
    async def chunks():
        try:
            sent = yield look(gpus, pool)
            yield sent
        except KeyError:
            yield "caught"
        finally:
            await asyncio.sleep(0)
            closed_on.append(look(gpus, pool))

    async def main():
        steps = chunks()
        seen = [await anext(steps), look(gpus, pool)]
        seen += [await asyncio.ensure_future(steps.asend(7)), await steps.athrow(KeyError())]
        await steps.aclose()
        async for _ in chunks():
            break
        return seen, len([chunk async for chunk in chunks()])

    inside = gpus[1], gpus[1], 1
    assert inspect.isasyncgenfunction(chunks)
    assert run(main()) == ([inside, (-1, 0, 1), 7, "caught"], 2)
    assert closed_on == [inside] * 3


def test_functions_that_return_their_body_unrun(gpus, pool, run):
    def hidden(function):
        return functools.wraps(function)(lambda: function())

    def generator():
        yield look(gpus, pool)

    async def coroutine():
        return look(gpus, pool)

    inside = gpus[1], gpus[1], 1
    assert list(pool.lease()(hidden(generator))()) == [inside]
    assert run(pool.lease()(hidden(coroutine))()) == inside
    with pool.lease()(contextlib.contextmanager(generator))() as found:
        assert found == inside
    pool.lease()(hidden(generator))()  # it is dropped before its first step
    wait_until_idle(pool)


def test_result_is_safe_on_any_stream(cupy_gpus):
    write = ds.DevicePool([cupy_gpus[1]]).lease()(cupy_gpus.late_write)
    array, expected = write()
    with ds.device(cupy_gpus[1]), cupy_gpus.module.cuda.Stream(non_blocking=True):
        assert values(array) == expected


@pytest.fixture
def no_automatic_collection():
    gc.disable()
    yield
    gc.enable()


def abandon_in_a_cycle(generator):
    cycle = [generator]
    cycle.append(cycle)


@pytest.mark.parametrize("returned", [False, True])
@pytest.mark.parametrize("timeout", [0, WAIT])
def test_generator_abandoned_in_a_cycle_gives_its_slot_to_a_request(
    pool, no_automatic_collection, monkeypatch, returned, timeout
):
    """FastAPI leaves a `def` generator so, when its client disconnects."""

    def tokens():
        yield from range(3)

    # A request that does not wait must look at once. One that waits must look again later.
    monkeypatch.setattr(idle_generators, "IDLE_SECONDS", 0.1 if timeout else -1)
    running = pool.lease()((lambda: tokens()) if returned else tokens)()
    assert next(running) == 0
    abandon_in_a_cycle(running)
    del running
    assert sum(pool.busy.values()) == 1
    with contextlib.suppress(TimeoutError), pool.lease(timeout):  # GPU work may still be ending
        pass
    eventually(lambda: not any(pool.busy.values()))


def test_async_generator_abandoned_in_a_cycle(pool, no_automatic_collection, monkeypatch, run):
    @pool.lease()
    async def tokens():
        yield 0

    async def main():
        running = tokens()
        await anext(running)
        abandon_in_a_cycle(running)
        del running
        async with pool.lease(WAIT) as device:
            return device

    monkeypatch.setattr(idle_generators, "IDLE_SECONDS", 0.1)
    assert run(main()) == pool.devices[0]


def test_generator_that_is_being_read_causes_no_collection(
    pool, no_automatic_collection, monkeypatch
):
    monkeypatch.setattr(idle_generators, "IDLE_SECONDS", WAIT)
    collections = gc.get_stats()[-1]["collections"]
    with contextlib.closing(pool.lease()(lambda: (yield))()) as running:
        next(running)
        with pytest.raises(TimeoutError), pool.lease(0):
            pass
    assert gc.get_stats()[-1]["collections"] == collections
    wait_until_idle(pool)


def test_gpu_work_of_a_returned_generator_keeps_the_slot(cupy_gpus):
    pool = ds.DevicePool([cupy_gpus[1]])

    def tokens():
        yield cupy_gpus.hold()

    (release,) = pool.lease()(lambda: tokens())()
    taken = sum(pool.busy.values())
    release.set()
    wait_until_idle(pool)
    assert taken == 1
