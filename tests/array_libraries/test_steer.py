"""`steer`, judged by where each library's new array lands on virtual GPUs."""

import asyncio
import concurrent.futures
import itertools
import sys
import threading

import pytest

import devicestack as ds
from support import WAIT, in_thread, need, python


@pytest.fixture
def steered(library):
    with ds.steer(library.name, factories=True):
        yield library


def test_nested_scopes_and_defaults(steered):
    assert steered.landed() == -1
    with ds.device(1, stream="new"):
        assert steered.landed() == 1
        with ds.device("cpu"):
            assert steered.landed() == -1
        with ds.device(2):
            ds.gpu(3).use()
            assert steered.landed() == 3
        assert steered.landed() == 1
    assert steered.landed() == -1
    ds.set_default_device(2)
    assert steered.landed() == 2
    with ds.device("cpu"):
        assert steered.landed() == -1
    ds.set_default_device(None)
    assert steered.landed() == -1


def test_tasks_in_two_threads(steered, run):
    together = threading.Barrier(2, timeout=WAIT)

    async def work(device):
        with ds.device(device):
            seen = set()
            for _ in range(3):
                await asyncio.sleep(0)
                seen |= {steered.landed(), await asyncio.to_thread(steered.landed)}
            return seen

    async def main():
        together.wait()
        with ds.device(3):
            return await asyncio.gather(*map(work, (0, "cpu", 2, None))), steered.landed()

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        results = list(pool.map(run, (main(), main())))
    assert results == [([{0}, {-1}, {2}, {3}], 3)] * 2


def test_trio(steered):
    trio, seen = need("trio"), {}

    async def work(device):
        with ds.device(device):
            await trio.sleep(0)
            seen[device] = steered.landed()

    async def main():
        async with trio.open_nursery() as nursery:
            for device in (1, -1, 2):
                nursery.start_soon(work, device)

    trio.run(main)
    assert seen == {1: 1, -1: -1, 2: 2}


def test_generators_jobs_and_workers(steered):
    @ds.device(2)
    def numbers():
        while True:
            yield steered.landed()

    with ds.device(1), ds.ThreadPoolExecutor(1) as pool:
        assert (next(numbers()), steered.landed()) == (2, 1)
        assert in_thread(ds.bind(steered.landed)) == pool.submit(steered.landed).result() == 1
        with ds.device("cpu"):
            assert pool.submit(steered.landed).result() == -1
        assert ds.map_devices(steered.landed, [3, "cpu"]) == [3, -1]
        loader = ds.DeviceLoader(
            range(4), transform=lambda _: steered.landed(), workers=2, thread_safe=True
        )
    assert list(loader) == [1] * 4


def test_patched_pool_keeps_nothing_from_an_earlier_job(steered):
    with ds.patch_threads(), concurrent.futures.ThreadPoolExecutor(1) as pool:
        with ds.device(2):
            assert pool.submit(steered.landed).result() == 2
        assert pool.submit(steered.landed).result() == -1


def test_users_own_block_wins_while_it_is_open(steered, run):
    async def own():
        with ds.device(1):
            with steered.own_scope(3):
                await asyncio.sleep(0)
                with ds.device(0):
                    nested = steered.landed()
                inside = steered.landed()
            await asyncio.sleep(0)
            return inside, nested, steered.landed()

    async def other():
        with ds.device(2):
            return steered.landed()

    async def plain():
        return steered.landed()

    async def main():
        return await asyncio.gather(own(), other(), plain())

    assert run(main()) == [(3, 0, 1), 2, -1]
    with steered.own_scope(3):
        with ds.device("cpu"):
            assert steered.landed() == -1
        assert steered.landed() == 3
    assert steered.landed() == -1


def test_undo_and_steering_twice(library):
    with ds.device(1):
        assert library.landed() == -1
        first = ds.steer(f" {library.name.upper()} ", factories=True)
        with ds.steer(library.name, factories=True):
            assert library.landed() == 1
            first.undo()
            first.undo()
            assert library.landed() == 1
        assert library.landed() == -1
        with ds.device(2):
            assert library.landed() == -1


def test_gpu_that_the_library_lacks_fails_the_entry(library):
    script = f"""
        import pytest, devicestack as ds
        ds.steer({library.name!r}, factories=True)
        with ds.device("cpu"):
            with pytest.raises(ds.DeviceUnavailableError, match="cannot use cuda:1"), ds.device(1):
                pass
            print(ds.device_stack(), ds.current_gpu())
    """
    hidden = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    assert python(script, gpus=2, **hidden) == "(<Device cpu>,) cuda:0"


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        (["pytorch"], ValueError, "name is 'torch'"),
        (["tensorflow"], ValueError, "'jax', 'torch'"),
        ([["torch"]], TypeError, "takes names"),
        ([pytest], TypeError, "takes names"),
    ],
)
def test_bad_argument_leaves_nothing_steered(arguments, error, text):
    calls = []
    with pytest.raises(error, match=text):
        ds.steer(lambda *pair: calls.append(pair), *arguments)
    with ds.device("cpu"):
        assert calls == []


