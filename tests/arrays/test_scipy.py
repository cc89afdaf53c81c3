"""`xp.scipy`, beside SciPy's own results."""

import ast
import importlib.util
import pickle
from pathlib import Path

import numpy
import pytest
from numpy.testing import assert_allclose

import devicestack as ds
from devicestack import xp
from devicestack._backends.virtual.scipy_names import HAS
from support import in_thread, need, python

IMAGE = numpy.random.default_rng(0).random((8, 8))
SPD = IMAGE @ IMAGE.T + 8 * numpy.eye(8)


@pytest.fixture
def scipy():
    return need("scipy")


def solve_with_operator(sp, x):
    operator = sp.sparse.linalg.LinearOperator((8, 8), matvec=lambda v: x @ v, dtype=x.dtype)
    return sp.sparse.linalg.cg(operator, x[0], maxiter=50, atol=1e-12)[0].round(3)


PROGRAMS = {
    "fft": lambda sp, x: sp.fft.rfft2(x),
    "ndimage": lambda sp, x: sp.ndimage.gaussian_filter(x, 1.0, mode="wrap"),
    "ufunc": lambda sp, x: sp.special.erf(x),
    "pair": lambda sp, x: sp.linalg.lu_solve(sp.linalg.lu_factor(x), x[0]),
    "sparse": lambda sp, x: (sp.sparse.csr_matrix(x) + 2 * sp.sparse.eye(8, format="csr")) @ x[0],
    "callback": solve_with_operator,
}
# CuPy takes many seconds to import and compile these.
VIRTUAL_PROGRAMS = {
    "subpackage": lambda sp, x: sp.signal.windows.hann(8) * x,
    "dictionary": lambda sp, x: sp.signal.find_peaks(x[0], height=0)[1]["peak_heights"],
    "object": lambda sp, x: sp.interpolate.CubicSpline(x[0].cumsum(), x[1]).derivative()(x[2]),
    "class method": lambda sp, x: sp.interpolate.BSpline.basis_element(x[0].cumsum())(x[0]),
    "function": lambda sp, x: sp.sparse.linalg.factorized(sp.sparse.csc_matrix(x))(x[0]),
    "attribute": lambda sp, x: sp.sparse.linalg.splu(sp.sparse.csc_matrix(x)).L.toarray(),
    "kron": lambda sp, x: x[0] @ sp.sparse.kron(sp.sparse.eye(2), sp.sparse.csr_matrix(x[:4, :4])),
}


