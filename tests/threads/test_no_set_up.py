"""Wherever `get_device()` names a GPU, CUDA is on it, with no `patch_threads()`.

`test_patch.py` tries the same on each library's pool, and on FastAPI.
"""

import asyncio
import concurrent.futures
import contextvars
import functools
import multiprocessing.pool
import sys
import threading

import pytest

import devicestack as ds
from support import WAIT, in_thread, installed, need, python

WRAPPED = """
    import asyncio, concurrent.futures.thread, multiprocessing.pool, sys, threading
    import anyio._backends._asyncio, trio._core._thread_cache, devicestack as ds
    def state():
        things = asyncio.BaseEventLoop, threading.Thread, concurrent.futures.ThreadPoolExecutor
        things += multiprocessing.pool.ThreadPool, anyio._backends._asyncio.AsyncIOBackend
        things += trio._core._thread_cache.ThreadCache, trio.lowlevel.TrioToken
        return [dict(vars(each)) for each in things], sys.meta_path.copy()
    async def request(spec):
        async with ds.DevicePool([spec]).lease():
            with ds.device(spec):
                await anyio.to_thread.run_sync(ds.bind(ds.get_device))
    before = state()
    with ds.testing.virtual_gpus(2):
        for spec in ("cpu", 1):
            ds.set_default_device(spec)
            asyncio.run(request(spec))
            print(state() == before)
"""


@pytest.mark.parametrize(("hooks", "untouched"), [(None, "True\nFalse"), (0, "True\nTrue")])
def test_nothing_is_patched_until_a_gpu_is_chosen(hooks, untouched):
    installed("anyio"), installed("trio")
    assert python(WRAPPED, DEVICESTACK_HOOKS=hooks) == untouched


@pytest.mark.parametrize("chosen_by", ["set_default_device", "the environment"])
def test_default_reaches_older_threads_and_makes_no_other_context(chosen_by):
    script = f"""
        import asyncio, concurrent.futures, threading, cupy, devicestack as ds
        def landed():
            seen.append(cupy.empty(1).device.id)
        def older():
            chosen.wait()
            ds.get_device(), landed()

        seen, chosen, pool = [], threading.Event(), concurrent.futures.ThreadPoolExecutor(1)
        pool.submit(int).result()
        threads = [threading.Thread(target=older), threading.Timer(0, landed)]
        threads[0].start()
        ds.set_default_device(3) if {chosen_by == "set_default_device"} else ds.get_device()
        chosen.set()
        threads[1].start()
        pool.submit(landed).result()
        concurrent.futures.ThreadPoolExecutor(initializer=landed).submit(int).result()
        asyncio.run(asyncio.to_thread(landed))
        for thread in threads:
            thread.join()
        print(seen, machine.contexts)
    """
    variable = 3 if chosen_by == "the environment" else None
    assert python(script, gpus=4, DEVICESTACK_DEVICE=variable) == "[3, 3, 3, 3, 3] {3}"


def test_context_that_is_carried_by_hand(gpus):
    seen = []

    def look():
        seen.append(gpus.both())

    with ds.device(gpus[1]):
        contexts = [contextvars.copy_context() for _ in range(4)]
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(contexts[0].run, look)
        pool.submit(functools.partial(contexts[1].run, look))
        assert pool.submit(gpus.both).result() == (-1, 0)
    with multiprocessing.pool.ThreadPool(1) as pool:
        pool.apply(contexts[2].run, [look])
    (thread := threading.Thread(target=contexts[3].run, args=[look])).start()
    thread.join()
    assert seen == [(gpus[1], gpus[1])] * 4


@pytest.mark.skipif(sys.version_info < (3, 14), reason="threads have contexts from Python 3.14")
def test_thread_that_inherits_a_context():
    script = """
        import concurrent.futures, contextvars, threading, support, devicestack as ds
        gpus, seen = support.Gpus("simulated"), []
        def look():
            seen.append(gpus.both())
        with ds.device(1):
            given = threading.Thread(target=look, context=contextvars.copy_context())
        with concurrent.futures.ThreadPoolExecutor(1) as pool, ds.device(2):
            for thread in (given, threading.Thread(target=look)):
                thread.start()
                thread.join()
            pool.submit(look)  # its worker must not keep this scope for later jobs
        print(seen)
    """
    found = python(script, gpus=3, flags=["-X", "thread_inherit_context=1"])
    assert found == "[(1, 1), (2, 2), (-1, 0)]"


