"""On a real GPU: other libraries' arrays, CuPy's other allocator, and kernels on batches."""

import numpy
import pytest

import devicestack as ds
from support import installed, need, python

pytestmark = pytest.mark.gpu
ROWS = numpy.arange(64 * 4096, dtype="f").reshape(64, 4096)


@pytest.fixture
def cupy(real):
    real.need_kernels()
    return real.module


@pytest.fixture
def torch(cupy, torch_cuda):
    return torch_cuda


def test_pytorch_follows_a_scope_and_its_tensors_are_found(real, torch):
    with ds.device(real[1]) as device:
        tensor = torch.ones(3, device="cuda")
        assert torch.ones(3).is_cpu
    assert ds.get_device_from_array(tensor) == ds.as_device(tensor.device) == device
    assert ds.get_device_from_array(torch.ones(3).pin_memory()) is ds.cpu()
    assert ds.to_device(tensor, device) is tensor
    assert (ds.to_cpu(tensor).is_cpu, ds.to_cpu(tensor).tolist()) == (True, [1, 1, 1])


@pytest.mark.parametrize("stream", [None, "new"])
def test_converted_batches_are_ready_for_pytorch(real, torch, stream):
    with ds.device(real[1], stream=stream):
        sums = []
        for batch in ds.DeviceLoader(ROWS, batch_size=4, convert=torch.from_dlpack):
            assert batch.device == torch.device("cuda", real[1])
            sums.append(batch.double().sum(1))
            real.stall()  # holds back the later copies
    assert torch.cat(sums).tolist() == ROWS.sum(1, "d").tolist()


@pytest.mark.parametrize("stream", [None, "new"])
def test_converted_batches_last_until_pytorch_has_read_them(real, torch, stream):
    with ds.device(real[1], stream=stream):
        sums = []
        for batch in ds.DeviceLoader(ROWS, batch_size=4, convert=torch.from_dlpack):
            torch.cuda._sleep(20_000_000)
            sums.append(batch.double().sum(1))
    assert torch.cat(sums).tolist() == ROWS.sum(1, "d").tolist()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # newer CuPy's name is not in 13.6
def test_pytorchs_own_stream_can_be_the_scopes(cupy, torch):
    theirs, sums = torch.cuda.Stream(0), []
    with ds.device(0, cupy.cuda.ExternalStream(theirs.cuda_stream)), torch.cuda.stream(theirs):
        for batch in ds.DeviceLoader(ROWS, batch_size=4, convert=torch.from_dlpack):
            torch.cuda._sleep(20_000_000)
            sums.append(batch.double().sum(1))
        assert torch.cat(sums).tolist() == ROWS.sum(1, "d").tolist()


def test_jax_arrays_and_devices(real):
    real.need_hardware("JAX's CUDA")
    installed("jax")
    script = """
        import jax, devicestack as ds
        array = jax.numpy.ones(3)
        print(jax.default_backend(), ds.get_device_from_array(array), ds.as_device(array.device))
    """
    backend, *found = python(script, XLA_PYTHON_CLIENT_PREALLOCATE="false").split()
    if backend == "cpu":
        pytest.skip("this JAX has no CUDA")
    assert found == ["cuda:0", "cuda:0"]


def test_sparse_matrix_is_found(real, cupy):
    with ds.device(real[1]) as device:
        matrix = need("cupyx.scipy.sparse").csr_matrix(cupy.eye(3))
    assert ds.get_device_from_array(matrix) == device


@pytest.mark.parametrize("per_thread", [0, 1])
@pytest.mark.parametrize("pool", ["MemoryPool", "MemoryAsyncPool"])
def test_kernels_read_whole_batches_under_each_allocator(real, cupy, pool, per_thread):
    if pool == "MemoryAsyncPool":
        real.need_hardware("CUDA's own memory pools")
    script = f"""
        import cupy, numpy, devicestack as ds
        gpus = support.Gpus({real.kind!r})
        cupy.cuda.set_allocator(cupy.cuda.{pool}().malloc)
        rows = numpy.arange(64 * 4096).reshape(64, 4096)
        for stream in (None, "new"):
            with ds.device(0, stream=stream):
                sums = []
                for batch in ds.DeviceLoader(rows, batch_size=2):
                    gpus.stall(cycles=2_000_000)
                    with ds.device(gpus.count - 1):
                        sums.append(ds.to_gpu(batch, copy=True).sum(1))
                print(ds.gather(sums, "cpu").tolist() == rows.sum(1).tolist())
    """
    assert real.python(script, CUPY_CUDA_PER_THREAD_DEFAULT_STREAM=per_thread) == "True\nTrue"
