"""Random programs of tasks, threads, scopes and cancellations, checked at every step."""

import asyncio
import sys

from hypothesis import given, settings
from hypothesis import strategies as st

import devicestack as ds
from support import eager_factory

IDS = st.integers(-1, 3)
LEAVES = st.tuples(
    st.sampled_from(["sleep", "sleep", "to_thread", "timer", "use"]), IDS, st.just([])
)
BLOCKS = st.sampled_from(["scope", "scope", "decorated", "task", "cancelled", "thread", "none"])
PROGRAMS = st.recursive(
    st.lists(LEAVES, max_size=3),
    lambda inner: st.lists(LEAVES | st.tuples(BLOCKS, IDS, inner), max_size=4),
    max_leaves=25,
)


@settings(max_examples=120)
@given(st.lists(PROGRAMS, min_size=2, max_size=4), st.booleans())
def test_get_device_and_cupy_agree_at_every_step(gpus, run, programs, eager):
    wrong = []

    def check(state):
        if gpus.both() != state:
            wrong.append((state, gpus.both()))

    async def play(program, state):
        """`state` is the expected (device, GPU). Returns it, because `use()` changes it."""
        tasks = []
        try:
            for action, number, body in program:
                id = number if number < 0 else gpus[number]
                inner = (id, id if id >= 0 else state[1])
                check(state)
                if action == "sleep":
                    await asyncio.sleep(0)
                elif action == "to_thread":
                    await asyncio.to_thread(check, state)
                elif action == "timer":
                    asyncio.get_running_loop().call_later(0, check, state)
                elif action == "use" and id >= 0:
                    ds.gpu(id).use()
                    state = inner
                elif action == "scope":
                    with ds.device(id):
                        await play(body, inner)
                elif action == "none":
                    with ds.device(None):
                        state = await play(body, state)
                elif action == "decorated":
                    await ds.device(id)(play)(body, inner)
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

    async def mended(program, state):
        with ds.device(None):
            await play(program, state)

    async def main():
        if eager and sys.version_info >= (3, 12):
            asyncio.get_running_loop().set_task_factory(eager_factory)
        await asyncio.gather(*(play(program, (-1, 0)) for program in programs))

    run(main())
    check((-1, 0))
    assert not wrong
