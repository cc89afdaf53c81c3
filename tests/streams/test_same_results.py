"""Adding `stream="new"` to a correct program changes no result. These are the known ways to try."""

import asyncio
import gc
import threading

import numpy
import pytest

import devicestack as ds
from support import FREE_THREADED, WAIT, values


@pytest.fixture
def scope(cupy_gpus):
    return ds.device(cupy_gpus[1], stream="new")


def assert_written(results):
    assert [values(array) for array, _ in results] == [expected for _, expected in results]


def test_tasks_that_outlive_their_scopes(cupy_gpus, scope, run):
    async def child(value):
        await asyncio.sleep(0)
        cupy_gpus.stall()
        return ds.to_gpu(numpy.full(4096, value, "u1")), {value}

    async def main():
        tasks = []
        for value in (1, 2, 3):
            with scope:
                tasks.append(asyncio.create_task(child(value)))
        return await asyncio.gather(*tasks)

    assert_written(run(main()))


def test_task_that_started_inside_goes_on_after_its_own_work(cupy_gpus, scope, run):
    async def child(gate):
        array, expected = cupy_gpus.late_write()
        await gate.wait()
        return cupy_gpus.late_copy(array), expected

    async def main():
        with scope:
            task = asyncio.create_task(child(gate := asyncio.Event()))
            await asyncio.sleep(0)
        gate.set()
        return [await task]

    assert_written(run(main()))


def test_bound_calls_that_outlive_their_scopes(cupy_gpus, scope):
    calls = []
    for _ in range(3):
        with scope:
            calls.append(ds.bind(cupy_gpus.late_write))
    assert_written([call() for call in calls])


def test_queued_jobs_that_outlive_their_scopes(cupy_gpus, scope):
    futures, gate = [], threading.Event()
    with ds.ThreadPoolExecutor(1) as pool:
        pool.submit(gate.wait, WAIT)
        for _ in range(3):
            with scope:
                futures.append(pool.submit(cupy_gpus.late_write))
        gate.set()
    assert_written([future.result() for future in futures])


@pytest.mark.parametrize("depth", [1, 2])
def test_running_job_is_joined_when_it_ends_and_keeps_its_stream_till_then(cupy_gpus, scope, depth):
    meeting = threading.Barrier(2, timeout=WAIT)

    def job():
        meeting.wait()
        meeting.wait()
        return cupy_gpus.late_write()

    @scope
    def submit(depth):
        if depth > 1:
            return submit(depth - 1)
        future = pool.submit(job)
        meeting.wait()
        return future, cupy_gpus.streams()

    with ds.ThreadPoolExecutor(1) as pool:
        future, its_streams = submit(depth)
        with scope, scope:
            assert cupy_gpus.streams() != its_streams
        meeting.wait()
        assert_written([future.result()])


@pytest.mark.parametrize("kind", ["generator", "async generator"])
def test_inner_stream_of_a_decorated_generator(cupy_gpus, scope, run, kind):
    @ds.device(cupy_gpus[1])
    def generator():
        with scope:
            sent = yield cupy_gpus.late_write()
            yield cupy_gpus.late_copy(sent)

    @ds.device(cupy_gpus[1])
    async def async_generator():
        with scope:
            sent = yield cupy_gpus.late_write()
            yield cupy_gpus.late_copy(sent)

    async def main():
        steps = generator() if kind == "generator" else async_generator()

        async def send(value):
            return steps.send(value) if kind == "generator" else await steps.asend(value)

        with ds.device(cupy_gpus[1]):
            assert_written([await send(None)])
            array, expected = cupy_gpus.late_write()
            assert values(await send(array)) == expected

    run(main())


@pytest.mark.parametrize("where", ["task", "job", "inner scope", "another GPU's scope"])
def test_array_from_outside_that_is_freed_inside(cupy_gpus, scope, run, where):
    if where == "job" and FREE_THREADED:
        pytest.skip("the loop's thread would free it, which is a documented limit")

    async def request():
        array, expected = cupy_gpus.late_write()
        box = [array]
        del array

        def replace():
            box.append(cupy_gpus.late_copy(box[0]))
            with ds.device(cupy_gpus[2] if "another" in where else None):
                del box[0]

        with scope:
            await asyncio.sleep(0)  # the hook must come back with the task
            if where == "job":
                await asyncio.to_thread(replace)
            else:
                (scope(replace) if where == "inner scope" else replace)()
            await meeting.wait()
            await meeting.wait()
        return box[0], expected

    async def neighbour():
        await meeting.wait()
        assert_written([cupy_gpus.late_write()])
        await meeting.wait()

    async def main():
        with ds.device(cupy_gpus[1]):
            return await asyncio.gather(request(), neighbour())

    meeting = asyncio.Barrier(2)
    assert_written(run(main())[:1])


@pytest.mark.parametrize("number", [1, 2])
def test_array_from_inside_that_is_freed_outside(cupy_gpus, run, number):
    scope = ds.device(cupy_gpus[number], stream="new")

    async def first():
        with scope:
            array, expected = cupy_gpus.late_write()
        later = asyncio.create_task(second())
        await meeting.wait()  # the other task has this one's stream by now
        copy = cupy_gpus.late_copy(array)
        del array
        await meeting.wait()
        await later
        return copy, expected

    async def second():
        with scope:
            await meeting.wait()
            await meeting.wait()
            assert_written([cupy_gpus.late_write()])

    meeting = asyncio.Barrier(2)
    assert_written([run(ds.device(cupy_gpus[number])(first)())])


def test_inline_loaders_whose_transforms_have_streams_of_their_own(cupy_gpus, scope, run):
    @scope
    def transform(row):
        return cupy_gpus.late_copy(ds.to_gpu(row))

    async def request(first):
        rows = [numpy.full(4096, first + n, "u1") for n in range(3)]
        with scope:
            batches = []
            for batch in ds.DeviceLoader(rows, workers=0, transform=transform):
                batches.append(cupy_gpus.late_copy(batch))
                del batch
                await asyncio.sleep(0)
        return [(batch, {first + n}) for n, batch in enumerate(batches)]

    async def main():
        return await asyncio.gather(request(10), request(20))

    for results in run(main()):
        assert_written(results)


def test_no_hook_is_left_for_other_tasks_or_afterwards(cupy_gpus, scope, run):
    hooks = cupy_gpus.module.cuda.memory_hook.get_memory_hooks

    async def inside(gate):
        with scope:
            await gate.wait()
            return len(hooks())

    async def main():
        task = asyncio.create_task(inside(gate := asyncio.Event()))
        await asyncio.sleep(0)
        beside = len(hooks())
        gate.set()
        return beside, await task, len(hooks())

    assert run(main()) == (0, 1, 0)


@pytest.mark.parametrize("kind", ["generator", "coroutine"])
@pytest.mark.parametrize("new", [False, True])
def test_stream_outlives_code_that_is_abandoned_in_a_cycle_with_it(cupy_gpus, kind, new):
    results = []

    def abandon():
        with ds.device(0):
            cycle = [cupy_gpus.module.cuda.Stream(non_blocking=True)]
        scope = ds.device(0, "new" if new else cycle[0])

        def generator():
            try:
                yield
            finally:
                results.append(values(cupy_gpus.late_write()[0]))

        async def coroutine():
            try:
                await asyncio.sleep(0)
            finally:
                results.append(values(cupy_gpus.late_write()[0]))

        cycle += [scope(generator if kind == "generator" else coroutine)(), cycle]
        cycle[1].send(None)

    abandon()
    gc.collect()
    assert [len(each) for each in results] == [1]
