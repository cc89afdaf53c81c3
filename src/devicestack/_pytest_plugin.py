"""The pytest plugin. Until a test asks for a GPU, it imports neither NumPy nor CuPy."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Generator, Iterator
from typing import Any

import pytest

import devicestack

from . import _backends
from ._checks import as_integer
from .testing._helpers import why_fewer_than
from .testing._state import Checkpoint

_MARKERS = (
    "gpu(n=1): skip unless n GPUs are usable; with --require-gpus, fail instead",
    "no_gpu: skip where a GPU is usable",
)
_owns_gpu_marker = pytest.StashKey[bool]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("devicestack")
    group.addoption(
        "--require-gpus", action="store_true", help="fail a test that lacks GPUs, not skip it"
    )
    group.addoption("--virtual-gpus", type=int, metavar="N", help="run on N virtual GPUs")
    group.addoption(
        "--virtual-libraries", metavar="NAMES", help="put torch, jax or torch,jax on them too"
    )
    group.addoption(
        "--gpu-per-worker", action="store_true", help="give each xdist worker a default GPU"
    )


def pytest_configure(config: pytest.Config) -> None:
    options = config.option
    if options.virtual_gpus is not None and options.virtual_gpus < 0:
        raise pytest.UsageError(f"--virtual-gpus must be 0 or more, not {options.virtual_gpus}")
    if options.virtual_libraries is not None and options.virtual_gpus is None:
        raise pytest.UsageError("--virtual-libraries needs --virtual-gpus N as well")
    # A project that declares a `gpu` marker of its own may mean PyTorch's GPUs, or anything.
    declared = {line.split(":")[0].split("(")[0].strip() for line in config.getini("markers")}
    asked = options.require_gpus or options.gpu_per_worker or options.virtual_gpus is not None
    config.stash[_owns_gpu_marker] = asked or "gpu" not in declared
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)

    cleanup = contextlib.ExitStack()
    config.add_cleanup(cleanup.close)
    if options.virtual_gpus is not None:
        gpus = devicestack.testing.virtual_gpus(
            options.virtual_gpus, None, options.virtual_libraries
        )
        try:
            cleanup.enter_context(gpus)
        except (ValueError, ImportError, devicestack.DeviceError) as error:
            raise pytest.UsageError(f"--virtual-libraries: {error}") from None
    is_worker = hasattr(config, "workerinput")
    distributes = getattr(options, "dist", "no") != "no" and not is_worker
    if options.gpu_per_worker and not distributes and (count := devicestack.num_gpus()):
        worker = os.environ.get("PYTEST_XDIST_WORKER", "gw0") if is_worker else "gw0"
        number = "".join(filter(str.isdigit, worker))
        devicestack.set_default_device(int(number or 0) % count)
        cleanup.callback(devicestack.set_default_device, None)


def pytest_report_header(config: pytest.Config) -> str | None:
    count = config.option.virtual_gpus
    return None if count is None else f"devicestack: {count} virtual GPUs, no real ones"


def _need_gpus(config: pytest.Config, count: int) -> None:
    if (reason := why_fewer_than(count)) is not None:
        if config.option.require_gpus:
            pytest.fail(f"--require-gpus: this test {reason}", pytrace=False)
        raise pytest.skip.Exception(reason, _use_item_location=True)


def _count_of(marker: pytest.Mark) -> int:
    values = [*marker.args, *marker.kwargs.values()] or [1]
    count = as_integer(values[0])
    if count is None or count < 1 or len(values) > 1 or set(marker.kwargs) - {"n"}:
        pytest.fail(f"@pytest.mark.gpu takes one count of 1 or more, not {values}", pytrace=False)
    return count


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.config.stash[_owns_gpu_marker]:
        if counts := [_count_of(marker) for marker in item.iter_markers("gpu")]:
            _need_gpus(item.config, max(counts))
    if item.get_closest_marker("no_gpu") and devicestack.is_available():
        raise pytest.skip.Exception("needs a machine with no GPU", _use_item_location=True)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "each_device" not in metafunc.fixturenames:
        return
    definitions = metafunc._arg2fixturedefs.get("each_device", ())
    if definitions and definitions[-1].func.__module__ != __name__:
        return  # the project has a fixture of that name

    # With no GPU, one skipped case shows that the GPU went untested.
    gpus = range(max(devicestack.num_gpus(), 1))
    cases = [pytest.param(i, id=_backends.label(i).replace(" ", "")) for i in (-1, *gpus)]
    metafunc.parametrize("each_device", cases, indirect=True)

    # Fixtures are set up in this list's order. The test's other ones must run inside the scope,
    # and those that several tests share must not.
    names = metafunc.fixturenames
    scopes = [getattr(metafunc._arg2fixturedefs.get(n, [None])[-1], "scope", None) for n in names]
    names.insert(scopes.index("function"), names.pop(names.index("each_device")))


@pytest.fixture
def each_device(request: pytest.FixtureRequest) -> Iterator[devicestack.Device]:
    """Run the test once on the CPU and once on each GPU, inside that device's scope."""
    if request.param >= 0:
        _need_gpus(request.config, request.param + 1)
    with devicestack.device(request.param) as device:
        yield device


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(request: pytest.FixtureRequest) -> Generator[None, Any, Any]:
    """A default that a fixture sets ends with that fixture."""
    before, changed = Checkpoint(), False
    # Added first, so it runs after the fixture's own teardown.
    request.addfinalizer(lambda: before.restore_defaults() if changed else None)
    try:
        return (yield)
    finally:
        changed = before.defaults_changed()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, Any]:
    before = Checkpoint()
    try:
        result = yield
    finally:
        leaked = before.close_scopes()
        before.restore_defaults()
    if leaked:
        pytest.fail(
            f"This test left a device scope open: {leaked}. Look for __enter__ without __exit__,"
            " or a generator that is suspended inside `with device(...)`.",
            pytrace=False,
        )
    return result