def test_function_with_other_parameters_is_refused_at_once():
    with pytest.raises(TypeError, match=r"f\(device, stream\)"):
        ds.steer(lambda device: None)


def test_leases(steered, run):
    pool = ds.DevicePool([1, 2, "cpu"])

    async def request():
        async with pool.lease() as device:
            await asyncio.sleep(0)
            return device.id, steered.landed()

    async def main():
        return await asyncio.gather(*(request() for _ in range(6)))

    assert set(run(main())) == {(1, 1), (2, 2), (-1, -1)}
    with pool.lease() as device:
        assert steered.landed() == device.id
    assert steered.landed() == -1


def test_missing_library():
    script = """
        import pytest, devicestack as ds
        with pytest.raises(ModuleNotFoundError, match="pip install jax"):
            ds.steer(print, "jax")
        with pytest.raises(ModuleNotFoundError, match="pip install jax"):
            ds.testing.virtual_gpus(1, libraries=["jax"]).__enter__()
        with pytest.raises(TypeError, match="needs a library"):
            ds.steer()
        with ds.device("cpu"):
            print(repr(ds.gpu(0)))
    """
    assert python(script, without=["jax"]) == "<Device cuda:0>"


def test_without_factories_only_the_current_gpu_follows(torch):
    with ds.steer("torch"), ds.device(2):
        assert torch.ones(1).device.type == "cpu"
        assert torch.ones(1, device="cuda").device.index == torch.cuda.current_device() == 2


def test_mode_is_there_only_while_it_has_an_effect():
    torch = need("torch")
    compiled = torch.compile(lambda x: x + torch.ones(1), fullgraph=True, backend="eager")
    with ds.steer("torch", factories=True), ds.device("cpu"):
        assert not torch.overrides.has_torch_function((torch.ones(1),))
        assert compiled(torch.ones(1)).tolist() == [2]


def test_thread_that_is_older_than_the_virtual_gpus():
    torch = need("torch")
    with ds.ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with ds.testing.virtual_gpus(2, libraries="torch"), ds.device(1):
            assert pool.submit(lambda: torch.ones(1).cuda().device.index).result() == 1
        assert pool.submit(lambda: torch.ones(1).device.type).result() == "cpu"


def test_tasks_that_interleave_their_own_blocks_on_one_device(steered, run):
    async def own(gpu):
        with ds.device(1):
            with steered.own_scope(gpu):
                await asyncio.sleep(0)
                with ds.device(1):
                    nested = steered.landed()
                inside = steered.landed()
            await asyncio.sleep(0)
            return inside, nested, steered.landed()

    async def main():
        return await asyncio.gather(own(2), own(3), ds.device(1)(own)(0))

    assert run(main()) == [(2, 1, 1), (3, 1, 1), (0, 1, 1)]
    with ds.device(1):
        assert steered.landed() == 1


@pytest.mark.parametrize("when", ["resuming", "leaving"])
def test_follower_that_raises_is_reported_and_stops_no_other(virtual, run, caplog, when):
    heard, armed = [], []

    def failing(device, stream):
        if armed and (device is None) == (when == "leaving"):
            raise KeyError(armed.pop())

    async def main():
        with ds.device(1):
            armed.append("the follower's own error")
            await asyncio.sleep(0)
            inside = virtual.landed(), heard[-1]
        return inside, heard[-1]

    with ds.steer(failing, lambda device, stream: heard.append(device)):
        assert run(main()) == ((1, ds.gpu(1)), None)
    assert "the follower's own error" in caplog.text


def test_thread_that_is_entering_a_scope_during_undo_is_let_go(virtual):
    """`undo` runs on another thread, before each line of the entry in turn."""

    def enter(moment):
        heard, lines = [None], itertools.count()
        steering = in_thread(ds.steer, lambda device, stream: heard.append(device))

        def trace(frame, event, argument):
            if event == "line" and next(lines) == moment:
                in_thread(steering.undo)
            return trace if frame.f_code.co_filename.endswith("steer.py") else None

        sys.settrace(trace)
        with ds.device(3):
            sys.settrace(None)
        steering.undo()
        return heard[-1], next(lines)

    outcomes = [in_thread(enter, moment) for moment in range(30)]
    assert {last for last, _ in outcomes} == {None} and 0 < outcomes[-1][1] < 30
