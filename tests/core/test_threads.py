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
