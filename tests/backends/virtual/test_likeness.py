"""Virtual GPUs beside real CuPy: the same names, and the same arguments refused."""

import functools
import importlib
import warnings

import numpy
import pytest

import devicestack as ds
from devicestack import xp
from devicestack._backends.virtual import cupy_differences
from support import Gpus, need


@pytest.fixture
def cupy(simulated):
    if simulated.module.__version__.split(".")[:2] != ["14", "3"]:
        pytest.skip("the tables describe CuPy 14.3")
    return simulated.module


def public(value):
    return {name for name in dir(value) if not name.startswith("_")}


def has(value, name):
    with warnings.catch_warnings(action="ignore"):
        return hasattr(value, name)


@pytest.mark.parametrize("path", ["", "linalg", "fft", "random"])
def test_modules_have_the_same_of_numpys_names(cupy, path):
    def inside(module):
        return getattr(module, path) if path else module

    names = public(inside(numpy))
    theirs = {name for name in names if has(inside(cupy), name)}
    with ds.testing.virtual_gpus(1):
        ours = {name for name in names if has(inside(Gpus("virtual").module), name)}
    assert not ours - theirs
    assert theirs - ours <= {"exceptions", "lib", "polynomial", "typing", "version"}


def test_arrays_and_generators_have_the_same_of_numpys_names(cupy):
    kinds = cupy.ndarray, cupy.random.Generator, cupy.random.RandomState
    models = numpy.ndarray, numpy.random.Generator, numpy.random.RandomState
    with ds.testing.virtual_gpus(1), ds.device(0):
        values = xp.ones((1, 1)), xp.random.default_rng(), xp.random.RandomState()
        for kind, model, value in zip(kinds, models, values, strict=True):
            ours = {name for name in public(model) if has(value, name)}
            assert ours ^ (public(kind) & public(model)) <= {"base", "data"}
    assert cupy_differences.ASSERTIONS <= public(importlib.import_module("cupy.testing"))


def refuses(function, args):
    """CuPy checks arguments before it needs a kernel or a library, which this machine lacks."""
    try:
        function(*args)
    except (TypeError, AttributeError, ValueError, IndexError, AssertionError):
        return True
    except Exception:
        pass
    return False


def calls(make):
    """Each function that NumPy has, with the fewest such arguments that NumPy takes."""
    skipped = ("save", "load", "show", "set", "gen", "from", "print", "info", "test")
    for name in sorted(public(numpy)):
        function = getattr(numpy, name)
        if callable(function) and not isinstance(function, type) and not name.startswith(skipped):
            tries = ([make() for _ in range(count)] for count in (1, 2, 3))
            if args := next((args for args in tries if not refuses(function, args)), None):
                yield name, args


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", [lambda: [1, 2], lambda: 2, lambda: numpy.array([1.0, 2.0])])
def test_what_cupy_refuses_is_refused(cupy, make):
    cases = [(name, args) for name, args in calls(make) if hasattr(cupy, name)]
    theirs = {name for name, args in cases if refuses(getattr(cupy, name), args)}
    with ds.testing.virtual_gpus(1), ds.device(0):
        module = Gpus("virtual").module
        ours = {name for name, args in cases if refuses(getattr(module, name), args)}
    assert len(theirs) > 50
    assert theirs - ours == set()
    if isinstance(make(), list):  # CuPy checks this one's list only once it has a kernel
        assert ours - theirs <= {"searchsorted"}


def test_testing_flat_and_refusals(computing_gpus):
    with ds.device(computing_gpus[1]) as device:
        array = xp.arange(4).reshape(2, 2)
        array.flat[1:3] = 9
        xp.testing.assert_allclose(array, [[0, 9], [9, 3]])
        assert ds.get_device_from_array(array.flat[3]) == device
        with pytest.raises(AssertionError):
            xp.testing.assert_array_equal(array, array + 1)
        with pytest.raises(TypeError):
            xp.sqrt([1, 2])
        assert not hasattr(xp.random.default_rng(), "normal")


def test_array_namespace(computing_gpus):
    array = ds.gpu(computing_gpus[1]).xp.ones(2)
    namespace = need("array_api_compat").array_namespace(array)
    with array.device:  # its wrapper for CuPy passes over `device=`
        assert namespace.zeros(2, device=array.device).device.id == computing_gpus[1]


def test_virtual_gpus_run_out_of_memory():
    with ds.testing.virtual_gpus(2, memory=1000), ds.device(0):
        held = xp.zeros(100)
        view = held[1:]
        attempts = [
            functools.partial(xp.add, held, 1),
            held.copy,
            functools.partial(xp.ones, 10**12),
        ]
        for attempt in (*attempts, lambda: ds.to_gpu([numpy.ones(20), numpy.ones(20)])):
            with pytest.raises(MemoryError, match=r"cuda:0 \(virtual\)"):
                attempt()
        assert ds.to_gpu(held, 1).device.id == 1
        del attempts, held
        assert (ds.memory_info(0), ds.device_info(0).total_memory) == ((200, 1000), 1000)
        del view
        xp.get_default_memory_pool().free_all_blocks()
        assert xp.zeros(125).nbytes == 1000
    for bad in (-1, "1GB", [1]):
        with (
            pytest.raises((TypeError, ValueError), match="memory"),
            ds.testing.virtual_gpus(2, bad),
        ):
            pass
