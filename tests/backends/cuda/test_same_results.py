"""The known ways in which `stream="new"` could give a program wrong data, within its rule."""

import asyncio
import gc
import threading

import numpy
import pytest

import devicestack as ds
from support import WAIT, in_thread, need, values


@pytest.fixture
def scope(cupy_gpus):
    return ds.device(cupy_gpus[1], stream="new")


def assert_written(results):
    assert [values(array) for array, _ in results] == [expected for _, expected in results]


def own_stream(gpus):
    with ds.device(gpus[1]):
        return gpus.module.cuda.Stream(non_blocking=True)


def test_work_on_the_default_stream_is_in_order_both_ways(cupy_gpus, scope):
    """Numba launches there, and so does a PyTorch that nobody steered."""
    with scope:
        array, expected = cupy_gpus.late_write()
        with cupy_gpus.module.cuda.Stream.null:
            copy = cupy_gpus.late_copy(array)
        assert values(cupy_gpus.late_copy(copy)) == expected


def test_scope_follows_one_that_closed_under_another_stream(cupy_gpus, scope):
    with ds.device(cupy_gpus[1], stream=own_stream(cupy_gpus)), scope, scope:
        array, expected = cupy_gpus.late_write()
    with scope:
        assert values(array) == expected


def test_entry_exit_and_wait_leave_the_default_stream_alone(cupy_gpus, scope, run):
    """Any call there would put the quick request behind the slow one."""

    async def quick():
        with scope as device:
            array, expected = cupy_gpus.late_write()
            await device.wait()
            assert values(array) == expected
        return array

    async def slow(held):
        with scope as device:
            held.set_result(cupy_gpus.hold())
            await device.wait()

    async def main():
        for _ in range(2):  # allocating from CUDA could wait, so fill each stream's pool first
            await asyncio.gather(quick(), quick(), quick())
        task = asyncio.create_task(slow(held := asyncio.Future()))
        release = await held
        for _ in range(2):
            await quick()  # the second gets a stream whose last array was freed outside
        overtaken = not task.done()
        release.set()
        await task
        return overtaken

    assert run(main())


@pytest.mark.parametrize("made_on", ["the default stream", "a new stream"])
def test_array_that_a_future_drops_after_the_step(cupy_gpus, scope, run, made_on):
    load = (scope if made_on == "a new stream" else ds.device(cupy_gpus[1]))(cupy_gpus.late_write)

    async def request():
        x, expected = await asyncio.to_thread(load)
        with scope:
            x = cupy_gpus.late_copy(x)
            await asyncio.sleep(0)
            for _ in range(3):
                assert_written([await asyncio.to_thread(load)])
            return values(x) == expected

    async def main():
        return [await request(), *await asyncio.gather(*(request() for _ in range(4)))]

    assert run(main()) == [True] * 5


@pytest.mark.parametrize("freed", ["by the reader", "on another thread", "by the collector"])
@pytest.mark.parametrize("bound", [None, 0])
def test_array_that_passes_between_new_streams(cupy_gpus, scope, run, freed, bound, monkeypatch):
    if bound is not None:  # no block is held, so its stream has to wait
        monkeypatch.setattr(need("devicestack._backends.cuda.reuse"), "MAX_HELD", bound)

    async def borrower():
        with scope:
            assert cupy_gpus.streams() == first
            await barrier.wait()
            await barrier.wait()
            assert_written([cupy_gpus.late_write() for _ in range(3)])

    async def main():
        nonlocal first
        with scope:
            *box, expected = cupy_gpus.late_write()
            first = cupy_gpus.streams()
        other = asyncio.create_task(borrower())
        await barrier.wait()
        with scope:
            copy = cupy_gpus.late_copy(box[0])
            if freed == "by the collector":
                box.append(box)
                del box
            else:
                box.clear() if freed == "by the reader" else in_thread(box.clear)
            in_thread(gc.collect)
            await barrier.wait()
            await other
        return copy, expected

    barrier, first = asyncio.Barrier(2), None
    assert_written([run(main())])


def test_array_of_a_given_stream_that_is_freed_in_a_new_one(cupy_gpus, scope):
    stream = own_stream(cupy_gpus)
    with ds.device(cupy_gpus[1], stream=stream):
        x, expected = cupy_gpus.late_write()
        with scope:
            x = cupy_gpus.late_copy(x)
            with stream:
                assert_written([cupy_gpus.late_write()])
        assert values(x) == expected


def test_array_that_a_given_stream_reads_after_the_scope(cupy_gpus, scope):
    stream = own_stream(cupy_gpus)
    with ds.device(cupy_gpus[1], stream=stream):
        with scope:
            x, expected = cupy_gpus.late_write()
        x = cupy_gpus.late_copy(x)
    with scope:
        assert_written([cupy_gpus.late_write()])
    with ds.device(cupy_gpus[1], stream=stream):
        assert values(x) == expected


def test_held_blocks_come_back(cupy_gpus, scope, run, monkeypatch):
    # Under this bound each block is large enough to go back by itself, and not in a batch.
    monkeypatch.setattr(need("devicestack._backends.cuda.reuse"), "MAX_HELD", 16 << 10)
    used = cupy_gpus.module.get_default_memory_pool().used_bytes

    async def main():
        with scope as device:
            ds.empty_cache(device)  # of what earlier tests' copies and streams still hold
            before = used()
            for give_back in (device.synchronize, lambda: ds.empty_cache(device)):
                kept = cupy_gpus.late_write()
                await asyncio.sleep(0)
                del kept
                assert used() > before
                give_back()
                next_array = cupy_gpus.module.empty(1)
                assert used() == before + next_array.data.mem.size
                del next_array

    gc.collect()
    run(main())


