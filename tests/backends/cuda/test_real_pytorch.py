"""PyTorch's build for CUDA, beside new streams and leases."""

import asyncio
import contextlib

import pytest

import devicestack as ds
from support import python

pytestmark = pytest.mark.gpu
SIZE = 1 << 20


@pytest.fixture
def torch(torch_cuda):
    return torch_cuda


def set_of(tensor):
    return set(tensor.unique().tolist())


@pytest.mark.parametrize("how", ["lease", "lease with a stream", "scope"])
def test_pytorch_that_nobody_steered(real, torch, how):
    cupy, pool = real.module, ds.DevicePool([0], stream="new" if "stream" in how else None)
    for _ in range(2):  # loading a kernel can synchronise, which would hide a missing order
        with ds.device(0, stream="new") if how == "scope" else pool.lease():
            array = cupy.zeros(SIZE, "f4")
            tensor = torch.from_dlpack(array)
            real.stall()
            array += 1
            torch.cuda._sleep(50_000_000)
            result = tensor * 10
            del array, tensor
            cupy.full(SIZE, 7, "f4")  # it takes the freed block
        assert set_of(result) == {10}


@pytest.mark.parametrize("made", ["inside", "outside"])
def test_tensor_that_is_freed_on_the_other_side_of_a_scope(torch, made):
    def in_scope(wanted):
        return ds.device(0, stream="new") if wanted else contextlib.nullcontext()

    async def other_request(dropped):
        with in_scope(made == "inside"):
            await dropped.wait()
            return [torch.full((SIZE,), 7.0, device="cuda") for _ in range(3)]

    async def main():
        with in_scope(made == "inside"):
            x = torch.ones(SIZE, device="cuda")
        other = asyncio.create_task(other_request(dropped := asyncio.Event()))
        await asyncio.sleep(0)
        with in_scope(made == "outside"):
            torch.cuda._sleep(100_000_000)
            x = x * 2
            dropped.set()
            await other
        return set_of(x)

    with ds.steer("torch"):
        assert [asyncio.run(main()) for _ in range(3)] == [{2}] * 3


def test_cupy_kernel_on_autograds_thread(real, torch):
    cupy = real.module

    def double(tensor):
        result = torch.empty_like(tensor)
        cupy.multiply(cupy.asarray(tensor.detach()), 2, out=cupy.asarray(result))
        return result

    class Double(torch.autograd.Function):
        forward = staticmethod(lambda context, x: double(x))
        backward = staticmethod(lambda context, gradient: double(gradient))

    for scale in (3.0, 5.0, 7.0):
        with ds.steer("torch"), ds.device(0, stream="new"):
            x = torch.ones(SIZE, device="cuda", requires_grad=True)
            loss = (Double.apply(x) * scale).sum()
            torch.cuda._sleep(100_000_000)
            loss.backward()
        assert set_of(x.grad) == {2 * scale}


def test_leases_make_no_workspace_for_cublas(torch):
    layer, x = torch.nn.Linear(256, 256).cuda(), torch.ones(64, 256, device="cuda")
    pool = ds.DevicePool([0], per_device=64)

    async def request():
        async with pool.lease():
            layer(x)
            await asyncio.sleep(0)

    async def burst(count):
        await asyncio.gather(*(request() for _ in range(count)))
        return torch.cuda.memory_allocated()

    with ds.steer("torch"):
        assert asyncio.run(burst(1)) == asyncio.run(burst(64))


def test_model_with_cuda_graphs_under_two_leases(real, torch):
    """Such a model has one set of buffers, so its calls must not overlap."""
    real.need_hardware("CUDA graphs")
    script = """
        import asyncio, torch, devicestack as ds
        ds.steer("torch")
        model = torch.compile(lambda x: x * 2 + 1, backend="cudagraphs")
        pool = ds.DevicePool([0], per_device=2)
        async def request(number):
            async with pool.lease():
                with torch.no_grad():
                    torch.compiler.cudagraph_mark_step_begin()
                    y = model(torch.full((1 << 20,), float(number), device="cuda"))
                    torch.cuda._sleep(1 if number % 2 else 50_000_000)
                    y = y.clone()
            return int(y[0])
        async def main():
            return await asyncio.gather(*map(request, range(6)))
        print(asyncio.run(main()))
    """
    assert python(script) == "[1, 3, 5, 7, 9, 11]"


def test_given_stream_stays_pytorchs_own_object(torch):
    stream = torch.cuda.Stream()
    with ds.steer("torch"), ds.device(0, stream=stream):
        assert torch.cuda.current_stream() == stream


def test_default_stream_by_its_other_handle(torch):
    """cuda.core's `default_stream` has handle 1."""
    legacy = type("Legacy", (), {"__cuda_stream__": lambda self: (0, 1)})()
    with ds.steer("torch"), ds.device(0, stream=legacy):
        assert torch.cuda.current_stream() == torch.cuda.default_stream()
        assert set_of(torch.ones(8, device="cuda") * 2) == {2}


@pytest.mark.parametrize(("outer", "inner"), [("new", None), (None, "new")])
def test_graph_capture(real, torch, outer, inner):
    real.need_hardware("CUDA graphs")
    x, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    x * 2
    with ds.steer("torch"), ds.device(0, stream=outer):
        with torch.cuda.graph(graph), ds.device(0, stream=inner):
            y = x * 2
        x += 2
        graph.replay()
    assert set_of(y) == {6}


def test_waits_on_the_default_stream_never_spoil_a_capture(real, torch):
    real.need_hardware("CUDA graphs")
    x, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    x * 2

    async def main():
        torch.cuda._sleep(100_000_000)
        waits = asyncio.gather(*(ds.gpu(0).wait() for _ in range(64)))
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            y = x * 2
            await waits
            graph.capture_end()
        return y

    y = asyncio.run(main())
    graph.replay()
    assert set_of(y) == {2}


def test_map_devices_under_autocast(torch):
    layer, x = torch.nn.Linear(2, 2).cuda(), torch.ones(2, device="cuda")
    ds.map_devices(lambda: torch.cuda.set_stream(torch.cuda.Stream()), [0])
    with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
        ((y, stream),) = ds.map_devices(lambda: (layer(x), torch.cuda.current_stream()), [0])
    assert (y.dtype, y.requires_grad) == (torch.bfloat16, False)
    assert stream == torch.cuda.default_stream()
