import dataclasses
from types import SimpleNamespace

import numpy
import pytest

import devicestack as ds
from support import need, python

HOST = numpy.zeros(2)


def exporting(code, index=0):
    return type("Foreign", (), {"__dlpack_device__": lambda self: (code, index)})()


def test_order(gpus):
    array = ds.gpu(gpus[1]).xp.empty(1)
    ds.set_default_device(gpus[3])
    with ds.device("cpu"):
        assert ds.get_device(array, 0) is ds.DummyDevice
    assert ds.get_device(HOST, gpus[2], array).id == gpus[1]
    assert ds.get_device(HOST, gpus[2], "cpu").id == gpus[2]
    assert ds.get_device(HOST) is ds.get_device(-1, 0) is ds.DummyDevice
    skipped = None, True, numpy.True_, 1.0, [array], object(), SimpleNamespace(type="row", id=1)
    assert ds.get_device(*skipped).id == gpus[3]
    ds.gpu(gpus[2]).use()
    assert ds.get_device().id == gpus[2]


def test_numpy_integer_is_an_id_or_data_by_the_function(gpus):
    assert ds.get_device(numpy.int64(gpus[1])).id == gpus[1]
    assert ds.get_device_from_array(numpy.int64(1)) is ds.DummyDevice
    assert ds.get_device(numpy.array(1)) is ds.DummyDevice


@pytest.mark.parametrize("call", [ds.get_device, ds.get_device_from_id])
def test_named_gpu_must_exist(gpus, call):
    with pytest.raises(ds.DeviceUnavailableError, match="cuda:64"):
        call(64)


def test_typo_is_not_skipped():
    with pytest.raises(ds.InvalidDeviceError):
        ds.get_device("cdua:0")


def test_from_array_and_from_id_ignore_scopes(gpus):
    box = dataclasses.make_dataclass("Box", ["value"])(ds.gpu(gpus[1]).xp.empty(1))
    with ds.device(gpus[2]):
        assert ds.get_device_from_array(HOST, {"a": [(1, box)]}).id == gpus[1]
        assert ds.get_device_from_array(HOST) is ds.get_device_from_array() is ds.DummyDevice
        assert ds.get_device_from_id(None) is ds.get_device_from_id(-3) is ds.DummyDevice
        assert ds.get_device_from_id(0) == ds.gpu(0)
    with pytest.raises(TypeError, match="integer"):
        ds.get_device_from_id("0")


@pytest.mark.parametrize(("code", "id"), [(1, -1), (3, -1), (2, 2), (13, 2)])
def test_dlpack(code, id):
    assert ds.get_device_from_array(exporting(code, 2)).id == id


@pytest.mark.parametrize(
    "array",
    [
        exporting(8),
        SimpleNamespace(shape=(), device=SimpleNamespace(type="mps", index=0)),
        type("Numba", (), {"__cuda_array_interface__": {}})(),
    ],
)
def test_unknown_accelerator_is_never_the_cpu(array):
    with pytest.raises(ds.DeviceUnavailableError):
        ds.get_device_from_array(array)


def test_cupy_sparse_matrix(cupy_gpus):
    sparse = need("cupyx.scipy.sparse")
    with ds.device(cupy_gpus[2]):
        if cupy_gpus.kind == "real":
            matrix = sparse.csr_matrix((3, 3), dtype="f")
        else:  # the constructor needs cuSPARSE
            matrix = object.__new__(sparse.csr_matrix)
            matrix.data = cupy_gpus.module.zeros(3)
    assert ds.get_device_from_array(matrix).id == ds.get_device(matrix).id == cupy_gpus[2]


def test_pytorch(virtual):
    torch = need("torch")
    assert (
        ds.as_device(torch.device("cuda", 2)) == ds.get_device(torch.device("cuda:2")) == ds.gpu(2)
    )
    with ds.device(3):
        assert ds.as_device(torch.device("cuda")).id == 3
    ds.set_default_device(1)
    tensor = torch.ones(2, requires_grad=True)
    assert ds.get_device(tensor) is ds.as_device(tensor.device) is ds.DummyDevice
    with pytest.raises(ds.DeviceUnavailableError, match="META"):
        ds.get_device(torch.empty(1, device="meta"))
    with pytest.raises(TypeError):
        ds.as_device(torch.tensor(1))
    assert ds.to_cpu([tensor])[0] is tensor
    with pytest.raises(TypeError, match=r"tree\[0\].*torch.Tensor"):
        ds.to_gpu([tensor])


def test_jax():
    """In a process of its own, because JAX starts threads that would outlive the test."""
    need("jaxlib")
    script = """
        import jax, pytest, devicestack as ds
        array, cpus = jax.numpy.ones(2), jax.devices("cpu")
        mesh = jax.sharding.Mesh(cpus, "x")
        spread = jax.device_put(array, jax.NamedSharding(mesh, jax.sharding.PartitionSpec("x")))
        with ds.testing.virtual_gpus(1):
            ds.set_default_device(0)
            print(ds.as_device(cpus[1]), ds.get_device(array), ds.get_device(spread))
            with pytest.raises(TypeError, match="numpy.asarray"):
                ds.to_gpu(array)
    """
    assert python(script, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=2) == "cpu cpu cpu"
