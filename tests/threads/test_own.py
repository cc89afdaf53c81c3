import asyncio
import contextvars
import inspect
import pickle
import sys
import threading

import pytest

import devicestack as ds
from support import WAIT, in_thread, python


def test_bind_runs_many_times_at_once_and_restores_each_thread(gpus):
    together = threading.Barrier(3, timeout=WAIT)

    def look():
        together.wait()
        return gpus.both(), len(ds.device_stack())

    with ds.device(gpus[1]), ds.device("cpu"):
        bound = ds.bind(look)

    def call(home):
        with ds.device(home):
            return bound(), gpus.both()

    with ds.ThreadPoolExecutor(3) as pool:
        homes = [0, gpus[2], gpus[3]]
        assert list(pool.map(call, homes)) == [(((-1, gpus[1]), 2), (h, h)) for h in homes]


def test_bind_outside_any_scope_hides_and_restores_the_callers(gpus):
    bound = ds.bind(lambda: (ds.get_device(), ds.gpu(gpus[2]).use())[0])
    with ds.device(gpus[1]):
        assert bound() is ds.DummyDevice
        assert gpus.both() == (gpus[1], gpus[1])


def test_bind_covers_generators_and_coroutines(gpus):
    def generator():
        yield gpus.both()

    async def coroutine():
        await asyncio.sleep(0)
        return gpus.both()

    with ds.device(gpus[1]):
        bound = ds.bind(generator), ds.bind(coroutine), ds.bind(lambda: coroutine())
    seen = [next(bound[0]()), asyncio.run(bound[1]()), asyncio.run(bound[2]())]
    assert seen == [(gpus[1], gpus[1])] * 3
    assert inspect.isgeneratorfunction(bound[0]) and inspect.iscoroutinefunction(bound[1])
    assert gpus.both() == (-1, 0)


def test_bind_pickles_with_the_device_alone(gpus):
    with ds.device("cpu"), ds.device(gpus[2]):
        stored = pickle.dumps([ds.bind(ds.device_stack), ds.bind(ds.current_gpu)])
    assert [in_thread(each) for each in pickle.loads(stored)] == [
        (ds.gpu(gpus[2]),),
        ds.gpu(gpus[2]),
    ]
    with pytest.raises(TypeError, match="fn"):
        ds.bind(3)


def test_thread_follows_whoever_starts_it(gpus):
    seen = []

    class Subclass(ds.Thread):
        def run(self):
            seen.append(gpus.both())

    with ds.device(gpus[1]):
        threads = [ds.Thread(target=lambda: seen.append(gpus.both())), Subclass()]
    with ds.device(gpus[2]):
        for thread in threads:
            thread.start()
            thread.join()
    assert seen == [(gpus[2], gpus[2])] * 2
    with pytest.raises(RuntimeError, match="once"):
        threads[0].start()


@pytest.mark.skipif(sys.version_info < (3, 14), reason="Thread(context=) is new in 3.14")
def test_explicit_context_wins(gpus):
    seen = []
    with ds.device(gpus[1]):
        thread = ds.Thread(
            target=lambda: seen.append(gpus.both()), context=contextvars.copy_context()
        )
    with ds.device(gpus[2]):
        thread.start()
    thread.join()
    assert seen == [(gpus[1], gpus[1])]


@pytest.mark.skipif(sys.version_info < (3, 14), reason="thread_inherit_context is new in 3.14")
@pytest.mark.parametrize("inherit", [0, 1])
def test_thread_inherit_context(inherit):
    script = """
        import asyncio, cupy, devicestack as ds
        def look():
            print(ds.get_device().id, cupy.empty(1).device.id)
        with ds.ThreadPoolExecutor(1) as pool:
            with ds.device(1):
                pool.submit(look).result()
                (thread := ds.Thread(target=look)).start()
                thread.join()
            pool.submit(look).result()
        async def user():
            ds.gpu(1).use()
            await asyncio.to_thread(look)
        async def main():
            await asyncio.create_task(user())
            await asyncio.to_thread(look)
        asyncio.run(main())
    """
    flags = ["-X", f"thread_inherit_context={inherit}"]
    assert python(script, gpus=2, flags=flags).splitlines() == ["1 1", "1 1", "-1 0", "1 1", "-1 0"]


