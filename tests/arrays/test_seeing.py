"""`placement`, `memory_stats`, `empty_cache`, the transfer logger and `seed_all`."""

import ast
import asyncio
import gc
import inspect
import logging
import pickle
from types import SimpleNamespace

import numpy
import pytest

import devicestack as ds
from support import in_thread, need, python


class Layer:
    def __init__(self, weight):
        self.weight, self.scale, self.itself = weight, numpy.float32(2), self


def test_placement(gpus):
    array = ds.to_gpu(numpy.ones(2), gpus[1])
    tree = {"a": [array, 1], "b": SimpleNamespace(c=numpy.ones(1)), "layer": Layer(array), 1: "x"}
    gpu = ds.gpu(gpus[1])
    with ds.device("cpu"):
        assert ds.placement(tree) == {"['a'][0]": gpu, "['b'].c": ds.cpu(), "['layer'].weight": gpu}
    assert (ds.placement(array), ds.placement(numpy.float32(1))) == ({"": gpu}, {})


def test_placement_of_a_model_and_its_optimizer():
    torch = need("torch")
    with ds.testing.virtual_gpus(2, libraries=["torch"]):
        model = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False), torch.nn.Linear(1, 1))
        ds.to_gpu(model[0], 1)
        found = ds.placement([model, torch.optim.SGD(model[0].parameters())])
        assert {path: device.id for path, device in found.items()} == {
            "[0].0.weight": 1,
            "[0].1.weight": -1,
            "[0].1.bias": -1,
            "[1].param_groups[0]['params'][0]": 1,
        }
        with pytest.raises(ds.DeviceError, match=r"placement for tree\[0\]"):
            ds.placement([torch.ones(1, device="meta")])


def test_used_bytes_follow_arrays(gpus):
    gc.collect()
    before, everywhere = ds.memory_stats(gpus[1]).used, ds.memory_stats().used
    with ds.device(gpus[1]):
        array = gpus.module.empty(4096, "u1")
        assert ds.memory_stats().used == before + 4096
    assert in_thread(lambda: ds.memory_stats(f"cuda:{gpus[1]}").used) == before + 4096
    assert (ds.memory_stats().used, ds.memory_stats("cpu")) == (everywhere + 4096, (0, 0))
    del array
    assert pickle.loads(pickle.dumps(ds.memory_stats(gpus[1]))).used == before
    for call in (ds.memory_stats, ds.empty_cache):
        with pytest.raises(ds.DeviceUnavailableError):
            call(64)
        with pytest.raises(ds.InvalidDeviceError):
            call("cdua:0")


def test_empty_cache_frees_every_streams_blocks_on_one_gpu(cupy_gpus):
    cupy_gpus.need(2)
    gc.collect()
    ds.empty_cache()
    before = [ds.memory_stats(gpu).cached for gpu in (0, 1)]
    size = 64 << 20
    for gpu, stream in [(0, None), (1, None), (1, "new")]:
        with ds.device(gpu, stream=stream):
            cupy_gpus.module.empty(size, "u1")
    assert ds.memory_stats(1).cached == before[1] + 2 * size
    with ds.device(0):
        ds.empty_cache(1)
        assert cupy_gpus.landed() == 0
    assert ds.memory_stats(1).cached == before[1]
    assert ds.memory_stats(0).cached >= size


def test_no_gpu_is_started_and_raw_cupy_counts():
    script = """
        import cupy, devicestack as ds
        ds.seed_all(1)
        assert not machine.initialised
        assert ds.memory_stats() == ds.memory_stats(1) == (0, 0)
        ds.empty_cache(), ds.empty_cache(1)
        assert not machine.contexts
        cupy.cuda.Device(2).use()
        kept = cupy.empty(512, "u1")
        cupy.cuda.set_allocator(cupy.cuda.MemoryPool().malloc)
        cupy.empty(1024, "u1")
        print(*ds.memory_stats(2), *ds.memory_stats(3), ds.empty_cache(), *ds.memory_stats())
        print(machine.contexts)
    """
    assert python(script, gpus=4) == "512 1024 0 0 None 512 0\n{2}"


@pytest.mark.gpu
def test_pytorchs_memory_counts_and_is_freed(real):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch's build for CUDA")
    before, size = ds.memory_stats(0).used, 64 << 20
    tensor = torch.empty(size, dtype=torch.uint8, device="cuda:0")
    assert ds.memory_stats(0).used >= before + size
    del tensor
    assert ds.memory_stats(0).cached >= size
    ds.empty_cache(0)
    assert ds.memory_stats(0).cached < size


