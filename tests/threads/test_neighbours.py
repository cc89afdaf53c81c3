"""Tracers and web frameworks, which wrap the same methods as we do. Their patches never come off,
so each case has a process of its own."""

import asyncio
import concurrent.futures
import sys

import pytest

import devicestack as ds
from support import in_thread, installed, need, python

# Each defines `start()`, and `traced()`, which says whether the tracer's own state got here.
TRACERS = {
    "sentry_sdk": """
        import sentry_sdk
        def start():
            sentry_sdk.init()  # with no DSN, it sends nothing
            sentry_sdk.get_isolation_scope().set_tag("request", 7)
        def traced():
            return sentry_sdk.get_isolation_scope()._tags == {"request": 7}
    """,
    "opentelemetry.instrumentation.threading": """
        from opentelemetry import context
        from opentelemetry.instrumentation.threading import ThreadingInstrumentor
        def start():
            ThreadingInstrumentor().instrument()
            context.attach(context.set_value("request", 7))
        def traced():
            return context.get_value("request") == 7
    """,
}
BESIDE_A_TRACER = """
        import concurrent.futures, sys, threading, warnings, support, devicestack as ds
        warnings.simplefilter("error")
        gpus = support.Gpus("simulated")
        def look():
            return *gpus.both(), gpus.streams(), traced()

        def with_target(kind):
            seen = []
            (thread := kind(target=lambda: seen.append(look()))).start()
            thread.join()
            return seen[0]
        def with_run(kind):
            class Subclass(kind):
                def run(self):
                    self.seen = look()
            (thread := Subclass()).start()
            thread.join()
            return thread.seen
        def in_pool(kind):
            with kind(1) as pool:
                return [pool.submit(look).result(), *pool.map(lambda _: look(), "ab")]
        def check(thread, pool):
            for gpu in (1, 2):
                with ds.device(gpu, stream="new"):
                    assert {with_target(thread), *in_pool(pool)} == {look()}
                    assert with_run(thread)[:3] == look()[:3]  # OpenTelemetry misses a subclass

        first = ds.patch_threads() if ORDER == "ours first" else None
        start()
        assert traced()
        check(ds.Thread, ds.ThreadPoolExecutor)
        with first or ds.patch_threads():
            check(ds.Thread, ds.ThreadPoolExecutor)
            check(threading.Thread, concurrent.futures.ThreadPoolExecutor)
        with ds.device(3):
            inherits = getattr(sys.flags, "thread_inherit_context", False)
            print(with_target(threading.Thread)[1::2] == (3 if inherits else 0, True))
"""
WITH_NO_SET_UP = """
        import anyio.to_thread, asyncio, concurrent.futures, threading, warnings
        import support, devicestack as ds
        warnings.simplefilter("error")
        gpus = support.Gpus("simulated")
        def look():
            return *gpus.both(), traced()
        async def in_a_scope():
            with ds.device(1):
                return {await anyio.to_thread.run_sync(look), await asyncio.to_thread(look)}

        if ORDER == "ours first":
            with ds.device(2):
                pass
        start()
        seen = [asyncio.run(in_a_scope())]
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(int).result()
            ds.set_default_device(3)
            seen.append(pool.submit(look).result())
        (thread := threading.Thread(target=lambda: seen.append(look()))).start()
        thread.join()
        print(seen)
"""


@pytest.mark.parametrize("order", ["ours first", "theirs first"])
@pytest.mark.parametrize("tracer", TRACERS)
def test_threads_and_jobs_get_our_scope_and_the_tracers(tracer, order):
    installed(tracer)
    script = f"{TRACERS[tracer]}\n        ORDER = {order!r}{BESIDE_A_TRACER}"
    assert python(script, gpus=4) == "True"


