"""PyTorch's streams under `steer`, and JAX's CUDA."""

import asyncio

import numpy
import pytest

import devicestack as ds
from devicestack._arrays.find_kind import of_library
from support import installed, python

pytestmark = pytest.mark.gpu


@pytest.fixture
def steering(real, torch_cuda):
    real.need_cupy()
    with ds.steer("torch") as change:
        yield change


def test_streams_agree_with_cupys_on_every_gpu(real, steering, run):
    cuda = real.torch.cuda

    def agree():
        theirs = tuple(cuda.current_stream(n).cuda_stream for n in range(min(real.count, 4)))
        return theirs == real.streams()[: real.count]

    async def work(gpu):
        with ds.device(gpu, stream="new"):
            await asyncio.sleep(0)
            assert agree() and cuda.current_stream(gpu).cuda_stream
            with ds.device(real[3], stream="new"), ds.device(gpu), ds.device("cpu"):
                await asyncio.sleep(0)
                assert (agree(), real.landed()) == (True, gpu)
                assert await asyncio.to_thread(agree)
            assert (agree(), real.landed()) == (True, gpu)

    async def main():
        await asyncio.gather(work(real[1]), work(real[1]), work(real[2]))

    run(main())
    assert (agree(), real.streams(), real.landed()) == (True, (0,) * 4, 0)


def test_undo_inside_a_scope_gives_the_stream_back(real, steering):
    cuda, gpu = real.torch.cuda, real[1]
    with ds.device(gpu, stream="new"):
        assert cuda.current_stream(gpu).cuda_stream == real.streams()[gpu] != 0
        steering.undo()
        assert (cuda.current_stream(gpu).cuda_stream, real.landed()) == (0, gpu)


def test_kernels_of_both_libraries_are_in_order_with_no_wait(real, torch_cuda):
    torch, cupy = torch_cuda, real.module
    with ds.device(real[1]):
        array = cupy.zeros(1 << 16, "f4")
        tensor = torch.from_dlpack(array)

        def both():
            real.stall()
            cupy.add(array, 1, out=array)
            tensor.mul_(10)
            cupy.add(array, 2, out=array)

        both()  # loading a kernel can synchronise, which would hide a missing order
        tensor.zero_()
        ds.gpu(real[1]).synchronize()
        with ds.steer("torch"), ds.device(real[1], stream="new"):
            assert (
                torch.cuda.current_stream().cuda_stream == cupy.cuda.get_current_stream().ptr != 0
            )
            both()
        assert torch.cuda.current_stream() == torch.cuda.default_stream()
        assert set(ds.to_cpu(array).tolist()) == {12}


def test_tasks_keep_pytorchs_device_and_stream(real, torch_cuda, run):
    torch, cupy = torch_cuda, real.module

    async def work(gpu):
        with ds.device(gpu, stream="new"):
            await asyncio.sleep(0)
            same = torch.cuda.current_stream().cuda_stream == cupy.cuda.get_current_stream().ptr
            return torch.ones(1).device.index, real.landed(), same

    async def main():
        return await asyncio.gather(*(work(real[n]) for n in range(3)))

    with ds.steer("torch", factories=True):
        assert run(main()) == [(real[n], real[n], True) for n in range(3)]
    assert torch.ones(1).device.type == "cpu"


def test_new_stream_follows_a_pytorch_stream_around_it(real, torch_cuda):
    torch, cupy = torch_cuda, real.module
    tensor, outer = torch.zeros(4096, device="cuda:0"), torch.cuda.Stream(0)
    tensor.add_(0).mul_(1)
    torch.cuda.synchronize(0)
    with ds.steer("torch"), torch.cuda.stream(outer):
        torch.cuda._sleep(100_000_000)
        tensor.add_(1)
        with ds.device(0, stream="new"):
            real.stall(cupy.cuda.get_current_stream())
            tensor.mul_(10)
        assert set(tensor.add_(2).tolist()) == {12}


def test_tensors_and_modules_move(real, torch_cuda):
    torch = torch_cuda
    bits = torch.arange(-(2**15), 2**15).to(torch.int16)
    model, tensor = ds.to_gpu((torch.nn.Linear(2, 2), bits.view(torch.bfloat16)), real[1])
    assert ds.check_same_device(model, tensor, ds.to_gpu(numpy.ones(1), real[1])).id == real[1]
    back = ds.gather(ds.split_and_load(tensor, [real[0], real[2]]), "cpu")
    assert torch.equal(back.view(torch.int16), bits)
    assert real.landed() == 0


def test_adopted_array_outlasts_pytorchs_reads(real, torch_cuda):
    torch, cupy = torch_cuda, real.module
    torch.ones(4096, dtype=torch.uint8, device="cuda:0").clone()
    with ds.device(0, stream=cupy.cuda.Stream(non_blocking=True)):
        array, expected = real.late_write()
        tensor = of_library("torch").adopt(array)
        torch.cuda._sleep(200_000_000)
        read = tensor.clone()
        del array, tensor
        cupy.zeros(4096, "u1")  # it takes the freed block
    assert set(read.tolist()) == expected


def test_jax_follows_and_moves(real):
    real.need_hardware("JAX's CUDA")
    real.need_cupy()
    installed("jax")
    script = f"""
        import cupy, jax, devicestack as ds
        from devicestack._arrays.find_kind import of_library
        if jax.default_backend() == "gpu":
            with ds.steer("jax"), ds.device({real[1]}):
                made = [jax.numpy.ones(2), of_library("jax").adopt(cupy.ones(2, "f4"))]
                with ds.device("cpu"):
                    host = jax.numpy.ones(2)
                made.append(ds.to_gpu(host))
            assert host.device.platform == "cpu"
            print([(x.device.platform, x.device.local_hardware_id, x.tolist()) for x in made])
    """
    found = python(script, XLA_PYTHON_CLIENT_PREALLOCATE="false")
    if not found:
        pytest.skip("needs JAX's build for CUDA")
    assert found == str([("gpu", real[1], [1.0, 1.0])] * 3)