def test_loop_that_starts_inside_a_scope_or_after_it(gpus, run):
    async def look():
        return gpus.both(), await asyncio.to_thread(gpus.both)

    expected = ((gpus[1], gpus[1]),) * 2
    loop = run.new_loop()
    with ds.device(gpus[1]):
        assert run(look()) == expected
        task = loop.create_task(look())
    assert loop.run_until_complete(task) == expected
    loop.run_until_complete(loop.shutdown_default_executor())
    loop.close()


def test_loop_on_another_thread(gpus, run):
    """Zarr keeps one, and sends it each read."""

    async def look():
        await asyncio.sleep(0)
        return gpus.both(), await asyncio.to_thread(gpus.both)

    loop = run.new_loop()
    (thread := threading.Thread(target=loop.run_forever)).start()
    try:
        for id in (gpus[1], gpus[2], -1):
            with ds.device(id):
                found = asyncio.run_coroutine_threadsafe(look(), loop).result(WAIT)
            assert found == ((id, max(id, 0)),) * 2
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_portal_to_a_loop_on_another_thread(gpus, backend):
    portals, _ = need("anyio.from_thread"), need(backend)
    with portals.start_blocking_portal(backend) as portal:
        with ds.device(gpus[1]):
            assert portal.call(gpus.both) == (gpus[1], gpus[1])
        assert portal.call(gpus.both) == (-1, 0)


def test_workers_device_is_the_default_in_an_empty_context(gpus):
    def handler():
        with ds.ThreadPoolExecutor(1) as inner:
            elsewhere = inner.submit(gpus.both).result(), in_thread(ds.bind(gpus.both))
        with ds.device("cpu"):
            nearest = ds.as_device("cuda").id
        return {gpus.both(), *elsewhere, (ds.xp.empty(1).device.id, nearest)}

    with ds.ThreadPoolExecutor(devices=[gpus[1]]) as pool:
        for default in (None, gpus[2]):
            ds.set_default_device(default)
            found = pool.submit(lambda: contextvars.Context().run(handler)).result()
            assert found == {(gpus[1], gpus[1])}
        with ds.device(gpus[2]):
            context = contextvars.copy_context()
        assert pool.submit(context.run, gpus.both).result() == (gpus[1], gpus[1])


def test_grpc_handlers():
    installed("grpc")
    script = """
        import grpc, threading, support, devicestack as ds
        gpus, together = support.Gpus("simulated"), threading.Barrier(2, timeout=30)
        def handle(request, context):
            together.wait()
            return bytes([*gpus.both(), ds.xp.empty(1).device.id])
        methods = {"Look": grpc.unary_unary_rpc_method_handler(handle)}
        handlers = [grpc.method_handlers_generic_handler("Test", methods)]
        server = grpc.server(ds.ThreadPoolExecutor(devices=[1, 2]), handlers)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        options = [("grpc.enable_http_proxy", 0)]
        with grpc.insecure_channel(f"127.0.0.1:{port}", options) as channel:
            calls = [channel.unary_unary("/Test/Look").future(b"") for _ in range(4)]
            print(sorted({tuple(call.result()) for call in calls}))
        server.stop(None).wait()
    """
    assert python(script, gpus=3) == "[(1, 1, 1), (2, 2, 2)]"


def test_zarrs_own_loop():
    installed("zarr")
    script = """
        import cupy, zarr.core.sync, devicestack as ds
        async def allocate():
            return cupy.empty(1).device.id
        zarr.core.sync.sync(allocate())  # this starts its loop, before any GPU is chosen
        with ds.device(2):
            print(zarr.core.sync.sync(allocate()))
    """
    assert python(script, gpus=3) == "2"
