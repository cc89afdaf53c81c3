"""What a user's type checker sees. An ignore that is not needed fails too."""

import pytest

from support import ROOT, need

SAMPLE = """
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, assert_type

import numpy
from numpy.typing import NDArray

import devicestack as ds
from devicestack import xp


@dataclass
class Layer:
    weight: Any


class Tensor:
    shape: tuple[int, ...]
    dtype: object


@ds.device("cuda:1", stream="new")
def numbers(count: int) -> Iterator[int]:
    yield count


@ds.numpy_fallback
def name(x: Any, *, digits: int) -> str:
    return ""


@ds.cache_per_device
def label(size: int) -> str:
    return ""


async def build(device: ds.DeviceLike = None) -> None:
    scope: ds.Scope = ds.device(device)
    with scope as found, found as again:
        assert_type(again, ds.Device)
        await found.wait()
    assert_type(await ds.to_cpu_async({"a": Layer(1)}), dict[str, Layer])


for spec in (1, "cpu", None, ds.gpu(1), ds.DeviceSpec(), numpy.int64(1)):
    ds.device(spec)
assert_type(numbers(1), Iterator[int])
assert_type(ds.bind(name)(1, digits=2), str)
assert_type(ds.to_gpu(Layer(1)), Layer)
assert_type(ds.to_device({"a": Layer(1)}, 0), dict[str, Layer])
assert_type(ds.to_gpu(numpy.ones(1)), Any)
assert_type(ds.to_gpu(Tensor()), Tensor)
assert_type(ds.to_cpu((Tensor(), 1)), tuple[Tensor, int])
host: NDArray[numpy.int8] = numpy.ones(1, numpy.int8)
assert_type(ds.to_cpu(host), NDArray[numpy.int8])
assert_type(ds.split_and_load(Layer(1), "0,1"), list[Layer])
assert_type(ds.gather([{"a": Tensor()}]), dict[str, Tensor])
assert_type(xp.zeros(3, xp.float32, device=1), NDArray[numpy.float32])
assert_type(xp.asarray([1], device="cuda:1"), NDArray[Any])
assert_type(ds.xp.random.default_rng(), numpy.random.Generator)
assert_type(ds.replicate(Layer(1), "0,1"), list[Layer])
assert_type(next(iter(ds.DeviceLoader[Layer]([]))), Layer)
assert_type(label(1), str)
label.cache_clear()
assert_type(ds.claim_gpu("0-3"), ds.Device)
assert_type(xp.scipy.ndimage.zoom(host, 2), Any)
untyped = ds.DeviceLoader([1])
assert_type(next(iter(untyped)), Any)

ds.device(1.5)  # type: ignore[arg-type]
ds.device(1, stream="old")  # type: ignore[arg-type]
xp.zerros(3)  # type: ignore[attr-defined]
ds.xp.linalg.nrom(host)  # type: ignore[attr-defined]
xp.zeros(1.5)  # type: ignore[call-overload]
numbers("one")  # type: ignore[arg-type]
name(1)  # type: ignore[call-arg]
"""


@pytest.mark.timeout(600)
def test_user_code_with_mypy(tmp_path, monkeypatch):
    need("mypy")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MYPYPATH", str(ROOT / "src"))
    report, _, status = need("mypy.api").run(["--strict", "--follow-imports=silent", "-c", SAMPLE])
    assert status == 0, report
