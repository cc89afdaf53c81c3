"""Errors, early ends, back-pressure and `async for`."""

import asyncio
import itertools
import sys
import threading
import traceback
import weakref

import pytest

import devicestack as ds
from devicestack import DeviceLoader
from devicestack._loader.workers.pipeline import Consumer
from support import WAIT, eventually, need, python


def threads():
    return [each for each in threading.enumerate() if each.name.startswith("devicestack")]


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    for thread in threads():
        thread.join(WAIT)
    assert not threads()


def failing_at(index, error):
    def load(item):
        if item == index:
            raise error
        return item

    return load


@pytest.mark.parametrize("workers", [0, 4])
@pytest.mark.parametrize("where", ["transform", "iterable"])
@pytest.mark.parametrize("kind", [KeyError, SystemExit])
def test_error_arrives_in_its_place_as_itself(workers, where, kind):
    error, seen = kind("bad"), []
    load = failing_at(3, error)
    source = (map(load, range(9)), None) if where == "iterable" else (range(9), load)
    with pytest.raises(kind) as caught:
        seen.extend(DeviceLoader(source[0], transform=source[1], workers=workers, thread_safe=True))
    assert (seen, caught.value) == ([0, 1, 2], error)
    assert "load" in [frame.name for frame in traceback.extract_tb(error.__traceback__)]
    assert kind is SystemExit or "sample 3 " in error.__notes__[0]


@pytest.mark.parametrize("workers", [0, 1])
def test_stop_iteration_from_user_code_does_not_end_the_epoch_silently(workers):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(DeviceLoader(range(5), transform=failing_at(2, StopIteration()), workers=workers))


@pytest.mark.parametrize("source", [range(100), set(range(100))])
def test_window_is_bounded(source):
    loaded, arrived = [], threading.Semaphore(0)

    def load(item):
        loaded.append(item)
        arrived.release()

    with DeviceLoader(source, transform=load, workers=2, prefetch=3, thread_safe=True) as loader:
        running = iter(loader)
        next(running)
        assert all(arrived.acquire(timeout=WAIT) for _ in range(7))
        assert not arrived.acquire(timeout=0.05)
    assert sorted(loaded) == list(range(7))
    assert list(running) == []


def test_break_ends_the_threads():
    loader = DeviceLoader(range(100))
    for _ in loader:
        running = threads()
        break
    assert len(running) == 2
    assert len(list(loader)) == 100


def test_timeout_names_the_batch_and_the_stuck_worker_ends_later():
    release = threading.Event()
    loader = DeviceLoader(range(9), transform=lambda n: release.wait(WAIT), timeout=0.3)
    loader.set_epoch(5, start=2)
    with pytest.raises(TimeoutError, match="batch 2 of epoch 5"):
        list(loader)
    assert {thread.daemon for thread in threads()} == {True}
    release.set()


def test_close_wakes_a_consumer_in_another_thread():
    stuck, release = threading.Event(), threading.Event()
    loader = DeviceLoader(range(9), transform=lambda n: (stuck.set(), release.wait(WAIT)))
    with ds.ThreadPoolExecutor(1) as pool:
        consumer = pool.submit(list, loader)
        assert stuck.wait(WAIT)
        loader.close()
        assert consumer.result(WAIT) == []
    release.set()


@pytest.mark.parametrize(
    "ending", ["raise KeyError", "os.kill(os.getpid(), signal.SIGINT); next(held)", "pass"]
)
def test_process_exits_without_close(ending):
    script = f"""
        import os, signal, threading, numpy, devicestack as ds
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def load(n):
            if n == 2:
                threading.Event().wait()
            return numpy.ones(3)
        held = iter(ds.DeviceLoader(range(99), transform=load, device=1))
        try:
            next(held), next(held)
            {ending}
        except (KeyError, KeyboardInterrupt):
            pass
        print("leaving")
    """
    assert python(script, gpus=2, timeout=WAIT) == "leaving"


