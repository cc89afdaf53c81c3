"""An abandoned async generator's scopes end for the task that was reading it."""

import asyncio
import contextlib
import gc

import pytest

import devicestack as ds
from devicestack._core import stack
from support import need

# Trio warns of every async generator that is dropped unfinished.
pytestmark = pytest.mark.filterwarnings("ignore:Async generator:ResourceWarning")


@pytest.fixture(params=["asyncio", "uvloop", "trio"])
def run_on(request):
    """Runs an async function, and gives it `pause`, which lets the loop close what was dropped."""
    anyio, _ = need("anyio"), need(request.param)

    async def pause():
        for _ in range(20):
            await anyio.sleep(0)

    backend = "trio" if request.param == "trio" else "asyncio"
    options = {"use_uvloop": True} if request.param == "uvloop" else {}
    return lambda main: anyio.run(main, pause, backend=backend, backend_options=options)


@pytest.mark.parametrize("how", ["with", "stream", "cpu", "exit stack", "helper", "lease"])
def test_reader_goes_back_to_its_own_device(gpus, run_on, how):
    pool = ds.DevicePool([gpus[1]])

    @contextlib.asynccontextmanager
    async def helper():
        with ds.device(gpus[1]):
            yield

    async def tokens():
        if how in ("helper", "lease"):
            async with helper() if how == "helper" else pool.lease():
                yield
        elif how == "exit stack":
            async with contextlib.AsyncExitStack() as exits:
                exits.enter_context(ds.gpu(gpus[1]))
                yield
        else:
            with ds.device("cpu" if how == "cpu" else gpus[1], "new" if how == "stream" else None):
                yield

    async def read(pause):
        before = gpus.both(), gpus.streams(), ds.device_stack()
        for _ in range(3):
            async for _ in tokens():
                break
        await pause()
        assert (gpus.both(), gpus.streams(), ds.device_stack()) == before

    async def main(pause):
        await read(pause)
        with ds.device(gpus[2], gpus.new):
            await read(pause)
        assert (gpus.both(), gpus.streams()) == ((-1, 0), (0, 0, 0, 0))

    run_on(main)
    with pool.lease(30):
        pass


def test_newer_scopes_and_child_tasks_keep_theirs(gpus, run):
    async def tokens():
        with ds.device(gpus[1], gpus.new):
            yield asyncio.create_task(child())

    async def child():
        await closed.wait()
        return gpus.both()

    async def main():
        task = await anext(steps := tokens())
        with ds.device(gpus[2]), ds.device("cpu"):
            await asyncio.ensure_future(steps.aclose())
            assert gpus.both() == (-1, gpus[2]) and len(ds.device_stack()) == 2
            assert gpus.streams() == (0, 0, 0, 0)
        closed.set()
        return gpus.both(), await task

    closed = asyncio.Event()
    assert run(main()) == ((-1, 0), (gpus[1], gpus[1]))


def test_generator_that_the_collector_finds_in_another_task(gpus, run_on):
    async def tokens(cycle):
        with ds.device(gpus[1]):
            yield

    async def collect():
        gc.collect()

    async def main(pause):
        async with need("anyio").create_task_group() as others:
            others.start_soon(collect)
            cycle = []
            cycle.append(tokens(cycle))
            await anext(cycle[0])
            del cycle
        await pause()
        return gpus.both()

    assert run_on(main) == (-1, 0)


def test_reader_that_always_has_a_newer_one_open_keeps_few_frames_and_streams(simulated, run):
    async def tokens():
        with ds.device(1, "new"):
            await asyncio.sleep(0)
            yield

    async def main():
        before = simulated.machine.calls["streamCreate"]
        for _ in range(200):
            async for _ in tokens():
                break
        frames = len(list(stack.entries(stack.variable.get())))
        return frames, simulated.machine.calls["streamCreate"] - before

    assert max(run(main())) < 10
