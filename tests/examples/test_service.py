"""docs/examples/service.py, under uvicorn."""

import asyncio
import concurrent.futures
import json
import runpy
import socket
import threading
import types

import pytest

import devicestack as ds
from support import ROOT, WAIT, eventually, need


@pytest.fixture(params=["asyncio", "uvloop"])
def service(simulated, request):
    """The example's names, and `get(path)`, which gives a reply's status and body."""
    uvicorn, *_ = need("uvicorn"), need("fastapi"), need(request.param)
    example = types.SimpleNamespace(**runpy.run_path(str(ROOT / "docs/examples/service.py")))
    config = uvicorn.Config(example.app, loop=request.param, ws="none", log_level="critical")
    server = uvicorn.Server(config)

    async def get(path, connected=None):
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        try:
            if connected is not None:
                await connected.wait()
            writer.write(f"GET {path} HTTP/1.0\r\n\r\n".encode())
            head, _, body = (await reader.read()).partition(b"\r\n\r\n")
        finally:
            writer.close()
        return int(head.split()[1]), json.loads(body) if b"json" in head else body

    example.get = get
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        thread = threading.Thread(target=server.run, args=([listener.dup()],))
        thread.start()
        yield example
        server.should_exit = True
        thread.join(WAIT)
    eventually(lambda: not any(example.pool.busy.values()) and not example.pool.waiting)


def test_500_concurrent_requests_allocate_where_they_asked(service):
    async def ask():
        connected = asyncio.Barrier(500)  # all are open before the first asks
        paths = (["/async", "/sync", "/offloaded"] * 167)[:500]
        return await asyncio.gather(*(service.get(path, connected) for path in paths))

    resource = need("resource")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    replies = [body for _, body in asyncio.run(ask())]
    placed = {(reply["asked"], reply["landed"]) for reply in replies}
    assert placed == {(f"cuda:{gpu}", f"cuda:{gpu}") for gpu in range(4)}


def test_slow_failing_and_cancelled_requests_lose_no_place(service, simulated):
    holds, tasks = [], []

    @service.app.get("/slow")
    async def slow(device: service.Leased):
        tasks.append(asyncio.current_task())
        holds.append(release := threading.Event())
        await asyncio.get_running_loop().run_in_executor(threads, release.wait, WAIT)

    @service.app.get("/failing")
    def failing(device: service.Leased):
        raise KeyError

    async def until(condition):
        await asyncio.to_thread(eventually, condition)

    async def statuses(path, count):
        return {status for status, _ in await asyncio.gather(*map(service.get, [path] * count))}

    async def main():
        assert await statuses("/failing", 20) == {500}
        slow = [asyncio.create_task(service.get("/slow")) for _ in range(7)]
        await until(lambda: len(holds) == 7)
        assert await statuses("/async", 20) == {200}  # all through the one place that is left

        slow += [asyncio.create_task(service.get("/slow")) for _ in range(3)]
        await until(lambda: len(holds) == 8 and service.pool.waiting == 2)
        slow[0].cancel()  # a client hangs up
        tasks[1].get_loop().call_soon_threadsafe(tasks[1].cancel)  # the server gives one up
        await until(tasks[1].done)
        busy = {f"cuda:{gpu}": 2 for gpu in range(4)}
        assert await service.get("/load") == (200, {"busy": busy, "waiting": 2})

        for count in (8, 10):
            await until(lambda count=count: len(holds) >= count)
            for release in holds:
                release.set()
        assert sorted(status for status, _ in await asyncio.gather(*slow[7:])) == [200] * 3
        await asyncio.wait(slow)

    with concurrent.futures.ThreadPoolExecutor(10) as threads:
        asyncio.run(main())


def test_only_the_leases_own_timeout_says_that_the_gpus_are_busy(service):
    @service.app.get("/late")
    async def late(device: service.Leased):
        raise TimeoutError

    assert asyncio.run(service.get("/late"))[0] == 500
    service.app.state.patience = 0
    holders = [service.pool.lease()(lambda: (yield))() for _ in range(8)]
    for holder in holders:
        next(holder)
    assert asyncio.run(service.get("/sync"))[0] == 503
    holders.clear()
    holder.close()


def test_synchronous_dependency_warns_and_frees_its_thread(simulated):
    fastapi, httpx = need("fastapi"), need("httpx")
    app = fastapi.FastAPI()

    def dependency():
        with ds.device(2):
            yield

    @app.get("/wrong", dependencies=[fastapi.Depends(dependency)])
    async def wrong():
        return simulated.both()

    @app.get("/later")
    def later():
        return simulated.both()

    async def main():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            return [(await client.get(f"http://127.0.0.1/{p}")).json() for p in ("wrong", "later")]

    with pytest.warns(ds.ScopeWarning, match="async def"):
        assert asyncio.run(main()) == [[-1, 0], [-1, 0]]
