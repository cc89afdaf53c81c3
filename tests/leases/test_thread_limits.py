"""Requests that wait for a slot must not take every thread from the requests that hold one."""

import asyncio
import functools
import socket
import threading

import pytest

import devicestack as ds
from support import WAIT, eventually, need

CLIENTS = 500


def streaming_handler(gpus, pool):
    """Its first holders go on only once every other client is waiting, each on a thread."""
    crowded = threading.Event()

    @pool.lease(timeout=WAIT)
    def tokens():
        if not crowded.is_set():
            eventually(lambda: crowded.is_set() or pool.waiting == CLIENTS - 2)
            crowded.set()
        for _ in range(3):
            yield b"y" if gpus.both() == (gpus[1], gpus[1]) and pool.busy[ds.gpu(1)] <= 2 else b"n"

    return tokens


async def ask_all(port, request):
    async def ask():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(request)
        try:
            return (await reader.read()).split(b"\r\n\r\n", 1)[-1]
        finally:
            writer.close()

    return await asyncio.gather(*(ask() for _ in range(CLIENTS)))


@pytest.fixture
def listener():
    resource = need("resource")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4 * CLIENTS), hard))
    with socket.create_server(("127.0.0.1", 0), backlog=CLIENTS) as opened:
        yield opened
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_fastapi_streams_to_500_clients_from_two_slots(virtual, listener):
    fastapi, uvicorn, to_thread = map(need, ("fastapi", "uvicorn", "anyio.to_thread"))
    app, pool, limiters = fastapi.FastAPI(), ds.DevicePool([1], per_device=2), set()
    tokens = streaming_handler(virtual, pool)

    @app.get("/")
    async def endpoint():
        limiters.add(to_thread.current_default_thread_limiter())
        return fastapi.responses.StreamingResponse(tokens())

    server = uvicorn.Server(uvicorn.Config(app, ws="none", log_level="warning"))
    thread = threading.Thread(target=server.run, args=([listener.dup()],))
    thread.start()
    try:
        answers = asyncio.run(ask_all(listener.getsockname()[1], b"GET / HTTP/1.0\r\n\r\n"))
    finally:
        server.should_exit = True
        thread.join(WAIT)
    # Each letter may come in a chunk of its own.
    assert {answer.count(b"y") for answer in answers} == {3}
    assert ([each.total_tokens for each in limiters], pool.busy) == ([40], {ds.gpu(1): 0})


@pytest.mark.parametrize("library", ["trio", "anyio"])
def test_trio_streams_to_500_clients_from_two_slots(virtual, listener, library):
    trio, run_sync = need("trio"), need(f"{library}.to_thread").run_sync
    pool = ds.DevicePool([1], per_device=2)
    tokens = streaming_handler(virtual, pool)

    async def serve(stream):
        body = tokens()
        while chunk := await run_sync(next, body, None):
            await stream.send_all(chunk)

    async def main():
        listeners = [trio.SocketListener(trio.socket.from_stdlib_socket(listener.dup()))]
        clients = functools.partial(asyncio.run, ask_all(listener.getsockname()[1], b""))
        async with trio.open_nursery() as nursery:
            await nursery.start(trio.serve_listeners, serve, listeners)
            answers = await trio.to_thread.run_sync(clients, limiter=trio.CapacityLimiter(1))
            nursery.cancel_scope.cancel()
        return set(answers), trio.to_thread.current_default_thread_limiter().total_tokens

    assert trio.run(main) == ({b"yyy"}, 40)


def test_users_own_limiter_is_left_alone_and_a_timeout_lowers_the_default_again(run):
    anyio, pool = need("anyio"), ds.DevicePool("cpu")

    async def main():
        own, default = anyio.CapacityLimiter(1), anyio.to_thread.current_default_thread_limiter()
        entered, leave = asyncio.Event(), asyncio.Event()

        async def hold():
            async with pool.lease():
                entered.set()
                await leave.wait()

        holder = asyncio.create_task(hold())
        await entered.wait()
        with pytest.raises(TimeoutError):
            await anyio.to_thread.run_sync(pool.lease(0.01)(ds.cpu))
        after_timeout = default.total_tokens
        waiter = asyncio.create_task(anyio.to_thread.run_sync(pool.lease()(ds.cpu), limiter=own))
        await asyncio.to_thread(eventually, lambda: pool.waiting)
        during = own.total_tokens
        leave.set()
        await asyncio.gather(holder, waiter)
        return after_timeout, during, default.total_tokens

    assert run(main()) == (40, 1, 40)
