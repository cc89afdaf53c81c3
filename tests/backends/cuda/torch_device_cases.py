"""What `test_torch_device.py` runs."""

import asyncio
import contextlib
import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import devicestack as ds
import support

pytestmark = pytest.mark.gpu


def on_a_new_machine(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        support.machine.contexts.clear()
        support.in_thread(functools.partial(test, *args, **kwargs))

    return run


def start_up(gpu=1):
    """What most programs begin with. It leaves CUDA on `gpu`, and PyTorch on GPU 0."""
    model = torch.nn.Linear(2, 2).to(f"cuda:{gpu}")
    assert state() == (gpu, 0)
    return model


def state():
    """CUDA's device and PyTorch's. Asking switches neither."""
    return support.machine.getDevice(), torch.cuda.current_device()


def allocated(gpus):
    """Where both libraries allocate, once an operation has made any deferred switch."""
    torch.ones(1, device="cuda") * 2
    return gpus.landed()


def in_block(gpu, look):
    with ds.device(gpu):
        return look()


def in_generator(gpu, look):
    running = ds.device(gpu)(lambda: (yield look()))()
    with contextlib.closing(running):
        return next(running)


def in_exit_stack(gpu, look):
    with contextlib.ExitStack() as exits:
        exits.enter_context(ds.device(gpu))
        return look()


def in_lease(gpu, look):
    with ds.DevicePool([gpu]).lease():
        return look()


def in_job(gpu, look):
    with ds.device(gpu), ds.ThreadPoolExecutor(1) as pool:
        return pool.submit(look).result()


def in_task(kind):
    def enter(gpu, look):
        async def scoped():
            with ds.device(gpu):
                await asyncio.sleep(0)
                return look()

        async def unscoped(before):
            for _ in range(3):
                assert torch.cuda.current_device() == before
                await asyncio.sleep(0)

        async def main():
            return (await asyncio.gather(scoped(), unscoped(torch.cuda.current_device())))[0]

        return support.runner(kind)(main())

    return enter


def in_trio(gpu, look):
    trio = support.need("trio")

    async def main():
        with ds.device(gpu):
            await trio.sleep(0)
            return look()

    return trio.run(main)


WAYS = {
    "block": in_block,
    "decorator": lambda gpu, look: ds.device(gpu)(look)(),
    "bind": lambda gpu, look: ds.device(gpu)(ds.bind)(look)(),
    "generator": in_generator,
    "exit stack": in_exit_stack,
    "lease": in_lease,
    "job": in_job,
    "map_devices": lambda gpu, look: ds.map_devices(look, [gpu])[0],
    "asyncio": in_task("asyncio"),
    "uvloop": in_task("uvloop"),
    "trio": in_trio,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("gpu", [1, 2])
@pytest.mark.parametrize("steered", [False, True])
@on_a_new_machine
def test_scope_after_a_deferred_switch(real, way, gpu, steered):
    start_up()
    with ds.steer("torch") if steered else contextlib.nullcontext():
        for _ in range(3):  # the later entries take the short cuts
            assert WAYS[way](gpu, lambda: allocated(real)) == gpu
            assert torch.cuda.current_device() == 0
            if real.has_arrays:
                assert state() == (1, 0)
    assert support.machine.contexts == {1, gpu}


@on_a_new_machine
def test_operation_on_an_older_tensor(real):
    weights = torch.ones(3, device="cuda:2")
    with ds.device(2):
        assert ((weights * 2).tolist(), real.landed()) == ([2, 2, 2], 2)


@on_a_new_machine
def test_pytorchs_device_wins_where_both_cannot_hold(real):
    start_up()
    with ds.device(0):  # GPU 0 now has a context, so PyTorch cannot defer its switch again
        assert allocated(real) == 0
    assert state() == (0, 0)


@on_a_new_machine
def test_cuda_is_still_cudas_device_outside_any_scope(real):
    start_up(2)
    assert ds.as_device("cuda").id == (2 if real.has_arrays else 0)


@pytest.mark.parametrize("choose", [lambda: ds.set_default_device(1), ds.gpu(1).use])
@on_a_new_machine
def test_default_ends_a_deferred_switch(real, choose):
    start_up()
    choose()
    assert allocated(real) == in_block(2, lambda: allocated(real)) - 1 == allocated(real) == 1
    assert support.machine.contexts == {1, 2}


@on_a_new_machine
def test_moves_and_new_streams_give_both_devices_back(real):
    model = start_up()
    with ds.steer("torch"), ds.device(2, stream=real.new):
        assert allocated(real) == 2
    assert ds.to_cpu(ds.to_gpu(ds.to_cpu(model), 3)).weight.is_cpu
    assert (torch.cuda.current_device(), support.machine.contexts) == (0, {1, 2, 3})


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("gpu", [1, 2])
@on_a_new_machine
def test_no_more_calls_than_both_libraries_scopes_together(real, deferred, gpu):
    cupy, calls = real.module, support.machine.calls

    def count(*scopes):
        start_up() if deferred else torch.cuda.set_device(1)
        calls.clear()
        for scope in scopes:
            with scope:
                pass
        return calls.total()

    count(ds.device(gpu))
    for _ in range(3):  # the later entries take the short cuts
        assert 0 < count(ds.device(gpu)) <= count(torch.cuda.device(gpu), cupy.cuda.Device(gpu))


GPUS = st.integers(1, 3)
LEAVES = st.tuples(st.sampled_from(["tensor", "module", "move", "allocate"]), GPUS, st.just([]))
BLOCKS = st.sampled_from(["theirs", "cpu", "none", *list(WAYS)[:-3]])  # loops cannot nest
PROGRAMS = st.recursive(
    st.lists(LEAVES, max_size=3),
    lambda inner: st.lists(LEAVES | st.tuples(BLOCKS, GPUS, inner), max_size=4),
    max_leaves=12,
)


@settings(max_examples=150)
@given(program=PROGRAMS)
def test_any_order_of_pytorchs_calls_and_ours(real, program):
    def play(program, expected):
        """`expected` is the GPU that our scope or PyTorch's has chosen, if any."""
        for action, gpu, body in program:
            before = torch.cuda.current_device()
            if action == "tensor":
                torch.ones(2, device=f"cuda:{gpu}") * 2
            elif action == "module":
                torch.nn.Linear(1, 1).to(gpu)
            elif action == "move":
                assert ds.to_gpu(torch.ones(2), gpu).device.index == gpu
            elif action == "allocate":
                assert allocated(real) == (expected or 0)
            elif action == "theirs":
                with torch.cuda.device(gpu):
                    play(body, gpu)
            elif action == "cpu":
                with ds.device("cpu"):
                    play(body, expected)
            elif action == "none":
                with ds.device(None):
                    play(body, max((each.id for each in nearest_gpu()), default=expected))
            else:
                WAYS[action](gpu, functools.partial(play, body, gpu))
            assert torch.cuda.current_device() == before == (expected or 0)

    def nearest_gpu():
        return [each for each in ds.device_stack() if each.id >= 0][-1:]

    on_a_new_machine(play)(program, None)
