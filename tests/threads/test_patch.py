"""`patch_threads`, with the real libraries."""

import asyncio
import concurrent.futures
import contextvars
import multiprocessing.pool
import socket
import sys
import threading

import pytest

import devicestack as ds
from support import WAIT, in_thread, installed, need, python


@pytest.fixture
def patched():
    with ds.patch_threads():
        yield


def plain_thread(look):
    seen = []
    thread = threading.Thread(target=lambda: seen.append(look()))
    thread.start()
    thread.join()
    return seen


def futures(look):
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda _: look(), range(5)))


def thread_pool(look):
    def each(*args):
        return look()

    with multiprocessing.pool.ThreadPool(2) as pool:
        seen = [pool.apply(look), *pool.map(each, "ab"), *pool.starmap(each, [()])]
        seen += [
            *pool.imap(each, "ab"),
            *pool.imap_unordered(func=each, iterable="ab", chunksize=2),
        ]
        pool.apply_async(look, callback=lambda _: seen.append(look())).wait()
    return seen


def joblib_threads(look):
    joblib = need("joblib")
    return joblib.Parallel(2, backend="threading")(joblib.delayed(look)() for _ in range(30))


def dask_threads(look):
    need("dask")
    return need("dask.threaded").get({str(n): (look,) for n in range(5)}, list("01234"))


def to_thread(look):
    return [asyncio.run(asyncio.to_thread(look))]


def anyio_asyncio(look):
    need("anyio")
    return [need("anyio").run(need("anyio.to_thread").run_sync, look)]


def anyio_trio(look):
    need("anyio"), need("trio")
    return [need("anyio").run(need("anyio.to_thread").run_sync, look, backend="trio")]


def trio_threads(look):
    return [need("trio").run(need("trio").to_thread.run_sync, look)]


WAYS = [plain_thread, futures, thread_pool, joblib_threads, dask_threads, to_thread]
WAYS += [anyio_asyncio, anyio_trio, trio_threads]


@pytest.mark.parametrize("way", WAYS)
def test_scope_default_and_stream_reach_the_job(gpus, patched, way):
    def look():
        return *gpus.both(), gpus.streams()

    with ds.device(gpus[1], stream=gpus.new):
        assert set(way(look)) == {look()}
    assert {(device, streams) for device, _, streams in way(look)} == {(-1, (0, 0, 0, 0))}
    ds.set_default_device(gpus[2])
    assert set(way(gpus.both)) == {(gpus[2], gpus[2])}


@pytest.mark.parametrize("way", WAYS)
def test_default_reaches_the_job_with_no_set_up(gpus, way):
    for number in (2, 1):
        ds.set_default_device(gpus[number])
        assert set(way(gpus.both)) == {(gpus[number], gpus[number])}


@pytest.mark.parametrize("way", WAYS)
def test_cuda_agrees_with_whatever_python_gives_the_job(gpus, way):
    ds.set_default_device(gpus[3])
    inherits = way is plain_thread and getattr(sys.flags, "thread_inherit_context", False)
    copies = way in (to_thread, anyio_asyncio, anyio_trio, trio_threads)
    expected = gpus[1] if inherits or copies else gpus[3]
    with ds.device(gpus[1]):
        ((named, landed),) = set(way(gpus.both))
    assert named == landed and (named == expected or way is dask_threads)  # Dask's version decides


@pytest.mark.parametrize(
    "kind", [concurrent.futures.ThreadPoolExecutor, multiprocessing.pool.ThreadPool]
)
@pytest.mark.parametrize("made", ["before", "after"])
def test_worker_keeps_nothing(gpus, kind, made):
    def run(job):
        return pool.apply(job) if hasattr(pool, "apply") else pool.submit(job).result()

    pool = kind(1) if made == "before" else None
    with ds.patch_threads(), ds.device(gpus[1], stream=gpus.new):
        pool = pool or kind(1)
        assert run(gpus.both) == (gpus[1], gpus[1])
        run(ds.gpu(gpus[2]).use)
    with pool:
        assert (run(gpus.both), run(gpus.streams)) == ((-1, 0), (0, 0, 0, 0))


def test_initializers_use_stands(gpus, patched):
    with concurrent.futures.ThreadPoolExecutor(1, initializer=ds.gpu(gpus[2]).use) as pool:
        with ds.device(gpus[1]):
            assert pool.submit(gpus.both).result() == (gpus[1], gpus[1])
        assert pool.submit(gpus.both).result() == (gpus[2], gpus[2])


def test_other_context_variables_behave_as_they_did(virtual):
    other = contextvars.ContextVar("other", default="unset")
    other.set("set")
    before = plain_thread(other.get), futures(other.get)
    with ds.patch_threads(), ds.device(1):
        assert (plain_thread(other.get), futures(other.get)) == before


def test_twice_and_undo_beside_another_librarys_patch(virtual, monkeypatch):
    with ds.device(1):
        original, finders, calls = dict(vars(threading.Thread)), sys.meta_path.copy(), []
        unpatched = plain_thread(virtual.landed)  # on Python 3.14, a thread may inherit the scope
        with ds.patch_threads():
            again = ds.patch_threads()
            again.undo(), again.undo()
            assert plain_thread(virtual.landed) == [1]
        assert (dict(vars(threading.Thread)), sys.meta_path) == (original, finders)
        with monkeypatch.context() as theirs:
            theirs.setattr(threading.Thread, "start", threading.Thread.start)
            with ds.patch_threads():
                ours = threading.Thread.start
                threading.Thread.start = lambda self: calls.append(ours(self))
            assert (plain_thread(virtual.landed), len(calls)) == (unpatched, 1)


