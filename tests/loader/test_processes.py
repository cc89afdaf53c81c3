"""What `processes=True` delivers. `test_process_lifetime` has its errors and its ends."""

import collections
import itertools
import json
import multiprocessing
import os
import sys

import numpy
import pytest

import devicestack as ds
from devicestack import DeviceLoader
from support import WAIT, installed, need, python
from support.loading import Numbers, is_in_a_block, resources

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it forks, and reads /proc")
Pair = collections.namedtuple("Pair", "x y")
WIDE = 1 << 13  # so many numbers go through shared memory, and a few go in the pickle


def forked(source, **options):
    return DeviceLoader(source, processes="fork", timeout=WAIT, **options)


def described(tree):
    """Everything that a user can see of a batch."""
    if isinstance(tree, dict):
        return {key: described(value) for key, value in tree.items()}
    if isinstance(tree, (list, tuple)):
        return type(tree), [described(each) for each in tree]
    if not hasattr(tree, "dtype") or not tree.shape:
        return tree
    place, host = ds.get_device_from_array(tree), ds.to_cpu(tree)
    return type(tree), str(tree.dtype), place, host.tolist()


def same_as_inline(source, **options):
    expected = described(list(DeviceLoader(source, workers=0, **options)))
    assert described(list(forked(source, **options))) == expected


