import pytest

import devicestack as ds
from support import need


@pytest.mark.parametrize("backend", ["trio", "asyncio"])
def test_anyio_task_group_and_cancellation(gpus, backend):
    anyio, seen = need("anyio"), {}
    need(backend)

    async def work(name, id):
        with ds.device(id):
            seen[name] = {gpus.both()}
            for _ in range(5):
                await anyio.sleep(0)
                seen[name].add(gpus.both())
            with anyio.move_on_after(0.001), ds.device(0):
                await anyio.sleep_forever()
            seen[name].add(gpus.both())

    async def main():
        async with anyio.create_task_group() as group:
            for name, id in enumerate([None, gpus[1], None, gpus[2], None]):
                group.start_soon(work, name, id)

    for _ in range(2):
        anyio.run(main, backend=backend)
        one, two, none = {(gpus[1], gpus[1])}, {(gpus[2], gpus[2])}, {(-1, 0)}
        assert [seen[name] for name in range(5)] == [none, one, none, two, none]
        assert gpus.both() == (-1, 0)


def test_trio_children_use_decorators_and_threads(gpus):
    trio, seen = need("trio"), []

    async def look():
        await trio.sleep(0)
        seen.append(gpus.both())

    async def main():
        async with trio.open_nursery() as nursery:
            with ds.device(gpus[1]):
                nursery.start_soon(look)
        await ds.device(gpus[2])(look)()
        ds.gpu(gpus[3]).use()
        await look()
        seen.append(await trio.to_thread.run_sync(ds.device(None)(gpus.both)))

    trio.run(main)
    assert seen == [(gpus[id], gpus[id]) for id in (1, 2, 3, 3)]
    assert gpus.both() == (-1, 0)
