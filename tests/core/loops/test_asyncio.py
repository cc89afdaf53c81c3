import asyncio
import concurrent.futures
import contextlib
import contextvars
import socket
import sys
import threading

import pytest

import devicestack as ds
from support import WAIT, eager_factory, in_thread

needs_eager = pytest.mark.skipif(sys.version_info < (3, 12), reason="eager tasks are new in 3.12")


async def turns(gpus, count=3):
    seen = {gpus.both()}
    for _ in range(count):
        await asyncio.sleep(0)
        seen.add(gpus.both())
    return seen


async def scoped(gpus, id):
    with ds.device(id):
        return await turns(gpus)


def test_tasks_take_turns_and_bystanders_never_move(gpus, run):
    async def main():
        ids = [gpus[1], gpus[2], gpus[3]]
        tasks = [each for id in ids for each in (scoped(gpus, id), turns(gpus))]
        assert await asyncio.gather(*tasks) == [s for id in ids for s in ({(id, id)}, {(-1, 0)})]

    run(main())
    assert gpus.both() == (-1, 0)


def test_use_holds_and_stays_in_its_task(gpus, run):
    async def user():
        ds.gpu(gpus[2]).use()
        return await turns(gpus)

    async def brief():
        ds.gpu(gpus[1]).use()

    async def main():
        return await asyncio.gather(brief(), turns(gpus), user(), turns(gpus))

    assert run(main()) == [None, {(-1, 0)}, {(gpus[2], gpus[2])}, {(-1, 0)}]
    assert gpus.both() == (-1, 0)


def test_nested_scopes_children_and_cpu_scope(gpus, run):
    async def main():
        with ds.device(gpus[1]):
            async with asyncio.TaskGroup() as group:
                child = group.create_task(turns(gpus, 9))
                with ds.device("cpu"):
                    assert await turns(gpus) == {(-1, gpus[1])}
                assert await scoped(gpus, gpus[2]) == {(gpus[2], gpus[2])}
            late = asyncio.create_task(turns(gpus))
        assert child.result() == await late == {(gpus[1], gpus[1])}
        assert await turns(gpus) == {(-1, 0)}

    run(main())


def test_async_exit_stack(gpus, run):
    async def work(device):
        async with contextlib.AsyncExitStack() as exits:
            exits.enter_context(device)
            inside = await turns(gpus)
        return inside, gpus.both()

    async def main():
        return await asyncio.gather(*(work(ds.gpu(gpus[1])) for _ in range(2)))

    assert run(main()) == [({(gpus[1], gpus[1])}, (-1, 0))] * 2


def test_cancellation_and_timeout(gpus, run):
    seen = []

    async def stuck():
        with ds.device(gpus[2]):
            try:
                await asyncio.Event().wait()
            finally:
                seen.append(gpus.both())

    async def main():
        with ds.device(gpus[1]):
            task = asyncio.create_task(stuck())
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0.001):
                    await stuck()
            assert gpus.both() == (gpus[1], gpus[1])

    run(main())
    assert seen == [(gpus[2], gpus[2])] * 2


def test_callbacks_timers_and_executors(gpus, run):
    async def main():
        loop = asyncio.get_running_loop()
        futures = [loop.create_future() for _ in range(6)]

        def look(future):
            future.set_result(gpus.both())

        with ds.device(gpus[1]), concurrent.futures.ThreadPoolExecutor(1) as pool:
            loop.call_soon(look, futures[0])
            loop.call_later(0, look, futures[1])
            loop.call_later(0.002, look, futures[2])
            loop.call_at(loop.time() + 0.002, look, futures[3])
            loop.call_soon_threadsafe(look, futures[4])
            await asyncio.to_thread(loop.call_soon_threadsafe, look, futures[5])
            futures += [asyncio.ensure_future(asyncio.to_thread(gpus.both))]
            futures += [loop.run_in_executor(each, gpus.both) for each in (None, pool)]
            assert pool.submit(gpus.both).result()[1] == 0  # the job put its thread back
        assert await asyncio.gather(*futures) == [(gpus[1], gpus[1])] * 9

    run(main())


def test_process_pool_jobs_are_left_as_they_are(virtual, run):
    import multiprocessing

    async def main():
        spawn = multiprocessing.get_context("spawn")
        with ds.device(1), concurrent.futures.ProcessPoolExecutor(1, spawn) as pool:
            return await asyncio.get_running_loop().run_in_executor(pool, abs, -3)

    assert run(main()) == 3


def test_io_callbacks_on_the_standard_loop(gpus):
    async def main():
        loop = asyncio.get_running_loop()
        seen = loop.create_future()
        reader, writer = socket.socketpair()
        with reader, writer:
            with ds.device(gpus[1]):
                loop.add_reader(reader, lambda: seen.done() or seen.set_result(gpus.both()))
            writer.send(b"x")
            await seen
            loop.remove_reader(reader)
        return seen.result()

    assert asyncio.run(main()) == (gpus[1], gpus[1])


def test_default_set_in_a_task_reaches_everything_and_outlasts_the_loop(gpus, run):
    async def main():
        other = asyncio.create_task(scoped(gpus, gpus[1]))
        await asyncio.sleep(0)
        ds.set_default_device(gpus[2])
        return await turns(gpus), await asyncio.to_thread(gpus.both), await other

    two = (gpus[2], gpus[2])
    assert run(main()) == ({two}, two, {(gpus[1], gpus[1])})
    assert gpus.both() == two


