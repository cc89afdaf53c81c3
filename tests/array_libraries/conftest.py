"""The tests that take `library` run on PyTorch here, and on JAX in a process of their own.

JAX starts threads that never end, and fixes its devices once. `test_jax.py` starts that process.
"""

import os
from types import SimpleNamespace

import numpy
import pytest

import devicestack as ds
from support import need

IN_JAX_PROCESS = bool(os.environ.get("TESTS_JAX"))
collect_ignore = ["test_jax.py"] if IN_JAX_PROCESS else []


def pytest_collect_file(file_path, parent):
    if IN_JAX_PROCESS and file_path.name == "jax_cases.py":
        return pytest.Module.from_parent(parent, path=file_path)


@pytest.fixture
def torch():
    """PyTorch, on four virtual GPUs."""
    module = need("torch")
    module.manual_seed(0)
    with ds.testing.virtual_gpus(4, libraries=["torch"]):
        yield module


@pytest.fixture
def jax():
    """JAX, on four virtual GPUs."""
    module = need("jax")
    with ds.testing.virtual_gpus(4, libraries=["jax"]):
        yield module


@pytest.fixture
def torch_on_four_gpus(real, torch_cuda):
    real.need(4)
    return torch_cuda


TORCHES = ["torch", pytest.param("torch_on_four_gpus", marks=pytest.mark.gpu)]


@pytest.fixture(params=["jax"] if IN_JAX_PROCESS else TORCHES)
def library(request):
    """One view of both libraries. `landed` and `place` ask the library itself, and not us."""
    module = request.getfixturevalue(request.param)
    if request.param != "jax":

        def place(array):
            return array.device.index if array.is_cuda else -1

        return SimpleNamespace(
            name="torch",
            array_type=module.Tensor,
            array=lambda data: module.tensor(numpy.asarray(data), device="cpu"),
            bfloat16=lambda bits: module.tensor(bits).view(module.bfloat16),
            bits=lambda array: array.view(module.int16).tolist(),
            from_dlpack=module.from_dlpack,
            own_scope=lambda gpu: module.device("cuda", gpu),
            place=place,
            landed=lambda: place(module.ones(1)),
        )
    return SimpleNamespace(
        name="jax",
        array_type=module.Array,
        array=lambda data: module.device_put(numpy.asarray(data), module.devices("cpu")[0]),
        bfloat16=lambda bits: module.numpy.asarray(bits.view(module.numpy.bfloat16)),
        bits=lambda array: numpy.asarray(array).view("i2").tolist(),
        from_dlpack=module.numpy.from_dlpack,
        own_scope=lambda gpu: module.default_device(module.devices("gpu")[gpu]),
        place=lambda array: array.device.id - 1,
        landed=lambda: module.numpy.ones(1).device.id - 1,
    )