def mixed(n):
    large = numpy.full((2, WIDE // 2), n, "f8")
    return {
        "pair": Pair(large, n),
        "strided": large.T,
        "swapped": large.astype(">f4"),
        "small": numpy.float16(n),
        "text": f"sample {n}",
        "words": numpy.array([str(n)] * WIDE),
        "none": None,
    }


def growing(items):
    return {"rows": [numpy.full(WIDE * (n + 1), n) for n in items], "count": len(items)}


@pytest.mark.parametrize(
    "options",
    [
        {"transform": mixed, "batch_size": 3},
        {"transform": mixed},
        {"collate": growing, "batch_size": 2, "workers": 1, "prefetch": 1},
        {"collate": lambda items: numpy.ones((items[0] % 4, WIDE)), "batch_size": 1},
    ],
)
def test_batches_are_those_of_an_inline_loader(gpus, options):
    for place in ({"device": "cpu"}, {"device": gpus[1]}):
        expected = described(list(DeviceLoader(range(7), **options | place | {"workers": 0})))
        assert described(list(forked(range(7), **options, **place))) == expected


@pytest.mark.parametrize("collate", [None, numpy.stack])
def test_several_devices(gpus, collate):
    for devices in ([gpus[1], "cpu"], list({gpus[1], gpus[2]})):
        same_as_inline(Numbers(5), batch_size=4, devices=devices, collate=collate)


@pytest.mark.parametrize("arrays", [None, "torch"])
@pytest.mark.parametrize("custom", [False, True])
def test_tensors_and_bfloat16(arrays, custom):
    torch = need("torch")

    def sample(n):
        wide = torch.full((2, WIDE), n + 0.5)
        return wide, wide.bfloat16(), wide.T.bool(), torch.tensor(n), torch.ones(1).bfloat16()

    collate = torch.utils.data.default_collate if custom else None
    with ds.testing.virtual_gpus(2, libraries=["torch"]):
        for device in (-1, 1):
            options = {"collate": collate, "arrays": arrays, "device": device}
            same_as_inline(range(3), transform=sample, batch_size=2, **options)


def test_masks_and_tables():
    same_as_inline([numpy.ma.masked_equal(numpy.arange(WIDE), 3)] * 2, batch_size=2)
    same_as_inline(need("pandas").DataFrame({"n": range(WIDE), "s": "a"}), batch_size=WIDE - 1)


def test_iterable_is_read_here_and_transformed_there():
    def source():
        buffer = numpy.zeros(WIDE * 8)  # more than a socket holds
        for buffer[0] in range(7):
            yield buffer, os.getpid()

    loader = forked(source(), batch_size=2, transform=lambda x: (x[0][0], x[1], os.getpid()))
    numbers, readers, workers = map(numpy.concatenate, zip(*loader, strict=True))
    assert (numbers.tolist(), set(readers)) == (list(range(7)), {os.getpid()})
    assert len(set(workers) - {os.getpid()}) == 2


def test_each_worker_has_its_own_copy_as_it_was_when_the_epoch_began():
    class Counting:
        calls = 0

        def __len__(self):
            return 4

        def __getitem__(self, index):
            self.calls += 1
            return self.calls

    loader = forked(source := Counting())
    assert list(loader) == [1, 1, 2, 2]
    source.calls = 10
    assert (list(loader), source.calls) == ([11, 11, 12, 12], 10)


def test_workers_run_in_a_cpu_scope_with_one_thread_of_pytorch(gpus):
    torch = need("torch")

    def look(_):
        return ds.get_device().id, type(ds.xp.zeros(1)) is numpy.ndarray, torch.get_num_threads()

    ds.set_default_device(gpus[2])
    with ds.device(gpus[1], stream="new"):
        assert list(forked([0], transform=look)) == [(-1, True, 1)]


def test_resuming_with_other_workers():
    def make(**options):
        return DeviceLoader(Numbers(11), batch_size=2, shuffle=True, **options)

    running = iter(first := make(processes=True, workers=3))
    next(running), next(running)
    state = json.loads(json.dumps(first.state_dict()))
    expected = described(list(running))
    for resumed in (make(processes=True), make()):
        resumed.load_state_dict(state)
        assert described(list(resumed)) == expected


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_async_for_lets_the_loop_run(backend):
    anyio, release = need("anyio"), multiprocessing.get_context("fork").Event()
    need(backend)

    async def main():
        running = aiter(forked(Numbers(3), transform=lambda x: release.wait(WAIT) and x))
        with anyio.move_on_after(0.01) as scope:
            await anext(running)
        release.set()
        return scope.cancelled_caught, [batch[-1] async for batch in running]

    assert anyio.run(main, backend=backend) == (True, [0, 1, 2])


def test_batches_are_the_users_to_keep_and_to_change():
    loader = forked(Numbers(60), prefetch=1)
    before, kept = resources(), []
    for batch in itertools.chain(loader, loader):
        batch[1:] += 1000
        kept.append(batch[:2])  # a view keeps the batch too
    assert numpy.array(kept).tolist() == [[n, n + 1000] for n in range(60)] * 2
    assert max(now - old for now, old in zip(resources(), before, strict=True)) < 20
    loader.close()
    assert (kept[0].tolist(), resources()[:2]) == ([0, 1000], before[:2])


def test_forked_process_keeps_its_own_view_of_a_batch():
    def check(batch):
        assert moved_on.wait(WAIT)
        os._exit(int(batch[0]))

    context = multiprocessing.get_context("fork")
    moved_on, running = context.Event(), iter(forked(Numbers(20), workers=1, prefetch=1))
    (reader := context.Process(target=check, args=(next(running),))).start()
    assert [batch[0] for batch in running] == list(range(1, 20))
    moved_on.set()
    reader.join(WAIT)
    assert reader.exitcode == 0


def test_gpu_copies_straight_from_blocks_that_are_pinned_once(simulated):
    """Simulated copies are as late as can be, so a block that is refilled early would show."""
    machine, loader = simulated.machine, forked(Numbers(100), batch_size=2, device=1)
    before, pinned = machine.calls.copy(), machine.pinned_bytes()
    batches = list(loader)
    assert [each.get()[:, -1].tolist() for each in batches] == [
        [n, n + 1] for n in range(0, 100, 2)
    ]
    made = machine.calls - before
    assert made["hostAlloc"] == 0
    assert 0 < made["hostRegister"] == made["hostUnregister"] <= 16  # for 50 batches
    assert machine.pinned_bytes() == pinned


def test_block_outlasts_its_stalled_copy(cupy_gpus):
    with cupy_gpus.module.cuda.Stream(non_blocking=True):
        cupy_gpus.stall()
        batches = list(itertools.islice(forked(Numbers(99), batch_size=1, device=0), 30))
        assert [set(each.get().ravel().tolist()) for each in batches] == [{n} for n in range(30)]


def test_memory_that_cannot_be_pinned_is_copied(simulated, monkeypatch):
    def refuse(*_):
        raise simulated.module.cuda.runtime.CUDARuntimeError(2)

    monkeypatch.setattr(simulated.module.cuda.runtime, "hostRegister", refuse)
    same_as_inline(Numbers(9), batch_size=2, device=1)


@pytest.mark.parametrize("method", ["spawn", " ForkServer"])
def test_start_methods_after_cuda_has_started(method):
    script = f"""
        import functools, multiprocessing, pytest, devicestack as ds
        from support.loading import Drawing, Numbers, add_shared, on_gpu
        def load(source, **options):
            return ds.DeviceLoader(source, processes={method!r}, workers=1, **options)
        ds.set_default_device(1)
        shared = multiprocessing.get_context("spawn").Value("i", 10)
        source = ds.per_worker(functools.partial(Numbers, 3))
        loader = load(source, batch_size=2, transform=functools.partial(add_shared, shared))
        print([(batch.device.id, batch.get()[:, -1].tolist()) for batch in loader])
        print(list(load(Drawing(), seed=5))[0], machine.contexts)
        with pytest.raises(ds.DeviceUnavailableError, match="worker process.*host arrays"):
            list(load([0], transform=on_gpu))
        with pytest.raises(TypeError, match="cannot be pickled.*lambda.*processes='fork'"):
            list(load([0], transform=lambda n: n))
        def in_main(n):
            return n
        with pytest.raises(TypeError, match="could not unpickle.*in_main.*can import"):
            list(load([0], transform=in_main))
        print(multiprocessing.active_children())
    """
    assert python(script, gpus=2) == "[(1, [10, 11]), (1, [12])]\n[952, 395] {1}\n[]"


def test_nothing_goes_through_dev_shm_but_what_the_user_has_shared():
    """So its size cannot matter."""
    installed("torch")
    script = """
        import functools, pathlib, torch, devicestack as ds
        from support.loading import add_shared
        shift, data = torch.zeros(()).share_memory_(), torch.arange(4.0)[:, None].repeat(1, 9999)
        for method in ("fork", "spawn"):
            shift.zero_()
            loader = ds.DeviceLoader(
                list(data), batch_size=1, processes=method, workers=1, prefetch=1, arrays="torch",
                transform=functools.partial(add_shared, shift), collate=torch.stack,
            )
            for batch in loader:
                shift.fill_(10)
                shared = pathlib.Path("/proc/self/maps").read_text().count("/dev/shm")
            print(int(batch.max()), shared, data.is_shared())
    """
    assert python(script).splitlines() == ["13 1 False"] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_real_cuda_pins_the_blocks(real, method):
    real.module.empty(1)
    running = iter(DeviceLoader(Numbers(40), batch_size=2, device=0, processes=method))
    found = [int(next(running).get()[1, -1]) for _ in range(10)]
    running._window[0].block(WAIT)
    address = running._window[0].shares[0].leaves[0].ctypes.data
    assert real.module.cuda.runtime.pointerGetAttributes(address).type == 1
    assert is_in_a_block(address)
    assert found + [int(batch.get()[1, -1]) for batch in running] == list(range(1, 40, 2))
