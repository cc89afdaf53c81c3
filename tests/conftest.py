"""One process has either simulated GPUs or, under `-m gpu`, the real ones."""

import os
import re

import pytest
from hypothesis import HealthCheck, settings

import devicestack as ds
import support
from devicestack import _pytest_plugin
from devicestack._core import stack
from support import waits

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
    try:
        ds.check_cuda_available()
    except ds.DeviceUnavailableError as error:
        raise pytest.UsageError(f"-m gpu needs a GPU. {error}") from None
    if name := os.environ.get("TESTS_REMOVE"):
        waits.remove(name)


def pytest_collection_modifyitems(config, items):
    if not wants_real_gpus(config):
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a real GPU: run pytest -m gpu"))


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch):
    for name in support.SETTINGS:
        monkeypatch.delenv(name, raising=False)
    yield
    ds.set_default_device(None)
    stack.variable.set(stack.EMPTY)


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
    real.need_kernels()
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch's build for CUDA")
    return torch


REAL = pytest.param("real", marks=pytest.mark.gpu)


@pytest.fixture(params=["virtual", "simulated", REAL])
def gpus(request):
    """The behaviour suite runs on each of these."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["virtual", REAL])
def computing_gpus(request):
    """GPUs that can run kernels."""
    found = request.getfixturevalue(request.param)
    found.need_kernels()
    return found


@pytest.fixture(params=["simulated", REAL])
def cupy_gpus(request):
    """GPUs with CuPy's streams and pools."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["asyncio", "uvloop"])
def run(request):
    """Runs a coroutine on a new loop of each kind."""
    return support.runner(request.param)