def test_loop_inside_a_scope(gpus, run):
    async def main():
        ds.set_default_device(gpus[3])
        return await asyncio.gather(scoped(gpus, gpus[2]), turns(gpus))

    with ds.device(gpus[1]):
        assert run(main()) == [{(gpus[2], gpus[2])}, {(gpus[1], gpus[1])}]
        assert gpus.both() == (gpus[1], gpus[1])


def test_none_hooks_a_loop_whose_gpu_was_chosen_before_it(gpus, run):
    async def main():
        with ds.device(None):
            return await asyncio.to_thread(gpus.both)

    with ds.device(gpus[1]):
        assert run(main()) == (gpus[1], gpus[1])


def test_loop_that_stops_in_the_step_that_hooked_it(gpus, run):
    async def main():
        with ds.device(gpus[1]):
            asyncio.get_running_loop().stop()
            await asyncio.sleep(0)
            return gpus.both()

    loop = run.new_loop()
    task = loop.create_task(main())
    loop.run_forever()
    between = gpus.both()
    assert loop.run_until_complete(task) == (gpus[1], gpus[1])
    loop.close()
    assert between == (-1, 0)


def test_several_loops_at_once_and_one_after_another(gpus, run):
    together = threading.Barrier(3, timeout=WAIT)

    async def main(id):
        with ds.device(id):
            await asyncio.to_thread(together.wait)
            return await asyncio.gather(turns(gpus), scoped(gpus, 0))

    ids = [gpus[1], gpus[2], gpus[3]] * 2
    with ds.ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda id: run(main(id)), ids))
    assert results == [[{(id, id)}, {(0, 0)}] for id in ids]


@needs_eager
@pytest.mark.parametrize("how", ["factory", "constructor"])
@pytest.mark.parametrize("parent", [None, 3])
def test_eager_task_gives_its_parent_the_gpu_back(gpus, run, how, parent):
    async def main():
        loop = asyncio.get_running_loop()
        if how == "factory":
            loop.set_task_factory(
                asyncio.eager_task_factory if run.kind == "asyncio" else eager_factory
            )
        with ds.device(parent and gpus[parent]):
            mine, tasks = gpus.both(), []
            for id in (gpus[1], gpus[2], gpus[1]):
                if how == "factory":
                    tasks.append(loop.create_task(scoped(gpus, id)))
                else:
                    tasks.append(asyncio.Task(scoped(gpus, id), loop=loop, eager_start=True))
                assert gpus.both() == mine
                await asyncio.sleep(0)
            assert await asyncio.gather(*tasks) == [{(gpus[i], gpus[i])} for i in (1, 2, 1)]

    run(main())
    assert gpus.both() == (-1, 0)


@needs_eager
@pytest.mark.parametrize(("how", "parent"), [("factory", None), ("factory", 3), ("constructor", 3)])
def test_eager_task_that_sets_the_default(gpus, run, how, parent):
    async def child():
        ds.set_default_device(gpus[2])
        await asyncio.sleep(0)

    async def main():
        loop = asyncio.get_running_loop()
        loop.set_task_factory(eager_factory)
        ds.device(gpus[1])(gpus.landed)()  # hooks the loop
        with ds.device(parent and gpus[parent]):
            if how == "factory":
                task = loop.create_task(child())
            else:
                task = asyncio.Task(child(), loop=loop, eager_start=True)
            assert gpus.both() == (gpus[parent or 2],) * 2
            await task

    run(main())
    assert gpus.both() == (gpus[2], gpus[2])


@needs_eager
def test_eager_task_with_a_context_of_its_own(gpus, run):
    async def main():
        asyncio.get_running_loop().set_task_factory(eager_factory)
        with ds.device(gpus[1]):
            context = contextvars.copy_context()
        with ds.device(gpus[2]):
            return await asyncio.create_task(turns(gpus), context=context)

    assert run(main()) == {(gpus[1], gpus[1])}


@pytest.mark.parametrize("specifier", ["cpu", 0])
def test_async_generator_closed_from_another_task(gpus, run, specifier):
    scope = ds.as_device(specifier)

    async def leaky():
        with scope:
            yield

    async def main():
        generator = leaky()
        await asyncio.ensure_future(anext(generator))
        with ds.device(gpus[2]), scope:
            before = gpus.both()
            await generator.aclose()
            assert (gpus.both(), len(ds.device_stack())) == (before, 2)

    run(main())


def test_hooks_can_be_turned_off_and_decorators_still_work(virtual, run, monkeypatch):
    monkeypatch.setenv("DEVICESTACK_HOOKS", "0")

    async def decorated():
        return await asyncio.gather(*(ds.device(id)(turns)(virtual) for id in (1, 2, None)))

    async def plain():
        return await asyncio.gather(scoped(virtual, 1), scoped(virtual, 2))

    assert run(decorated()) == [{(1, 1)}, {(2, 2)}, {(-1, 0)}]
    assert (1, 2) in in_thread(lambda: run(plain()))[0]  # what the hooks are for
