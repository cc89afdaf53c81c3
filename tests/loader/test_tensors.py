"""With `arrays="torch"`, a batch lies in PyTorch's own memory, and is what `.to` would give."""

import gc

import numpy
import pytest

import devicestack as ds
from devicestack import DeviceLoader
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


@pytest.mark.gpu
@pytest.mark.parametrize("streams", [1, 3])
@pytest.mark.parametrize("source", ["host", "processes", "gpu", "subclass"])
def test_tensor_is_ready_on_pytorchs_stream_and_outlasts_its_reads(torch_cuda, source, streams):
    torch, reads = torch_cuda, []
    turns = [torch.cuda.Stream(0) for _ in range(streams)]
    data = ds.to_gpu(rows(12), 0) if source == "gpu" else rows(12)
    if source == "subclass":
        data = list(torch.tensor(data).as_subclass(type("Marked", (torch.Tensor,), {})))
    options = {"device": 0, "arrays": "torch", "processes": source == "processes" and "fork"}
    # The simulator cannot let two threads allocate tensors at once.
    workers = 0 if source in ("gpu", "subclass") else 2
    running = settled(DeviceLoader(data, batch_size=1, workers=workers, **options))
    for number in range(12):
        with torch.cuda.stream(turns[number % streams]):
            batch = next(running)
            torch.cuda._sleep(20_000_000)
            reads.append(torch.cat([batch] * 4))  # too large to take a batch's memory
            del batch
    torch.cuda.synchronize(0)
    assert [set(read.cpu().ravel().tolist()) for read in reads] == [{n} for n in range(1, 13)]


@pytest.mark.gpu
def test_bfloat16_stays_a_tensor_beside_cupys_arrays(torch_cuda):
    half = torch_cuda.tensor([1.5, -2]).bfloat16()
    ((tensor, array),) = DeviceLoader([(half, numpy.arange(2))], device=0)
    assert (tensor.dtype, tensor.tolist(), array.get().tolist()) == (half.dtype, [1.5, -2], [0, 1])


@pytest.mark.gpu
@pytest.mark.parametrize("processes", [False, "fork"])
def test_torchvisions_boxes_and_memory_formats(torch_cuda, processes):
    torch, kinds = torch_cuda, need("torchvision.tv_tensors")
    images = torch.rand(2, 3, 64, 64).contiguous(memory_format=torch.channels_last)
    boxes = kinds.BoundingBoxes([[1, 2, 3, 4]], format="XYWH", canvas_size=(64, 48))
    options = {"device": 0, "arrays": "torch", "processes": processes}
    ((x, (y,)),) = DeviceLoader([0], collate=lambda _: (images, [boxes]), **options)
    assert (x.is_cuda, x.stride(), x.cpu().equal(images)) == (True, images.stride(), True)
    assert (type(y), y.is_cuda, y.tolist()) == (kinds.BoundingBoxes, True, [[1, 2, 3, 4]])
    assert (y.canvas_size, y.format) == ((64, 48), boxes.format)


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
    with torch_cuda.cuda.stream(need("devicestack._transport.tensor_copies")._side_stream(0)):
        torch_cuda.cuda._sleep(400_000_000)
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
    # The first epoch loads kernels, which can synchronise and so hide a fault.
    assert [read_late(loader), read_late(loader)] == [list(range(1, 13))] * 2


@pytest.mark.gpu
def test_to_device_of_a_placed_tensor_does_not_spoil_a_capture_in_an_epoch(real, torch_cuda):
    real.need_hardware("a CUDA graph")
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