@pytest.fixture
def copies(caplog):
    caplog.set_level(logging.DEBUG, "devicestack.transfers")
    return lambda: [each.replace(" (virtual)", "").split(", by ")[0] for each in caplog.messages]


def test_log_names_bytes_devices_and_the_users_line(gpus, copies, caplog):
    line = inspect.currentframe().f_lineno + 1
    array = ds.to_gpu({"x": numpy.ones(3), "n": 1}, 0)["x"]
    assert caplog.messages[0].endswith(f"by {__file__}:{line}")
    assert (caplog.records[0].pathname, caplog.records[0].lineno) == (__file__, line)
    ds.to_gpu(array, 0), ds.to_gpu(array, 0, copy=True), ds.to_cpu(numpy.ones(1), copy=True)
    ds.gather([array, numpy.ones(1)], "cpu")
    ds.xp.asarray(numpy.ones(2), device=0)
    assert copies() == [
        "24 bytes from cpu to cuda:0",
        "24 bytes from cuda:0 to cpu",
        "16 bytes from cpu to cuda:0",
    ]


def test_log_is_silent_by_default(gpus, caplog):
    ds.to_gpu(numpy.ones(3), 0)
    assert caplog.messages == []


@pytest.mark.parametrize("workers", [0, 2])
def test_log_has_a_loaders_copies(gpus, copies, caplog, workers):
    async def read(loader):
        return [batch async for batch in loader]

    loader = ds.DeviceLoader(numpy.ones((4, 2)), batch_size=2, device=0, workers=workers)
    list(loader)
    assert {each.pathname for each in caplog.records} == {__file__}
    asyncio.run(read(loader))
    assert copies() == ["32 bytes from cpu to cuda:0"] * 4


def test_log_has_tensors_and_modules(copies):
    torch = need("torch")
    with ds.testing.virtual_gpus(2, libraries=["torch"]):
        ds.to_gpu(ds.to_gpu(torch.nn.Linear(3, 1), 0), 1)
        ds.to_gpu([torch.eye(3).to_sparse(), torch.nn.LazyLinear(1)], 1)
    assert copies() == [
        "16 bytes from cpu to cuda:0",
        "16 bytes from cuda:0 to cuda:1",
        "12 bytes from cpu to cuda:1",
        "0 bytes from cpu to cuda:1",
    ]


def test_seed_once_then_draw_in_map_devices(computing_gpus):
    """pytorch/pytorch#1615"""
    devices = ["cpu", *range(computing_gpus.count)]

    def draws(seed):
        ds.seed_all(seed)
        return ds.map_devices(lambda: tuple(ds.xp.random.rand(4).tolist()), devices)

    first = draws(7)
    assert len({*first, *draws(8)}) == 2 * len(devices)
    assert draws(numpy.int64(7)) == first
    assert first[0] == tuple(numpy.random.RandomState(7).rand(4))


def test_cupy_seeds_each_gpu_at_its_first_draw():
    script = """
        import sys, types, cupy, cupy_backends.cuda.libs as libraries, devicestack as ds

        class Curand(types.ModuleType):  # the simulator has no cuRAND, and this one only listens
            def __getattr__(self, name):
                return lambda *args: 0
            def setPseudoRandomGeneratorSeed(self, generator, seed):
                seeds.append((cupy.cuda.runtime.getDevice(), seed))

        libraries.curand = sys.modules["cupy_backends.cuda.libs.curand"] = Curand("curand")
        seeds = []
        ds.set_default_device(1)
        for seed in (7, 7):
            ds.seed_all(seed)
            for gpu in (1, 3, 1):
                with ds.device(gpu):
                    cupy.random.get_random_state()  # as each of CuPy's samplers does
        print((seeds, machine.contexts))
    """
    seeds, contexts = ast.literal_eval(python(script, gpus=4))
    assert ([gpu for gpu, _ in seeds], contexts) == ([1, 3, 1, 3], {1, 3})
    assert seeds[:2] == seeds[2:]
    assert seeds[0][1] != seeds[1][1]


@pytest.mark.parametrize("seed", [None, "1", 1.0, True, -1, 2**32])
def test_bad_seed_changes_nothing(seed):
    numpy.random.seed(0)
    with pytest.raises((TypeError, ValueError), match="n must be"):
        ds.seed_all(seed)
    assert numpy.random.randint(100) == 44