def test_ctrl_c_while_waiting():
    script = """
        import signal, threading, devicestack as ds
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def load(n):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            threading.Event().wait()
        try:
            list(ds.DeviceLoader([0], transform=load))
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert python(script, timeout=WAIT) == "interrupted"


@pytest.mark.parametrize("moment", ["before", "after"])
@pytest.mark.parametrize("number", [0, 2])
def test_ctrl_c_while_the_workers_start(monkeypatch, moment, number):
    start, numbers = threading.Thread.start, itertools.count()

    def interrupted(thread):
        is_hit = next(numbers) == number
        if moment == "after" or not is_hit:
            start(thread)
        if is_hit:
            raise KeyboardInterrupt

    running = iter(DeviceLoader(range(9), workers=4))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading.Thread, "start", interrupted)
        next(running)
    eventually(lambda: not threads())


def test_stats(gpus):
    loader = DeviceLoader(range(8), batch_size=2, device=0)
    list(loader), list(loader)
    stats = loader.stats
    assert stats.batches == 4
    assert min(stats.loading, stats.copying) > 0 <= stats.waiting
    assert repr(stats).startswith("4 batches: waiting")


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_async_for_lets_the_loop_run_and_survives_cancellation(gpus, backend):
    anyio, release = need("anyio"), threading.Event()
    need(backend)

    def load(item):
        assert release.wait(WAIT)
        return item

    async def main():
        running = aiter(DeviceLoader(range(6), transform=load, batch_size=2, device=gpus[1]))
        with anyio.move_on_after(0.01) as scope:
            await anext(running)
        assert scope.cancelled_caught
        release.set()
        return [(batch.device.id, ds.to_cpu(batch).tolist()) async for batch in running]

    assert anyio.run(main, backend=backend) == [(gpus[1], [n, n + 1]) for n in (0, 2, 4)]


def test_async_timeout():
    release = threading.Event()

    async def main():
        async for _ in DeviceLoader([0], transform=lambda n: release.wait(WAIT), timeout=0.01):
            pass

    with pytest.raises(TimeoutError, match="batch 0"):
        asyncio.run(main())
    release.set()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("source", [range(400), set(range(400))], ids=type)
def test_consumers_that_share_an_iterator_get_each_batch_once(source, workers):
    options = {"workers": workers, "thread_safe": True}
    running, together = iter(DeviceLoader(source, **options)), threading.Barrier(4)
    with ds.ThreadPoolExecutor(4) as pool:
        shares = pool.map(lambda _: (together.wait(WAIT), list(running))[1], range(4))
        assert sorted(n for share in shares for n in share) == list(range(400))

    async def main():
        async def share():
            mine = await anext(shared)
            await both_began.wait()
            return [mine] + [await asyncio.sleep(0, n) async for n in shared]

        shared, both_began = aiter(DeviceLoader(source, **options)), asyncio.Barrier(2)
        return await asyncio.gather(share(), share())

    first, second = asyncio.run(main())
    assert (sorted(first + second), bool(first and second)) == (list(range(400)), True)


def test_neither_the_start_nor_a_break_blocks_the_loop(monkeypatch):
    loop_ran, release, joins = threading.Event(), threading.Event(), []
    join = threading.Thread.join

    def slow_start():
        assert loop_ran.wait(WAIT)
        yield from range(9)

    async def main():
        asyncio.get_running_loop().call_soon(loop_ran.set)
        options = {"sampler": slow_start(), "transform": lambda n: n and release.wait(WAIT)}
        async for _ in DeviceLoader(range(9), **options):
            for thread in threads():  # the one that started the pass holds it until it ends
                if thread.name == "devicestack-wait":
                    join(thread)
            break

    with monkeypatch.context() as patch:
        patch.setattr(
            threading.Thread, "join", lambda self, t=None: join(self, joins.append(t) or t)
        )
        asyncio.run(main())
    release.set()
    assert joins == [0]


@pytest.mark.parametrize("workers", [0, 2])
def test_pass_keeps_no_batch_that_it_has_delivered(workers):
    running = iter(DeviceLoader(range(100), batch_size=2, workers=workers))
    delivered = [weakref.ref(next(running)) for _ in range(20)]
    eventually(lambda: delivered[0]() is None)


def test_pass_that_outlasts_the_librarys_modules_is_silent():
    script = """
        import os, sys, devicestack as ds
        os.dup2(1, 2)
        next(running := iter(ds.DeviceLoader(range(9))))
        sys.kept = list(sys.modules.values())  # as some libraries do, so exit clears each of them
    """
    assert python(script) == ""


@pytest.mark.parametrize("role", ["convert", "on_error"])
def test_stop_iteration_on_the_consumers_thread_is_no_end(role):
    def stop(*_):
        raise StopIteration

    options = {"transform": int, "batch_size": 2, "on_error": "skip", role: stop}
    with pytest.raises(RuntimeError, match="batch 0 raised StopIteration"):
        list(DeviceLoader(["1", "x"], **options))


def test_batch_that_arrives_just_after_its_timeout_is_no_end():
    """At every line that the consumer runs after its wait, in turn, the worker finishes."""

    def outcome(line):
        def trace(frame, event, arg):
            job = frame.f_locals.get("job")
            if (
                event == "line"
                and frame.f_code.co_name != "__next__"
                and next(lines) == line
                and job
            ):
                go.set()
                job.block(WAIT)
            return trace if frame.f_code.co_filename.endswith("iterator.py") else None

        go, lines, tracer = threading.Event(), itertools.count(), sys.gettrace()
        loader = DeviceLoader(range(1), transform=lambda n: go.wait(WAIT) and n, timeout=0.001)
        running = iter(loader)
        running._start(Consumer(running._plan))
        sys.settrace(trace)
        try:
            return next(running, "the end")
        except TimeoutError:
            return "a timeout"
        finally:
            sys.settrace(tracer)
            go.set()

    assert {outcome(line) for line in range(30)} == {0, "a timeout"}
