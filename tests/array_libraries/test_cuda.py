"""What needs PyTorch's or JAX's CUDA.

PyTorch's CPU build has no streams, so the first tests give `torch.cuda` a stand-in, which keeps
one for each thread and GPU over simulated CUDA. Those that are marked `gpu` use the real one.
"""

import asyncio
import dataclasses
import importlib.util
import threading

import numpy
import pytest

import devicestack as ds
from devicestack._arrays.find_kind import of_library
from support import need, python


@dataclasses.dataclass(frozen=True)
class Stream:
    cuda_stream: int
    gpu: int
    cupy: object = dataclasses.field(compare=False)

    def wait_stream(self, other):
        self.cupy.wait_event(other.cupy.record())


@pytest.fixture
def cuda(simulated, monkeypatch):
    torch, cupy, state = need("torch"), simulated.module, threading.local()

    def default_stream(gpu):
        return Stream(0, gpu, cupy.cuda.Stream.null)

    def external(pointer, gpu):
        known = getattr(cupy.cuda.Stream, "from_external", None)
        if known is None:
            return Stream(pointer, gpu, cupy.cuda.ExternalStream(pointer, gpu))
        protocol = type("External", (), {"__cuda_stream__": lambda self: (0, pointer)})
        return Stream(pointer, gpu, known(protocol()))

    def set_stream(stream):
        cupy.cuda.runtime.setDevice(stream.gpu)  # as PyTorch's does
        vars(state)[stream.gpu] = stream

    for name, function in {
        "device_count": lambda: 4,
        "set_device": cupy.cuda.runtime.setDevice,
        "default_stream": default_stream,
        "current_stream": lambda gpu: vars(state).get(gpu, default_stream(gpu)),
        "get_stream_from_external": external,
        "set_stream": set_stream,
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr("devicestack._array_libraries.torch._seen", {})
    with ds.steer("torch") as steering:
        monkeypatch.setattr(torch.cuda, "steering", steering, raising=False)
        yield torch.cuda


def test_streams_agree_with_cupys_on_every_gpu(simulated, cuda, run):
    def agree():
        return tuple(cuda.current_stream(n).cuda_stream for n in range(4)) == simulated.streams()

    async def work(gpu):
        with ds.device(gpu, stream="new"):
            await asyncio.sleep(0)
            assert agree() and cuda.current_stream(gpu).cuda_stream
            with ds.device(3, stream="new"), ds.device(gpu), ds.device("cpu"):
                await asyncio.sleep(0)
                assert (agree(), simulated.landed()) == (True, gpu)
                assert await asyncio.to_thread(agree)
            assert (agree(), simulated.landed()) == (True, gpu)

    async def main():
        await asyncio.gather(work(1), work(1), work(2))

    run(main())
    assert (agree(), simulated.streams(), simulated.landed()) == (True, (0,) * 4, 0)


def test_new_stream_is_in_order_with_pytorchs_own_outer_stream(simulated, cuda):
    cupy = simulated.module
    outer = cupy.cuda.Stream(non_blocking=True)
    cuda.set_stream(Stream(outer.ptr, 0, outer))
    with outer:
        before, expected = simulated.late_write()
    with ds.device(0, stream="new"):
        assert set(ds.to_cpu(before).tolist()) == expected
        inside, expected = simulated.late_write()
    assert cuda.current_stream(0).cupy is outer
    assert set(inside.get(stream=outer).tolist()) == expected


def test_undo_inside_a_scope_gives_the_stream_back(simulated, cuda):
    with ds.device(1, stream="new"):
        assert cuda.current_stream(1).cuda_stream == simulated.streams()[1] != 0
        cuda.steering.undo()
        assert (cuda.current_stream(1).cuda_stream, simulated.landed()) == (0, 1)


@pytest.mark.gpu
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


@pytest.mark.gpu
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


@pytest.mark.gpu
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


@pytest.mark.gpu
def test_tensors_and_modules_move(real, torch_cuda):
    torch = torch_cuda
    bits = torch.arange(-(2**15), 2**15).to(torch.int16)
    model, tensor = ds.to_gpu((torch.nn.Linear(2, 2), bits.view(torch.bfloat16)), real[1])
    assert ds.check_same_device(model, tensor, ds.to_gpu(numpy.ones(1), real[1])).id == real[1]
    back = ds.gather(ds.split_and_load(tensor, [real[0], real[2]]), "cpu")
    assert torch.equal(back.view(torch.int16), bits)
    assert real.landed() == 0


@pytest.mark.gpu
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


@pytest.mark.gpu
def test_jax_follows_and_moves(real):
    real.need_kernels()
    if importlib.util.find_spec("jax") is None:
        pytest.skip("needs JAX")
    script = f"""
        import cupy, jax, devicestack as ds
        from devicestack._arrays.kinds import of_library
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
