"""With `arrays="torch"`, a batch lies in memory that PyTorch has allocated on its own stream.

PyTorch's CPU build has no such memory, so the first tests give it a stand-in over simulated CUDA.
Those that are marked `gpu` use the real one.
"""

import gc
import types

import numpy
import pytest

import devicestack as ds
from devicestack import DeviceLoader, _backends
from support import WAIT, need

WIDTH = 1 << 13


def rows(count):
    return numpy.repeat(numpy.arange(1, count + 1), WIDTH).reshape(count, WIDTH)


def settled(loader):
    """Its workers finish all that they may before each `next`, so copies run ahead."""
    running = iter(loader)
    for batch in running:
        for job in running._window:
            job.block(WAIT)
        yield batch
        del batch


@pytest.fixture
def pytorch(simulated, monkeypatch):
    """Its `stream` is not CuPy's current one. It reuses a stream's blocks, as PyTorch does."""
    torch, cupy = need("torch"), simulated.module
    state = types.SimpleNamespace(stream=cupy.cuda.Stream(non_blocking=True))

    def empty(shape, dtype, device):
        with cupy.cuda.Device(device.index), state.stream:
            block = cupy.empty((*shape, dtype.itemsize), "u1")
        return types.SimpleNamespace(block=block, dtype=dtype, data_ptr=lambda: block.data.ptr)

    def current_stream(gpu):
        return types.SimpleNamespace(cuda_stream=state.stream.ptr)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_stream", current_stream)
    monkeypatch.setattr(torch, "empty", empty)
    return state


@pytest.mark.parametrize("streams", [1, 3])
@pytest.mark.parametrize("source", ["host", "processes", "gpu"])
def test_tensor_is_ready_on_pytorchs_stream_and_outlasts_its_reads(
    simulated, pytorch, source, streams
):
    cupy, reads = simulated.module, []
    turns = [cupy.cuda.Stream(non_blocking=True) for _ in range(streams)]
    data = ds.to_gpu(rows(12), 0) if source == "gpu" else rows(12)
    options = {"device": 0, "arrays": "torch", "processes": source == "processes"}
    running = settled(DeviceLoader(data, batch_size=1, **options))
    for number in range(12):
        pytorch.stream = turns[number % streams]
        block = next(running).block
        reads.append(cupy.empty(block.nbytes + 8192, "u1"))  # too large to take a batch's block
        reads[-1].data.copy_from_device_async(block.data, block.nbytes, pytorch.stream)
        del block
    for stream in turns:
        stream.synchronize()
    found = [set(read[: 8 * WIDTH].get().view("i8").tolist()) for read in reads]
    assert found == [{n} for n in range(1, 13)]


def test_bfloat16_stays_a_tensor_beside_cupys_arrays(pytorch):
    torch = need("torch")
    half = torch.tensor([1.5, -2]).bfloat16()
    ((tensor, array),) = DeviceLoader([(half, numpy.arange(2))], device=0)
    assert (tensor.dtype, array.get().tolist()) == (torch.bfloat16, [0, 1])
    bits = tensor.block.get(stream=pytorch.stream).view("i2").ravel()
    assert bits.tolist() == half.view(torch.int16).tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("processes", [False, "fork"])
def test_tensors_are_pytorchs_own_and_keep_their_bits(real, torch_cuda, processes):
    torch = torch_cuda

    def sample(n):
        wide = torch.full((2, WIDTH), n + 0.5)
        return wide, wide.bfloat16(), wide > 1, n, torch.ones(0)

    expected = torch.utils.data.default_collate(list(map(sample, range(3))))
    gc.collect()  # or earlier tests' tensors could be freed between the two counts
    before, cupys = torch.cuda.memory_allocated(0), real.module.get_default_memory_pool()
    used = cupys.used_bytes()
    options = {"transform": sample, "batch_size": 3, "processes": processes}
    with torch.inference_mode():
        (batch,) = DeviceLoader(range(3), device=0, arrays="torch", **options)
    assert torch.cuda.memory_allocated(0) - before >= sum(each.nbytes for each in batch)
    assert cupys.used_bytes() <= used
    for found, wanted in zip(batch, expected, strict=True):
        assert (found.device, found.dtype) == (torch.device("cuda:0"), wanted.dtype)
        assert torch.equal(found.cpu(), wanted) and not found.is_inference()


@pytest.mark.gpu
def test_cupy_arrays_become_tensors_in_row_order(torch_cuda):
    data = numpy.arange(12.0).reshape(3, 4)
    (batch,) = DeviceLoader([ds.to_gpu(data, 0).T], device=0, arrays="torch")
    assert batch.tolist() == data.T.tolist()


@pytest.mark.gpu
def test_tensor_waits_for_a_stalled_copy(real, torch_cuda):
    options = {"batch_size": 1, "device": 0, "arrays": "torch", "workers": 0}
    assert [int(each.max()) for each in DeviceLoader(-rows(1), **options)] == [-1]
    real.stall(_backends.active.memory()._stagings[0][0], 400_000_000)
    assert [int(each.max()) for each in DeviceLoader(rows(1) + 76, **options)] == [77]


@pytest.mark.gpu
def test_record_stream_protects_a_batch(torch_cuda):
    torch = torch_cuda

    def read_late(batches):
        out = torch.zeros(12, device="cuda:0")
        for number, batch in enumerate(batches):
            side.wait_stream(torch.cuda.current_stream(0))
            with torch.cuda.stream(side):
                torch.cuda._sleep(60_000_000)
                out[number] = batch.max()
            batch.record_stream(side)
        torch.cuda.synchronize(0)
        return out.tolist()

    side = torch.cuda.Stream(0)
    loader = DeviceLoader(rows(12).astype("f"), batch_size=1, device=0, arrays="torch")
    # The first pass loads kernels, which can synchronise and so hide a fault.
    assert [read_late(loader), read_late(loader)] == [list(range(1, 13))] * 2


@pytest.mark.gpu
def test_to_device_of_a_placed_tensor_does_not_spoil_a_capture_after_a_pass_began(torch_cuda):
    torch = torch_cuda
    x, graph = torch.ones(8, device="cuda:0"), torch.cuda.CUDAGraph()
    x * 2
    running = iter(DeviceLoader(rows(8), batch_size=1, device=0, arrays="torch", workers=0))
    next(running), next(running)
    with torch.cuda.graph(graph):
        doubled = ds.to_device(x, 0) * 2
    x.fill_(3)
    graph.replay()
    assert doubled.tolist() == [6] * 8