def check(program, scipy, gpu):
    expected = program(scipy, SPD)
    assert_allclose(program(xp.scipy, SPD), expected)
    with ds.device(gpu):
        found = program(xp.scipy, ds.to_gpu(SPD))
    assert found.device.id == gpu
    assert_allclose(ds.to_cpu(found), expected, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("name", PROGRAMS)
def test_results_are_scipys(computing_gpus, scipy, name):
    check(PROGRAMS[name], scipy, computing_gpus[1])


@pytest.mark.parametrize("name", VIRTUAL_PROGRAMS)
def test_virtual_results_are_scipys(virtual, scipy, name):
    check(VIRTUAL_PROGRAMS[name], scipy, 1)


def test_functions_and_classes_choose_at_the_call(virtual, scipy):
    eye, csr = xp.scipy.sparse.eye, xp.scipy.sparse.csr_matrix
    with ds.device(2):
        made = [
            eye(2),
            csr((2, 2)),
            in_thread(lambda: ds.gpu(1).xp.scipy.sparse.csr_matrix((2, 2))),
        ]
        assert [isinstance(each, csr) for each in made] == [False, True, True]
        assert isinstance(made[0], xp.scipy.sparse.spmatrix)
        assert type(ds.cpu().xp.scipy.sparse.csr_matrix((2, 2))) is scipy.sparse.csr_matrix
    assert [ds.get_device_from_array(each).id for each in made] == [2, 2, 1]
    assert isinstance(csr((2, 2)), scipy.sparse.csr_matrix)
    with pytest.raises(TypeError, match=r"Subclass scipy\.sparse\.csr_matrix or cupyx"):

        class Mine(csr):
            pass


def test_cupys_own_function_runs_on_the_gpu_that_is_named(simulated, scipy):
    function = ds.gpu(2).xp.scipy.ndimage.generic_laplace
    landed = []
    with ds.device(1):
        array = ds.to_gpu(IMAGE, 2)
        function(array[0], lambda *args, **options: landed.append(simulated.landed()))
    assert landed == [2]


def test_host_keeps_scipys_objects_and_errors(scipy):
    assert xp.scipy.stats.norm.cdf(0) == xp.scipy.stats.norm(0, 2).cdf(0) == 0.5
    assert xp.scipy.constants.pi == numpy.pi
    with pytest.raises(xp.scipy.linalg.LinAlgError):
        xp.scipy.linalg.inv(numpy.zeros((2, 2)))
    for name in (xp.scipy.fft, xp.scipy.ndimage.zoom, xp.scipy.sparse.csr_matrix):
        assert pickle.loads(pickle.dumps(name)) is name


def test_what_cupy_lacks_names_the_fallback(gpus, scipy):
    array = ds.to_gpu(IMAGE[0], gpus[1])
    with ds.device(gpus[1]) as device:
        for attempt in (
            lambda: xp.scipy.integrate.simpson(array),
            lambda: xp.scipy.ndimage.geometric_transform(array, abs),
            lambda: device.xp.scipy.optimize,
            lambda: xp.nanquantile(array, 0.5),
        ):
            with pytest.raises(AttributeError, match=r"CuPy has no .* numpy_fallback"):
                attempt()
        with pytest.raises(AttributeError) as misspelt:
            xp.scipy.ndimage.zom  # noqa: B018
        assert "numpy_fallback" not in str(misspelt.value)
        found = ds.numpy_fallback(xp.scipy.integrate.cumulative_trapezoid)(array)
    assert found.device.id == gpus[1]
    assert_allclose(ds.to_cpu(found), scipy.integrate.cumulative_trapezoid(IMAGE[0]))


def test_virtual_gpus_refuse_mistakes(virtual, scipy):
    here, there = ds.to_gpu(IMAGE, 1), ds.to_gpu(IMAGE, 2)
    with ds.device(1):
        with pytest.raises(ds.DeviceMismatchError):
            xp.scipy.ndimage.convolve(here, there)
        for wrong in (IMAGE, [1.0, 2.0]):
            for function in (xp.scipy.fft.fft, xp.scipy.special.erf):
                with pytest.raises(TypeError, match="Unsupported type"):
                    function(wrong)
        with pytest.raises(TypeError, match="to_gpu"):
            xp.scipy.sparse.linalg.cg(scipy.sparse.eye(8), here[0])
        operator = xp.scipy.sparse.linalg.LinearOperator((8, 8), lambda v: SPD[0], dtype=float)
        with pytest.raises(TypeError, match="host array"):
            operator @ here[0]


def defined_in(file, site):
    for node in ast.parse(file.read_text()).body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        for each in node.names if isinstance(node, ast.ImportFrom) else ():
            if each.name == "*":
                yield from defined_in(site / f"{node.module.replace('.', '/')}.py", site)
            else:
                yield each.asname or each.name


def test_virtual_gpus_have_the_names_that_both_have(simulated, scipy):
    """Some of CuPy's modules cannot be imported without cuBLAS, so this reads their source."""
    if simulated.module.__version__.split(".")[:2] != ["14", "3"]:
        pytest.skip("the table describes CuPy 14.3")
    root, shared = Path(importlib.util.find_spec("cupyx").origin).parent, {}
    for path in HAS:
        folder = root.joinpath(*path.split("."))
        file = folder / "__init__.py" if folder.is_dir() else folder.with_suffix(".py")
        names = set(defined_in(file, root.parent))
        module = importlib.import_module(path)
        public = {name for name in module.__all__ if f"{path}.{name}" not in HAS}
        shared[path] = (names & public) ^ (HAS[path] & public)
    assert shared == {path: set() for path in HAS}


def test_scipy_is_imported_on_use_and_is_optional():
    script = """
        import sys, pytest, devicestack as ds
        ds.to_cpu(ds.xp.ones(1))
        with pytest.raises(ModuleNotFoundError, match="pip install scipy"):
            ds.xp.scipy.fft
        with ds.device(1):
            print(ds.xp.scipy.fft.next_fast_len(13))
    """
    assert python(script, gpus=2, without=["scipy"]) == "14"