def test_library_threads_under_the_patch_touch_no_other_gpu():
    script = """
        import concurrent.futures, numpy, cupy, devicestack as ds
        ds.set_default_device(2)
        ds.patch_threads()
        stream = lambda *args: cupy.cuda.get_current_stream().ptr
        with ds.device(1, stream="new"), concurrent.futures.ThreadPoolExecutor() as pool:
            pool.submit(cupy.empty, 1).result()
            print(ds.map_devices(stream, [1]))
            print(list(ds.DeviceLoader([0], transform=stream)))
        print(machine.contexts)
    """
    assert python(script, gpus=3) == "[0]\n[0]\n{1, 2}"


def test_libraries_imported_later_and_no_cuda_without_a_gpu():
    need("anyio"), need("trio")
    script = """
        import sys, devicestack as ds
        ds.patch_threads()
        print({"anyio", "trio", "greenlet", "cupy"} & set(sys.modules))
        import anyio, cupy, multiprocessing.pool
        from anyio.to_thread import run_sync
        def everywhere(look):
            with multiprocessing.pool.ThreadPool(1) as pool:
                loops = [anyio.run(run_sync, look, backend=b) for b in ("asyncio", "trio")]
                return [pool.apply(look), *loops]
        print(everywhere(int), machine.initialised)
        with ds.device(1):
            print(everywhere(lambda: cupy.empty(1).device.id))
    """
    assert python(script, gpus=2) == "set()\n[0, 0, 0] False\n[1, 1, 1]"


def test_thread_in_a_forked_child_still_runs():
    script = """
        import concurrent.futures, os, threading, devicestack as ds
        ds.patch_threads()
        with ds.device(1, stream="new"):
            if (child := os.fork()) == 0:
                (thread := threading.Thread(target=os.write, args=(1, b"ran "))).start()
                thread.join()
                concurrent.futures.ThreadPoolExecutor().submit(os.write, 1, b"ran ").result()
        child or os._exit(0)
        print(os.waitpid(child, 0)[1])
    """
    assert python(script, gpus=2) == "ran ran 0"


GEVENT = """
    {imports}
    import gevent, cupy, devicestack as ds
    def look():
        return ds.get_device().id, cupy.empty(1).device.id, cupy.cuda.get_current_stream().ptr
    def turns():
        seen = {{look()}}
        for _ in range(3):
            gevent.sleep(0)
            seen.add(look())
        return seen
    def scoped(gpu):
        with ds.device(gpu, stream="new"):
            mine, child = look(), gevent.spawn(turns)
            assert turns() == child.get() == {{mine}} and mine[:2] == (gpu, gpu)
        assert turns() == {{(-1, 0, 0)}}
        return mine[2]
    jobs = [gevent.spawn(turns), *(gevent.spawn(scoped, gpu) for gpu in (1, 2, 1))]
    print(jobs[0].get(), len({{job.get() for job in jobs[1:]}} - {{0}}), look())
"""
MONKEY, PATCH = (
    "import gevent.monkey as m; m.patch_all()",
    "import devicestack as ds; ds.patch_threads()",
)


@pytest.mark.parametrize(
    "imports", [[PATCH], [MONKEY, PATCH], [PATCH, MONKEY], ["import cupy", MONKEY, PATCH]], ids=str
)
def test_greenlets_keep_their_gpu_and_stream(imports):
    installed("gevent")
    script = GEVENT.format(imports="; ".join(imports))
    assert python(script, gpus=3) == "{(-1, 0, 0)} 3 (-1, 0, 0)"


def test_bare_greenlets_and_another_tracer(virtual):
    greenlet = need("greenlet")

    def work():
        switches, main = [], greenlet.getcurrent()

        def theirs(event, pair):
            switches.append(event)

        def other():
            with ds.device(2):
                main.switch(virtual.both())
                return virtual.both()

        greenlet.settrace(theirs)
        with ds.patch_threads(), ds.device(1):
            child = greenlet.greenlet(other)
            seen = [child.switch(), virtual.both(), child.switch(), virtual.both()]
        return seen, len(switches), greenlet.gettrace() is theirs

    assert in_thread(work) == ([(2, 2), (1, 1)] * 2, 4, True)


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
def test_every_threaded_part_of_fastapi_with_no_set_up(simulated, loop):
    fastapi, uvicorn, httpx, _ = map(need, ("fastapi", "uvicorn", "httpx", loop))
    app, seen = fastapi.FastAPI(), []

    def note(gpu):
        seen.append((gpu, gpu) == simulated.both() and simulated.streams()[gpu] != 0)
        return b"."

    async def scope(gpu: int):
        with ds.device(gpu, stream="new"):
            yield

    def dependency(gpu: int):
        note(gpu)

    @app.get("/", dependencies=[fastapi.Depends(scope), fastapi.Depends(dependency)])
    def endpoint(gpu: int, later: fastapi.BackgroundTasks):
        later.add_task(note, gpu)
        return fastapi.responses.StreamingResponse(note(gpu) for _ in [note(gpu), 0])

    async def ask(port):
        async with httpx.AsyncClient(trust_env=False, timeout=WAIT) as client:
            urls = [f"http://127.0.0.1:{port}/?gpu={n % 4}" for n in range(40)]
            return {reply.text for reply in await asyncio.gather(*map(client.get, urls))}

    server = uvicorn.Server(uvicorn.Config(app, loop=loop, ws="none", log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener.dup()],))
        thread.start()
        try:
            assert asyncio.run(ask(listener.getsockname()[1])) == {".."}
        finally:
            server.should_exit = True
            thread.join(WAIT)
    assert seen == [True] * 200
