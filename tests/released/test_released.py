"""What a release offered and stored still works. Each JSON file was written by that release."""

import functools
import inspect
import json
import pickle
import pickletools
from pathlib import Path

import numpy
import pytest

import devicestack as ds

RELEASE = json.loads(Path(__file__).with_name("0.1.0.json").read_text())


@pytest.mark.parametrize(("name", "old"), RELEASE["signatures"].items())
def test_names_and_signatures(name, old):
    found = functools.reduce(getattr, name.split("."), ds)
    if old is None:
        return
    new = inspect.signature(found).parameters
    positional = [each for each, kind, _ in old if kind != "KEYWORD_ONLY"]
    assert list(new)[: len(positional)] == positional
    for each, kind, default in old:
        assert new[each].kind.name == kind
        assert default is None or repr(new[each].default) == default
    added = set(new) - {each for each, *_ in old}
    assert all(new[each].default is not inspect.Parameter.empty for each in added)


def behaviour(value):
    """What a user can see of a stored value."""
    if isinstance(value, Exception):
        return type(value), value.args
    if hasattr(value, "__enter__"):
        with ds.device(1), ds.device("cpu"), value as chosen:
            return chosen, ds.device_stack(), ds.current_gpu()
    if inspect.isfunction(wrapped := getattr(value, "__wrapped__", None)):
        return value() if wrapped is ds.device_stack else wrapped
    return repr(value) if repr(value).startswith("<xp") else getattr(value, "__qualname__", value)


@pytest.mark.parametrize(("source", "stored"), RELEASE["pickles"].items(), ids=RELEASE["pickles"])
def test_pickles(virtual, source, stored):
    value = eval(source, {name: getattr(ds, name) for name in ds.__all__})
    assert behaviour(pickle.loads(stored.encode("latin1"))) == behaviour(value)
    today = pickle.dumps(value, 0)
    assert behaviour(pickle.loads(today)) == behaviour(value)
    modules = [name for code, name, _ in pickletools.genops(today) if code.name == "GLOBAL"]
    assert not [name for name in modules if name.startswith("devicestack.")]


class Stream:
    def __iter__(self):
        return iter(range(23))


@pytest.mark.parametrize("case", RELEASE["orders"])
def test_seeded_order(case):
    source = {"range": range(23), "array": numpy.arange(23), "iterable": Stream()}[case["source"]]
    loader = ds.DeviceLoader(source, batch_size=4, shuffle=True, **case["options"])
    assert [[batch.tolist() for batch in loader] for _ in range(2)] == case["epochs"]


def test_seeded_draws():
    def draw(_):
        return int(ds.sample_rng().integers(10**9))

    loader = ds.DeviceLoader(range(3), transform=draw, seed=5)
    assert [list(loader), list(loader)] == RELEASE["draws"]
