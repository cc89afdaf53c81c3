"""Virtual GPUs against NumPy's results and, under `-m gpu`, against CuPy's refusals."""

import pickle

import numpy
import pytest
from numpy.testing import assert_allclose

import devicestack as ds
from devicestack import xp

HOST = numpy.array([[4.0, 1.0], [2.0, 3.0]])


def in_place(a):
    b = a.copy()
    b += 1
    b[0, 0] = 9
    b[a > 2] *= 2
    return b


@pytest.mark.parametrize(
    "code",
    [
        lambda a: (-a + 1) * a / 2 @ a.T**2,
        lambda a: numpy.float64(2) * a,
        lambda a: xp.maximum(xp.tanh(a), 0.9),
        lambda a: numpy.exp(a),
        lambda a: a.sum(),
        lambda a: a.mean(axis=0, keepdims=True),
        lambda a: xp.argmax(a, axis=1),
        lambda a: a[1, 0],
        lambda a: a[:, None, ::-1],
        lambda a: a[a > 1],
        lambda a: a[numpy.array([1, 0]), [0, 1]],
        lambda a: xp.where(a > 2, a, 0).astype("i"),
        lambda a: xp.concatenate([a, a.reshape(2, -1)]),
        lambda a: xp.stack(list(a)),
        lambda a: xp.einsum("ij,jk", a, a),
        lambda a: xp.linalg.solve(a, a[0]),
        lambda a: xp.linalg.svd(a)[1],
        lambda a: xp.fft.fft(a),
        in_place,
    ],
)
def test_ordinary_array_code(computing_gpus, code):
    with ds.device(computing_gpus[1]) as device:
        result = code(xp.asarray(HOST))
    assert ds.get_device_from_array(result) == device
    assert_allclose(ds.to_cpu(result), code(HOST))


def test_random(computing_gpus):
    with ds.device(computing_gpus[1]) as device:
        draws = []
        for _ in range(2):
            xp.random.seed(1)
            draws.append([xp.random.randn(3, dtype="f"), xp.random.default_rng(1).random(3)])
    assert {ds.get_device_from_array(each) for each in draws[0]} == {device}
    assert_allclose(*ds.to_cpu(draws))


@pytest.mark.parametrize(
    "code",
    [
        lambda a: a + HOST,
        lambda a: HOST + a,
        lambda a: a * [1, 2],
        lambda a: xp.concatenate([a, HOST]),
        lambda a: xp.exp(HOST),
        numpy.asarray,
        lambda a: HOST[a.astype("i") * 0],
    ],
)
def test_host_and_gpu_do_not_mix(computing_gpus, code):
    with ds.device(0), pytest.raises(TypeError):
        code(xp.asarray(HOST))


def test_wrong_gpu_is_caught(virtual):
    one, two = ds.to_gpu(HOST, 1), ds.to_gpu(HOST, 2)
    with ds.device(1):
        for code in (lambda: one + two, lambda: xp.dot(one, two), lambda: one[two > 0]):
            with pytest.raises(ValueError, match=r"cuda:1 and cuda:2|current GPU"):
                code()
        with pytest.raises(
            ValueError, match=r"on cuda:2 \(virtual\), but the current GPU is cuda:1"
        ):
            two.sum()
        assert (float(two.T[0, 1]), two.shape, two.get().tolist()) == (2.0, (2, 2), HOST.tolist())


def test_host_data_is_not_shared(virtual):
    host = HOST.copy()
    array = ds.to_gpu(host)
    host[:] = array.get()[:] = 0
    assert pickle.loads(pickle.dumps(array)).tolist() == HOST.tolist()


def test_whatever_prints_one_says_that_it_is_virtual(virtual):
    array = ds.to_gpu(HOST)
    shown = ds.gpu(0), array, array.device, ds.device_info(0), ds.gpu(0).xp, virtual.module
    assert all("virtual" in repr(each).lower() for each in shown)


def test_block_restores_everything():
    before = ds.num_gpus()
    with ds.testing.virtual_gpus(7):
        ds.set_default_device(6)
        with ds.testing.virtual_gpus(2):
            assert (ds.num_gpus(), ds.get_device()) == (2, ds.cpu())
        assert ds.get_device() == ds.current_gpu() == ds.gpu(6)
        ds.gpu(5).use()
        array = xp.ones(1)
    assert (ds.num_gpus(), ds.get_device()) == (before, ds.cpu())
    with pytest.raises(ds.DeviceUnavailableError, match="block has ended"):
        array + 1
    with pytest.raises(ValueError, match="0 or more"), ds.testing.virtual_gpus(-1):
        pass


def test_mixing_gpus_names_the_operation(virtual):
    here, there = ds.xp.ones(1, device=0), ds.xp.ones(1, device=1)
    with pytest.raises(ds.DeviceMismatchError, match=r"^add got"):
        here + there
    with pytest.raises(ds.DeviceMismatchError, match=r"^multiply.outer got"):
        numpy.multiply.outer(here, there)


def test_random_generators_of_virtual_gpus_have_their_classes(virtual):
    with ds.device(1):
        generator = ds.xp.random.default_rng(0)
        assert isinstance(generator, ds.xp.random.Generator)
        assert not isinstance(ds.xp.random.RandomState(0), ds.xp.random.Generator)
        assert ds.xp.random.default_rng(generator) is generator
        assert generator.random(2).tolist() == numpy.random.default_rng(0).random(2).tolist()
