"""What a user's type checker sees. An ignore that is not needed fails too."""

import pytest

from support import ROOT, need

SAMPLE = """
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, assert_type

import numpy

import devicestack as ds


@dataclass
class Layer:
    weight: Any


@ds.device("cuda:1", stream="new")
def numbers(count: int) -> Iterator[int]:
    yield count


@ds.numpy_fallback
def name(x: Any, *, digits: int) -> str:
    return ""


async def build(device: ds.DeviceLike = None) -> None:
    scope: ds.Scope = ds.device(device)
    with scope as found, found as again:
        assert_type(again, ds.Device)
        await found.wait()


for spec in (1, "cpu", None, ds.gpu(1), ds.DeviceSpec(), numpy.int64(1)):
    ds.device(spec)
assert_type(numbers(1), Iterator[int])
assert_type(ds.bind(name)(1, digits=2), str)
assert_type(ds.to_gpu(Layer(1)), Layer)
assert_type(ds.to_device({"a": Layer(1)}, 0), dict[str, Layer])
assert_type(ds.to_gpu(numpy.ones(1)), Any)
assert_type(ds.replicate(Layer(1), "0,1"), list[Layer])
assert_type(next(iter(ds.DeviceLoader[Layer]([]))), Layer)
untyped = ds.DeviceLoader([1])
assert_type(next(iter(untyped)), Any)

ds.device(1.5)  # type: ignore[arg-type]
ds.device(1, stream="old")  # type: ignore[arg-type]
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