@pytest.mark.parametrize("order", ["ours first", "theirs first"])
@pytest.mark.parametrize("tracer", TRACERS)
def test_cuda_follows_beside_a_tracer_with_no_patch_threads(tracer, order):
    installed(tracer), installed("anyio")
    script = f"{TRACERS[tracer]}\n        ORDER = {order!r}{WITH_NO_SET_UP}"
    assert python(script, gpus=4) == "[{(1, 1, True)}, (3, 3, True), (3, 3, True)]"


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
@pytest.mark.parametrize("order", ["ours first", "theirs first", "no patch_threads"])
def test_django_view_under_a_synchronous_middleware(order, loop):
    installed("django"), installed("sentry_sdk"), installed(loop)
    script = f"""
        import asyncio, sys, types, support, devicestack as ds
        if {order == "ours first"}:
            ds.patch_threads()
        import httpx, sentry_sdk
        from django.conf import settings
        from django.core.asgi import get_asgi_application
        from django.http import JsonResponse
        from django.urls import path
        gpus = support.Gpus("simulated")

        def middleware(get_response):
            def call(request):
                with ds.device(request.GET["gpu"]):
                    return get_response(request)
            return call

        async def view(request):
            before = gpus.both()
            await together.wait()
            return JsonResponse([*before, *gpus.both()], safe=False)

        async def main():
            async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
                urls = [f"http://127.0.0.1/?gpu={{gpu}}" for gpu in (1, 2, 3)]
                replies = await asyncio.gather(*map(client.get, urls))
            print([set(reply.json()) for reply in replies], gpus.both())

        together, urlpatterns = asyncio.Barrier(3), [path("", view)]
        settings.configure(
            ROOT_URLCONF="__main__", MIDDLEWARE=["__main__.middleware"], ALLOWED_HOSTS=["*"]
        )
        sentry_sdk.init()
        app = get_asgi_application()
        if {order == "theirs first"}:
            ds.patch_threads()
        support.runner({loop!r})(main())
    """
    assert python(script, gpus=4) == "[{1}, {2}, {3}] (-1, 0)"


def test_asgiref_in_both_directions(gpus, run):
    sync = need("asgiref.sync")

    async def view():
        await asyncio.sleep(0)
        return {gpus.both(), await sync.sync_to_async(gpus.both)()}

    def middleware():
        with ds.device(gpus[1]):
            inside = sync.async_to_sync(view)()
        return inside, gpus.both()

    async def server():
        return await sync.sync_to_async(middleware)()

    expected = {(gpus[1], gpus[1])}, (-1, 0)
    assert in_thread(middleware) == run(server()) == expected


@pytest.mark.parametrize("decorated", [False, True])
def test_response_streamed_from_a_synchronous_generator(simulated, decorated):
    responses, httpx = need("fastapi.responses"), need("httpx")

    def leaky():
        with ds.device(2):
            for _ in range(3):
                yield str(simulated.landed())

    async def main():
        app = responses.StreamingResponse((ds.device(2)(leaky) if decorated else leaky)())
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            return (await client.get("http://127.0.0.1/")).text

    if decorated:
        assert asyncio.run(main()) == "222"
    else:
        with pytest.warns(ds.ScopeWarning, match="streams a response, decorate the generator"):
            asyncio.run(main())


def test_unknown_version_is_left_alone_with_a_warning():
    script = """
        import concurrent.futures, sys, threading, types, warnings, pytest, devicestack as ds
        class WorkerThread:
            def start(self):
                pass
        anyio, start = types.ModuleType("a later AnyIO"), WorkerThread.start
        anyio.WorkerThread = WorkerThread
        sys.modules["anyio._backends._asyncio"] = anyio

        before = threading.Thread.start, concurrent.futures.ThreadPoolExecutor.submit
        with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning):
            ds.patch_threads()
        assert (threading.Thread.start, concurrent.futures.ThreadPoolExecutor.submit) == before

        with pytest.warns(RuntimeWarning, match="does not know this version of anyio"):
            ds.patch_threads()
        with ds.testing.virtual_gpus(2), ds.device(1):
            with concurrent.futures.ThreadPoolExecutor() as pool:
                print(WorkerThread.start is start, pool.submit(ds.current_gpu).result())
    """
    assert python(script) == "True cuda:1"


@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.skipif(sys.version_info < (3, 14), reason="buffersize is new in Python 3.14")
def test_buffered_map_runs_in_its_callers_scope(gpus, patched):
    kind = concurrent.futures.ThreadPoolExecutor if patched else ds.ThreadPoolExecutor
    with ds.patch_threads() as patch, kind(1) as pool:
        if not patched:
            patch.undo()
        with ds.device(gpus[1]):
            results = pool.map(lambda _: gpus.both(), range(4), buffersize=1)
        with ds.device(gpus[2]):
            assert set(results) == {(gpus[1], gpus[1])}


@pytest.mark.skipif(sys.version_info < (3, 14), reason="it is new in Python 3.14")
def test_pool_of_interpreters_works_as_without_the_patch():
    script = """
        import concurrent.futures, devicestack as ds
        with ds.patch_threads(), concurrent.futures.InterpreterPoolExecutor(1) as pool:
            print(pool.submit(lambda: 7).result(), *pool.map(lambda n: n, [8], buffersize=1))
    """
    assert python(script) == "7 8"
