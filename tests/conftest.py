"""One process has either simulated GPUs or, under `-m gpu`, the real ones."""

import importlib.util
import os
import re
import subprocess

import pytest
from hypothesis import HealthCheck, settings

import devicestack as ds
import support
from devicestack import _pytest_plugin
from devicestack._core import stack
from support import missing, patches, waits

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(pluginmanager):
    if not pluginmanager.has_plugin("devicestack"):  # running from a checkout, not installed
        pluginmanager.register(_pytest_plugin, "devicestack")
    pluginmanager.import_plugin("pytester")


def wants_real_gpus(config):
    return bool(re.search(r"(?<!not )\bgpu\b", config.option.markexpr))


def pytest_configure(config):
    if not wants_real_gpus(config):
        if support.why_no_simulator() is None:
            support.simulate()
        return
    support.rehearse()
    if importlib.util.find_spec("torch") and (torch := support.need("torch")).cuda.is_available():
        torch.cuda.init()
    try:
        ds.get_device_from_id(0)
    except ds.DeviceUnavailableError as error:
        raise pytest.UsageError(f"-m gpu needs a GPU. {error}") from None
    if name := os.environ.get("TESTS_REMOVE"):
        waits.remove(name)


def pytest_collection_modifyitems(config, items):
    if os.environ.get("TESTS_WITHOUT_CUPY"):  # the plugin would skip them all, for want of `steer`
        config.stash[_pytest_plugin._owns_gpu_marker] = False
    if not wants_real_gpus(config):
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a real GPU: run pytest -m gpu"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except Exception as error:
        if (reason := missing.reason_to_skip(error)) is not None:
            pytest.skip(reason)
        raise


pytest_runtest_setup = pytest_runtest_call


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch):
    for name in support.SETTINGS:
        monkeypatch.delenv(name, raising=False)
    yield
    ds.set_default_device(None)
    stack.variable.set(stack.EMPTY)
    patches.remove()


@pytest.fixture
def virtual():
    with ds.testing.virtual_gpus(4):
        yield support.Gpus("virtual")


@pytest.fixture
def simulated():
    """Real CuPy over 4 simulated GPUs."""
    support.need_simulator()
    if support.machine is None:
        pytest.skip("this process runs on real GPUs")
    yield from support.cupy_gpus("simulated")


@pytest.fixture
def real():
    yield from support.cupy_gpus("simulated" if support.rehearsed_gpus() else "real")


@pytest.fixture
def torch_cuda(real):
    """PyTorch's build for CUDA."""
    if real.torch is None:
        support.gpus.skip_or_fail("needs PyTorch's build for CUDA", "torch_cuda")
    return real.torch


REAL = pytest.param("real", marks=pytest.mark.gpu)


@pytest.fixture(params=["virtual", "simulated", REAL])
def gpus(request):
    """The behaviour suite runs on each of these."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["virtual", REAL])
def computing_gpus(request):
    """GPUs that can run kernels."""
    found = request.getfixturevalue(request.param)
    found.need_cupy()
    found.need_kernels()
    return found


@pytest.fixture(params=["simulated", REAL])
def cupy_gpus(request):
    """GPUs with CuPy's streams and pools."""
    found = request.getfixturevalue(request.param)
    found.need_cupy()
    return found


@pytest.fixture(params=["asyncio", "uvloop"])
def run(request):
    """Runs a coroutine on a new loop of each kind."""
    return support.runner(request.param)


@pytest.fixture(scope="session")
def nvml_folder(tmp_path_factory):
    support.need_simulator()
    folder = tmp_path_factory.mktemp("nvml")
    source = support.ROOT / "tests/support/nvml.c"
    subprocess.run(
        ["cc", "-shared", "-fPIC", source, "-o", folder / "libnvidia-ml.so.1"], check=True
    )
    return folder


@pytest.fixture
def with_nvml(nvml_folder):
    """Like `support.python`, where NVML lists `listed` GPUs and CUDA has `gpus`."""

    def run(script, listed=8, gpus=8, **variables):
        path = os.pathsep.join(filter(None, [str(nvml_folder), os.environ.get("LD_LIBRARY_PATH")]))
        variables = {"LD_LIBRARY_PATH": path, "CUDA_VISIBLE_DEVICES": None, **variables}
        simulate = None if gpus is None else f"{gpus}, hide_nvml=False"
        return support.python(script, gpus=simulate, NVML_GPUS=listed, **variables)

    return run