def test_job_gets_its_submitters_context_and_nothing_from_an_earlier_job(gpus):
    other = contextvars.ContextVar("other", default="unset")

    def litter():
        ds.gpu(gpus[3]).use()
        other.set("litter")

    with ds.ThreadPoolExecutor(1) as pool:
        with ds.device(gpus[1]):
            assert pool.submit(gpus.both).result() == (gpus[1], gpus[1])
        pool.submit(litter).result()
        assert in_thread(lambda: pool.submit(gpus.both).result()) == (-1, 0)
        assert pool.submit(other.get).result() == "unset"
        other.set("mine")
        assert pool.submit(other.get).result() == "mine"
        gpus.set_raw(gpus[2])
        assert pool.submit(gpus.both).result() == (-1, gpus[2])
        assert pool.submit(dict, fn=1, function=2).result() == {"fn": 1, "function": 2}


def on_every_worker(pool, count, look):
    together = threading.Barrier(count, timeout=WAIT)
    return sorted(pool.map(lambda _: (together.wait(), look())[1], range(count)))


@pytest.mark.parametrize("default", [None, 3])
@pytest.mark.parametrize("how", ["use", "raw"])
def test_initializers_choice_stands_unless_the_submitter_has_one(gpus, how, default):
    gpus.need(4)
    ds.set_default_device(default)
    turns = iter([1, 2])
    choose = (lambda id: ds.gpu(id).use()) if how == "use" else gpus.set_raw
    with ds.ThreadPoolExecutor(2, initializer=lambda: choose(next(turns))) as pool:
        for _ in range(2):
            expected = [(-1 if (how, default) == ("raw", None) else id, id) for id in (1, 2)]
            assert on_every_worker(pool, 2, gpus.both) == expected
            with ds.device(0):
                assert on_every_worker(pool, 2, gpus.both) == [(0, 0)] * 2


def test_pool_with_devices(gpus):
    with ds.device(gpus[3]), ds.ThreadPoolExecutor(devices=[gpus[1], gpus[2], "cpu"]) as pool:
        expected = [(-1, gpus[3]), (gpus[1], gpus[1]), (gpus[2], gpus[2])]
        assert on_every_worker(pool, 3, gpus.both) == sorted(expected)
    with ds.ThreadPoolExecutor(4, devices=[gpus[1], gpus[2]]) as pool:
        assert on_every_worker(pool, 4, gpus.landed) == sorted([gpus[1], gpus[2]] * 2)
    with pytest.raises(ValueError, match="max_workers=1"):
        ds.ThreadPoolExecutor(1, devices=["cpu", 0])
    with pytest.raises(ds.DeviceUnavailableError):
        ds.ThreadPoolExecutor(devices=[64])


def test_uneven_jobs_go_to_the_free_gpu(virtual):
    release, started = threading.Event(), threading.Event()

    def slow():
        started.set()
        return release.wait(WAIT) and virtual.landed()

    with ds.ThreadPoolExecutor(devices=[1, 2]) as pool:
        busy = pool.submit(slow)
        assert started.wait(WAIT)
        quick = {pool.submit(virtual.landed).result() for _ in range(5)}
        release.set()
        assert quick == {1, 2} - {busy.result()}


def test_pool_with_devices_as_a_loops_executor(virtual, run):
    async def main():
        loop, pool = asyncio.get_running_loop(), ds.ThreadPoolExecutor(devices=[2])
        loop.set_default_executor(pool)
        with ds.device(1):
            return await loop.run_in_executor(pool, virtual.both), await asyncio.to_thread(
                virtual.both
            )

    assert run(main()) == ((2, 2), (2, 2))
