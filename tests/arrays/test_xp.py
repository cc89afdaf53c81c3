import contextvars
import pickle

import numpy
import pytest
from numpy.testing import assert_array_equal

import devicestack as ds
from devicestack import xp
from support import in_thread, need

HOST = numpy.arange(6, dtype="f").reshape(2, 3)


def where(array):
    return ds.get_device_from_array(array).id


def test_function_chooses_when_it_is_called(gpus):
    zeros = pickle.loads(pickle.dumps(xp.zeros))
    with ds.device(gpus[1]):
        assert where(zeros(2)) == gpus[1]
        assert isinstance(zeros(2), xp.ndarray)
        with ds.device("cpu"):
            assert type(zeros(2, dtype=xp.float32)) is xp.ndarray is numpy.ndarray
    assert (xp.pi, xp.newaxis, "zeros" in dir(xp)) == (numpy.pi, None, True)
    with pytest.raises(AttributeError):
        xp.no_such_name  # noqa: B018


def test_submodules_and_ufuncs_choose_late_too(computing_gpus):
    rand, norm, total, gpu = xp.random.rand, xp.linalg.norm, xp.add.reduce, computing_gpus[1]
    assert type(rand(2)) is numpy.ndarray
    with ds.device(gpu):
        array = rand(3)
        assert {where(each) for each in (array, norm(array), total(array), xp.exp(array))} == {gpu}
        assert type(xp.asnumpy(array)) is numpy.ndarray


def test_lands_rightly_in_a_thread_that_nothing_has_bound(gpus):
    with ds.device(gpus[2]):
        context = contextvars.copy_context()
    assert in_thread(context.run, lambda: (where(xp.empty(1)), gpus.landed())) == (gpus[2], 0)


def test_device_argument_and_dev_xp_beat_the_scope(gpus):
    with ds.device(gpus[1]):
        assert where(xp.zeros(1, device="cpu")) == where(ds.cpu().xp.zeros(1)) == -1
        assert where(xp.zeros(1, device=gpus[2])) == where(ds.gpu(gpus[2]).xp.zeros(1)) == gpus[2]
        assert where(xp.zeros(1, device=None)) == gpus.landed() == gpus[1]
        assert where(xp.empty(1, device=xp.empty(1, device=gpus[3]).device)) == gpus[3]


@pytest.mark.parametrize(
    ("name", "args"),
    [
        *[(name, (3,)) for name in ("arange", "eye", "ones", "zeros")],
        ("full", (2, 7)),
        ("linspace", (0, 1, 3)),
        ("asarray", ([1, 2],)),
        ("ones_like", (HOST,)),
        ("full_like", (HOST, 7)),
        ("from_dlpack", (HOST,)),
    ],
)
def test_every_creation_function_takes_device(computing_gpus, name, args):
    made = getattr(xp, name)(*args, device=computing_gpus[1])
    assert where(made) == computing_gpus[1]
    assert_array_equal(ds.to_cpu(made), getattr(numpy, name)(*args), strict=True)


def test_astype_and_fftfreq_take_device(computing_gpus):
    made = [xp.fft.fftfreq(4, device=computing_gpus[1])]
    if hasattr(numpy, "astype"):
        made.append(xp.astype(numpy.fft.fftfreq(4), "f", device=computing_gpus[1]))
    for each in made:
        assert where(each) == computing_gpus[1]
        assert_array_equal(ds.to_cpu(each), numpy.fft.fftfreq(4))


def test_like_follows_its_argument(gpus):
    array = ds.to_gpu(HOST, gpus[2])
    with ds.device(gpus[1]):
        made = [xp.zeros_like(array), xp.zeros_like(HOST), xp.zeros_like(array, device="cpu")]
        made += [ds.gpu(gpus[3]).xp.zeros_like(array), xp.zeros_like(HOST.tolist(), dtype="f")]
    assert [where(each) for each in made] == [gpus[2], -1, -1, gpus[3], gpus[1]]
    for each in made:
        assert_array_equal(ds.to_cpu(each), numpy.zeros_like(HOST), strict=True)


