"""A scope carries its stream, and work handed to a thread stays in order with the submitter's."""

import asyncio
import concurrent.futures
import contextvars
import pickle
import threading

import numpy
import pytest

import devicestack as ds
from support import ROOT, WAIT, in_thread, need, python, values


@pytest.fixture
def cupy(cupy_gpus):
    return cupy_gpus.module


def stream_on(cupy, gpu):
    with ds.device(gpu):
        return cupy.cuda.Stream(non_blocking=True)


def test_nesting(cupy_gpus, cupy):
    gpu, current = cupy_gpus[1], cupy.cuda.get_current_stream
    outer, inner, raw = (stream_on(cupy, gpu) for _ in range(3))
    unscoped = ds.device(gpu)(ds.bind)(current)
    with ds.device(gpu, stream=outer):
        with ds.device(gpu), ds.device("cpu"):
            assert current() is outer
        with ds.device(cupy_gpus[2], stream="new" if cupy_gpus.count > 1 else None), ds.device(gpu):
            assert current() is outer
        bound = ds.bind(current)
        with ds.device(gpu, stream=inner):
            assert (current(), bound(), in_thread(bound), current()) == (inner, outer, outer, inner)
        with raw:
            with ds.device(gpu):
                assert current() is raw
            with ds.device(gpu, stream=outer):
                assert current() is outer
            assert (unscoped(), current()) == (raw, raw)
        assert current() is outer
    assert cupy_gpus.streams() == (0, 0, 0, 0)


def test_exit_restores_a_stream_set_by_use(cupy_gpus, cupy):
    def work():
        used = stream_on(cupy, 0).use()
        with ds.device(0, stream="new"):
            cupy_gpus.set_raw(cupy_gpus[1])
        return cupy.cuda.get_current_stream(0) is used

    assert in_thread(work)


def test_bad_streams_change_nothing(simulated):
    stream = stream_on(simulated.module, 1)
    for spec in (2, "cpu"):
        with pytest.raises(ds.DeviceMismatchError, match="stream='new'"), ds.device(spec, stream):
            pass
    with pytest.raises(ds.DeviceUnavailableError), ds.device(64, stream="new"):
        pass
    for kind, value in ((ValueError, "fresh"), (TypeError, 0)):
        with pytest.raises(kind, match="a CuPy stream, 'new' or None"):
            ds.device(1, stream=value)
    with pytest.raises(TypeError, match="given stream"):
        pickle.dumps(ds.device(1, stream))
    assert (simulated.both(), simulated.streams(), ds.device_stack()) == ((-1, 0), (0,) * 4, ())
    with pickle.loads(pickle.dumps(ds.device(1, stream=" New"))):
        assert simulated.streams()[1] != 0
        assert in_thread(pickle.loads(pickle.dumps(ds.bind(ds.current_gpu)))).id == 1


@pytest.mark.parametrize("spec", ["cpu", "auto", 1])
def test_new_and_wait_work_where_there_are_no_streams(virtual, spec):
    async def main():
        with ds.device(spec, stream="new") as device:
            return await device.wait(), ds.get_device() == device

    assert asyncio.run(main()) == (None, True)


def test_each_task_keeps_its_stream_across_await(cupy_gpus, run):
    async def look():
        await asyncio.sleep(0)
        return cupy_gpus.streams()

    async def request(number):
        with ds.device(cupy_gpus[number], stream="new"):
            mine = cupy_gpus.streams()
            await together.wait()
            others = await asyncio.gather(look(), asyncio.to_thread(cupy_gpus.streams))
            assert [await look(), *others] == [mine] * 3
        assert await look() == (0, 0, 0, 0)
        return mine

    async def main():
        return await asyncio.gather(*map(request, range(8)))

    together = asyncio.Barrier(8)
    assert len(set(run(main()))) == 8


@pytest.mark.parametrize(
    "how", ["with", "error", "call", "generator", "coroutine", "async generator"]
)
def test_new_stream_is_ordered_both_ways_and_the_host_never_waits(cupy_gpus, cupy, how):
    scope, made = ds.device(0, stream="new"), []

    def copy():
        assert cupy.cuda.get_current_stream() is not enclosing
        made.append(cupy.empty_like(source))
        cupy_gpus.stall()
        made[-1].data.copy_from_device_async(source.data, source.nbytes)

    async def coroutine():
        copy()

    async def async_generator():
        while True:
            yield copy()

    def failing():
        with pytest.raises(KeyError), scope:
            raise KeyError(copy())

    def entering():
        with scope:
            copy()

    generator, agen = scope(lambda: (copy() for _ in "ab"))(), scope(async_generator)()
    step = {
        "with": entering,
        "error": failing,
        "call": scope(copy),
        "generator": generator.__next__,
        "coroutine": lambda: list(scope(coroutine)().__await__()),
        "async generator": lambda: list(agen.asend(None)),
    }[how]
    with ds.device(0), cupy.cuda.Stream(non_blocking=True) as enclosing:
        for _ in range(2):
            source, expected = cupy_gpus.late_write()
            step()
            assert not enclosing.done
            assert values(made[-1]) == expected


@pytest.mark.parametrize("decorated", [False, True])
@pytest.mark.parametrize("newer", ["cpu", 0])
def test_new_stream_that_closes_out_of_order_is_still_ordered(cupy_gpus, cupy, newer, decorated):
    def leaky():
        with ds.device(0, stream="new"):
            yield cupy_gpus.late_write()

    def generator():
        written = next(leaked := leaky())
        with ds.device(newer):
            with pytest.warns(ds.ScopeWarning):
                leaked.close()
            if decorated:
                yield written
        yield written

    with ds.device(0), cupy.cuda.Stream(non_blocking=True):
        array, expected = next((ds.device(0)(generator) if decorated else generator)())
        assert values(array) == expected


