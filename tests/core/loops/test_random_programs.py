"""Random programs of tasks, threads, scopes, streams and garbage, checked at every step."""

import asyncio
import contextlib
import gc
import sys
from dataclasses import dataclass
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import devicestack as ds
from support import eager_factory

IDS = st.integers(-1, 3)
LEAVES = st.tuples(
    st.sampled_from(["sleep", "sleep", "to_thread", "timer", "use", "litter", "collect", "work"]),
    IDS,
    st.just([]),
)
BLOCKS = st.sampled_from(
    "scope scope decorated task cancelled thread none exit_stack stream stream bound".split()
)
PROGRAMS = st.recursive(
    st.lists(LEAVES, max_size=3),
    lambda inner: st.lists(LEAVES | st.tuples(BLOCKS, IDS, inner), max_size=4),
    max_leaves=25,
)


@dataclass
class Stream:
    ptr: int
    outer: "Stream | None" = None
    open: bool = True

    def allows(self, ptr, under_way):
        """Work that outlives a scope gets the stream around it. A job may have begun before."""
        if self.open or (under_way and ptr == self.ptr):
            return ptr == self.ptr
        return self.outer.allows(ptr, under_way)


class State(NamedTuple):
    device: int
    gpu: int
    streams: tuple = (Stream(0),) * 4  # each GPU's

    def entering(self, id):
        return self._replace(device=id, gpu=id if id >= 0 else self.gpu)


def litter(id):
    """Leave a generator and a task, each inside a scope, for the collector."""

    @ds.device(id)
    def generator():
        with ds.as_device(id):
            yield

    async def task():
        async with contextlib.AsyncExitStack() as exits:
            exits.enter_context(ds.as_device(id))
            await asyncio.get_running_loop().create_future()

    cycle = [generator()]
    cycle.append(cycle)
    next(cycle[0])
    asyncio.create_task(task())._log_destroy_pending = False


@pytest.fixture(autouse=True)
def litter_goes_before_its_gpus(gpus):
    yield
    gc.collect()


@settings(max_examples=120)
@given(st.lists(PROGRAMS, min_size=2, max_size=4), st.booleans())
def test_get_device_and_cupy_agree_at_every_step(gpus, run, programs, eager):
    wrong = []

    def check(state, in_a_job=False):
        devices, ptrs = gpus.both(), gpus.streams()
        pairs = zip(state.streams, ptrs, strict=True)
        if devices != state[:2] or not all(each.allows(ptr, in_a_job) for each, ptr in pairs):
            wrong.append((state, devices, ptrs))

    def work(elsewhere, here):
        """Kernels of both libraries, and PyTorch's own visits to another GPU."""
        if (torch := gpus.torch) is not None:
            with torch.cuda.device(elsewhere):
                tensor = torch.ones(2, device="cuda")
            moved = (tensor * 2).to("cuda") + 1
            if (moved.device.index, moved.tolist()) != (here, [3, 3]):
                wrong.append(moved)
        if gpus.has_arrays and gpus.has_kernels:
            array = gpus.module.arange(2) + 1
            if (array.device.id, array.tolist()) != (here, [1, 2]):
                wrong.append(array)

    async def play(program, state):
        """Returns the expected state, because `use()` changes it."""
        tasks = []
        try:
            for action, number, body in program:
                id = number if number < 0 else gpus[number]
                inner = state.entering(id)
                check(state)
                if action == "sleep":
                    await asyncio.sleep(0)
                elif action == "to_thread":
                    await asyncio.to_thread(check, state, in_a_job=True)
                elif action == "timer":
                    asyncio.get_running_loop().call_later(0, check, state)
                elif action == "litter":
                    litter(id)
                elif action == "collect":
                    gc.collect(1)
                elif action == "work":
                    work(max(id, 0), state.gpu)
                elif action == "use" and id >= 0:
                    ds.gpu(id).use()
                    state = inner
                elif action == "scope":
                    with ds.as_device(id):
                        await play(body, inner)
                elif action == "exit_stack":
                    with contextlib.ExitStack() as exits:
                        exits.enter_context(ds.as_device(id))
                        await play(body, inner)
                elif action == "stream":
                    with ds.device(id, stream=gpus.new), new_stream(state, id) as streams:
                        await play(body, inner._replace(streams=streams))
                elif action == "none":
                    with ds.device(None):
                        state = await play(body, state)
                elif action == "decorated":
                    await ds.device(id)(play)(body, inner)
                elif action == "bound":
                    await ds.device(id)(ds.bind)(play)(body, inner)
                elif action == "thread":
                    thread = ds.Thread(target=lambda b=body, s=state: run(mended(b, s)))
                    thread.start()
                    thread.join()
                elif action in ("task", "cancelled"):
                    tasks.append(asyncio.create_task(play(body, state)))
                    check(state)
                    if action == "cancelled":
                        await asyncio.sleep(0)
                        tasks[-1].cancel()
            check(state)
        finally:
            await asyncio.gather(*tasks, return_exceptions=True)
            wrong.extend(t.exception() for t in tasks if not t.cancelled() and t.exception())
        return state

    @contextlib.contextmanager
    def new_stream(state, id):
        if id < 0 or gpus.kind == "virtual" or not gpus.new:
            yield state.streams
            return
        new = Stream(gpus.streams()[id], outer=state.streams[id])
        assert new.ptr != 0
        try:
            yield (*state.streams[:id], new, *state.streams[id + 1 :])
        finally:
            new.open = False

    async def mended(program, state):
        with ds.device(None):
            await play(program, state)

    async def main():
        if eager and sys.version_info >= (3, 12):
            asyncio.get_running_loop().set_task_factory(eager_factory)
        await asyncio.gather(*(play(program, State(-1, 0)) for program in programs))

    run(main())
    check(State(-1, 0))
    assert not wrong