def test_asarray_moves_arrays(gpus):
    with ds.device(gpus[1]):
        first = xp.asarray(HOST, dtype="d")
        assert xp.asarray(first) is first
    second = xp.asarray(first, device=gpus[2])
    assert (where(first), where(second)) == (gpus[1], gpus[2])
    assert_array_equal(xp.array(second), HOST.astype("d"), strict=True)
    assert xp.asarray([first, second]).shape == (2, 2, 3)
    with pytest.raises(ValueError, match="copy=False"):
        xp.asarray(second, copy=False)


def test_get_array_module(gpus):
    assert ds.get_array_module(HOST, {"a": ds.to_gpu(HOST)}) is gpus.module
    with ds.device(0):
        assert ds.get_array_module(HOST) is ds.get_array_module() is numpy


def test_check_same_device(gpus):
    array = ds.to_gpu(HOST, gpus[1])
    assert ds.check_same_device(array, 2.0, numpy.float32(1), w=[array]).id == gpus[1]
    assert ds.check_same_device() is ds.DummyDevice
    with pytest.raises(
        ds.DeviceMismatchError, match=r"argument 0 is on cuda.*b\[1\] is on cpu.*to_"
    ):
        ds.check_same_device(array, b=[1, HOST])
    gpus.need(3)
    with pytest.raises(ds.DeviceMismatchError, match=r"x is on cuda:1.*w is on cuda:2"):
        ds.check_same_device(x=array, w=ds.to_gpu(HOST, 2))


def test_numpy_fallback(gpus):
    @ds.numpy_fallback
    def add(x, *, y):
        assert ds.get_device() is ds.DummyDevice
        return {"sum": numpy.asarray(x) + numpy.asarray(y), "note": "text"}

    array = ds.to_gpu(HOST, gpus[2])
    with ds.device(gpus[1]):
        results = [add(array, y=array), add(HOST, y=HOST), add([1], y=2)]
        with pytest.raises(ds.DeviceMismatchError, match="y is on cpu"):
            add(array, y=HOST)
    assert [where(each) for each in results] == [gpus[2], -1, gpus[1]]
    assert_array_equal(ds.to_cpu(results[0])["sum"], HOST * 2)


def test_numpy_fallback_passes_writes_back(gpus):
    x, out = ds.to_gpu([numpy.arange(3), numpy.zeros(3, int)], gpus[1])
    assert ds.numpy_fallback(numpy.cumsum)(x, out=out) is out
    ds.numpy_fallback(numpy.copyto)(x, 7)
    assert [ds.to_cpu(each).tolist() for each in (x, out)] == [[7, 7, 7], [0, 1, 3]]


def test_scipy(virtual):
    stats, sparse = need("scipy.stats"), need("scipy.sparse")
    array = ds.to_gpu(HOST, 1)
    found, expected = ds.numpy_fallback(stats.ttest_1samp)(array, 0), stats.ttest_1samp(HOST, 0)
    assert (where(found.pvalue), type(found), list(found.df)) == (1, type(expected), [1, 1, 1])
    assert_array_equal(found.pvalue.get(), expected.pvalue)
    with pytest.raises(ds.DeviceMismatchError, match=r"cannot move m: .*tocsr"):
        ds.check_same_device(m=sparse.lil_matrix(HOST), x=array)


def test_indexers_create_on_the_device(computing_gpus):
    gpu = computing_gpus[1]
    with ds.device(gpu):
        made = [xp.mgrid[:2, :2], xp.ogrid[:2, :2][0], xp.r_[xp.ones(1), 2]]
    assert {where(each) for each in (*made, ds.gpu(gpu).xp.mgrid[:2])} == {gpu}
    assert type(xp.mgrid[:2]) is numpy.ndarray


def test_gpus_own_xp_lacks_what_cupy_lacks(gpus):
    assert (hasattr(ds.gpu(0).xp, "busday_count"), hasattr(ds.cpu().xp, "busday_count")) == (
        False,
        True,
    )


def test_module_of_a_device_equals_its_plain_module(gpus):
    host, gpu = ds.cpu().xp, ds.gpu(gpus[1]).xp
    assert (host == numpy, numpy == host, host != numpy) == (True, True, False)
    assert (gpu == numpy, gpu == gpus.module, host == gpus.module) == (False, True, False)
    assert (host.fft == numpy.fft, host.fft == numpy, host == gpu) == (True, False, False)
    assert {numpy: "host", gpus.module: "gpu"}[gpu] == "gpu" and host in {numpy}