@pytest.mark.parametrize("id", [-1, 1])
@pytest.mark.parametrize("kind", ["function", "generator"])
def test_decorated_code_keeps_nothing_of_a_scope_that_it_once_ran_under(cupy_gpus, kind, id):
    def look():
        return cupy_gpus.landed(), cupy_gpus.streams()

    id = id if id < 0 else cupy_gpus[id]
    steps = ds.device(id)(lambda: (look() for _ in "ab"))()
    call = ds.device(id)(look) if kind == "function" else steps.__next__
    with ds.device(cupy_gpus[2], stream="new"):
        assert ds.bind(call)()[1] == cupy_gpus.streams()
    assert call() == (max(id, 0), (0, 0, 0, 0))


def test_new_streams_are_reused(simulated):
    with ds.device(3, stream="new"):
        before = simulated.machine.calls["streamCreate"]
    for _ in range(50):
        with ds.device(3, stream="new"), ds.device(3, stream="new"):
            pass
    assert simulated.machine.calls["streamCreate"] - before <= 1


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_wait_lets_the_loop_run_and_can_be_cancelled(cupy_gpus, cupy, backend):
    anyio, release, ran = need("anyio"), threading.Event(), []
    need(backend)

    async def main():
        with ds.device(cupy_gpus[1], stream="new") as device:
            stream = cupy.cuda.get_current_stream()
            stream.launch_host_func(lambda _: ran.append(release.wait(WAIT)), None)
            with anyio.move_on_after(0.01) as waiting:
                await device.wait()
            assert (waiting.cancelled_caught, ran) == (True, [])
            release.set()
            await device.wait()
            assert ran == [True]

    anyio.run(main, backend=backend)


def own_pool(job):
    with ds.ThreadPoolExecutor(1) as pool:
        return pool.submit(job).result()


def pool_with_devices(job):
    with ds.ThreadPoolExecutor(devices=[ds.current_gpu()]) as pool:
        return pool.submit(job).result()


def own_thread(job, kind=ds.Thread):
    found = []
    (thread := kind(target=lambda: found.append(job()))).start()
    thread.join()
    return found[0]


def patched_thread(job):
    with ds.patch_threads():
        return own_thread(job, threading.Thread)


def patched_pool(job):
    with ds.patch_threads(), concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(job).result()


def to_thread(job):
    return asyncio.run(ds.device(None)(asyncio.to_thread)(job))


def map_devices(job):
    return ds.map_devices(job, [ds.current_gpu()])[0]


WAYS = [
    own_pool,
    pool_with_devices,
    own_thread,
    patched_thread,
    patched_pool,
    to_thread,
    map_devices,
]


def hand_over_and_back(gpus, way):
    array, expected = gpus.late_write()
    assert way(lambda: values(array)) == expected
    array, expected = way(gpus.late_write)
    assert values(array) == expected


@pytest.mark.parametrize("how", ["scope", "raw", "raw over scope", "per thread"])
@pytest.mark.parametrize("way", WAYS)
def test_job_is_in_order_with_its_submitter(cupy_gpus, cupy, way, how):
    with ds.device(cupy_gpus[1], stream="new" if "scope" in how else None):
        if how == "scope":
            return hand_over_and_back(cupy_gpus, way)
        with cupy.cuda.Stream.ptds if how == "per thread" else cupy.cuda.Stream(non_blocking=True):
            hand_over_and_back(cupy_gpus, way)


def test_job_follows_the_submitters_stream_on_another_gpu(simulated):
    with ds.device(2), simulated.module.cuda.Stream(non_blocking=True):
        array, expected = simulated.late_write()
        with ds.device(1):
            assert own_pool(lambda: values(array)) == expected


def test_map_devices_finishes_its_work_on_the_callers_gpu_too(cupy_gpus):
    write = ds.device(cupy_gpus[1])(cupy_gpus.late_write)
    with ds.device(cupy_gpus[1], stream="new"):
        for device in ("cpu", cupy_gpus[2]):
            ((array, expected),) = ds.map_devices(write, [device])
            assert values(array) == expected


def test_jobs_are_in_order_when_each_thread_has_its_own_default_stream():
    script = f"""
        import runpy, support, devicestack as ds
        tests = runpy.run_path({str(ROOT / "tests/core/test_streams.py")!r})
        gpus = support.Gpus("simulated")
        with ds.device(1):
            assert gpus.streams()[1] == 2
            for way in tests["WAYS"]:
                tests["hand_over_and_back"](gpus, way)
        print(machine.contexts)
    """
    assert python(script, gpus=4, CUPY_CUDA_PER_THREAD_DEFAULT_STREAM=1) == "{0, 1}"


def test_result_of_a_pool_with_devices_is_safe_on_any_stream(cupy_gpus, cupy):
    with ds.ThreadPoolExecutor(devices=[cupy_gpus[1]]) as pool:
        array, expected = pool.submit(cupy_gpus.late_write).result()
    with ds.device(cupy_gpus[1]), cupy.cuda.Stream(non_blocking=True):
        assert values(array) == expected


def test_transfers_use_the_scopes_stream_in_a_thread_that_nothing_has_bound(cupy_gpus):
    with ds.device(cupy_gpus[1], stream="new"):
        array, expected = cupy_gpus.late_write()
        assert in_thread(contextvars.copy_context().run, values, array) == expected
        assert ds.to_cpu(ds.to_gpu(numpy.arange(3))).tolist() == [0, 1, 2]