def test_held_blocks_are_given_up_before_memory_runs_out(simulated):
    cupy, pool = simulated.module, simulated.module.cuda.MemoryPool()
    with ds.device(1):
        pool.set_limit(3 << 19)
    with cupy.cuda.using_allocator(pool.malloc), ds.device(1, stream="new"):
        for _ in range(3):
            with ds.device(1, stream="new"):
                array = cupy.empty(1 << 20, "u1")
                array.data.memset_async(1, array.nbytes)
            assert pool.used_bytes() == 1 << 20
            del array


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
    barrier = threading.Barrier(2, timeout=WAIT)

    def job():
        barrier.wait()
        barrier.wait()
        return cupy_gpus.late_write()

    @scope
    def submit(depth):
        if depth > 1:
            return submit(depth - 1)
        future = pool.submit(job)
        barrier.wait()
        return future, cupy_gpus.streams()

    # CUDA itself would order the job with the default stream.
    with ds.ThreadPoolExecutor(1) as pool, ds.device(cupy_gpus[1], own_stream(cupy_gpus)):
        future, its_streams = submit(depth)
        with scope, scope:
            assert cupy_gpus.streams() != its_streams
        barrier.wait()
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

        with ds.device(cupy_gpus[1], own_stream(cupy_gpus)):
            assert_written([await send(None)])
            array, expected = cupy_gpus.late_write()
            assert values(await send(array)) == expected

    run(main())


@pytest.mark.parametrize("where", ["task", "job", "inner scope", "another GPU's scope"])
def test_array_from_outside_that_is_freed_inside(cupy_gpus, scope, run, where):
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
            await barrier.wait()
            await barrier.wait()
        return box[0], expected

    async def neighbour():
        await barrier.wait()
        assert_written([cupy_gpus.late_write()])
        await barrier.wait()

    async def main():
        with ds.device(cupy_gpus[1]):
            return await asyncio.gather(request(), neighbour())

    barrier = asyncio.Barrier(2)
    assert_written(run(main())[:1])


@pytest.mark.parametrize("number", [1, 2])
def test_array_from_inside_that_is_freed_outside(cupy_gpus, run, number):
    scope = ds.device(cupy_gpus[number], stream="new")

    async def first():
        with scope:
            array, expected = cupy_gpus.late_write()
        later = asyncio.create_task(second())
        await barrier.wait()  # the other task has this one's stream by now
        copy = cupy_gpus.late_copy(array)
        del array
        await barrier.wait()
        await later
        return copy, expected

    async def second():
        with scope:
            await barrier.wait()
            await barrier.wait()
            assert_written([cupy_gpus.late_write()])

    barrier = asyncio.Barrier(2)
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
    cuda = cupy_gpus.module.cuda
    allocator = cuda.get_allocator()

    def hooks():
        return len(cuda.memory_hook.get_memory_hooks()) + (cuda.get_allocator() != allocator)

    async def inside(gate):
        with ds.device(cupy_gpus[1], stream=own_stream(cupy_gpus)), scope:
            await gate.wait()
            return hooks()

    async def main():
        task = asyncio.create_task(inside(gate := asyncio.Event()))
        await asyncio.sleep(0)
        beside = hooks()
        gate.set()
        return beside, await task, hooks()

    assert run(main()) == (0, 2, 0)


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


def test_job_of_a_task_that_outlived_two_scopes_leaves_their_streams(cupy_gpus, scope, run):
    """The task has fallen back on the outer stream, whose scope ends while the job is queued."""
    closed = threading.Event()

    async def outlives():
        written = await asyncio.wrap_future(pool.submit(cupy_gpus.late_write))
        with scope:
            assert_written([written])

    async def main():
        with scope:
            with scope:
                task = asyncio.create_task(outlives())
            await asyncio.sleep(0)
        with scope:  # it borrows the outer stream again, so the task's scope gets another
            closed.set()
            await task

    with ds.ThreadPoolExecutor(1) as pool:
        pool.submit(closed.wait, WAIT)
        run(main())


def test_array_that_its_maker_drops_while_another_open_scope_reads_it(cupy_gpus, scope):
    """No thread enters or leaves a scope meanwhile, so nothing shows that the array has left."""
    turn, queue, results = threading.Barrier(2, timeout=WAIT), [], []

    @scope
    def produce():
        turn.wait()
        for _ in range(4):
            array, expected = cupy_gpus.late_write()
            ds.get_device().stream.synchronize()
            queue.append((array, expected))
            turn.wait()
            turn.wait()
        assert_written([cupy_gpus.late_write()])

    @scope
    def consume():
        turn.wait()
        for _ in range(4):
            turn.wait()
            results.append((cupy_gpus.late_copy(queue[0][0]), queue.pop()[1]))
            turn.wait()

    with ds.ThreadPoolExecutor(2) as pool:
        for future in [pool.submit(produce), pool.submit(consume)]:
            future.result()
    assert_written(results)
