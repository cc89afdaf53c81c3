"""What a release offered and stored still works. Each JSON file was written by that release."""

import functools
import inspect
import json
import pickle
import pickletools
from pathlib import Path

import pytest

import devicestack as ds
from support import released

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*deadlock")
FILES = sorted(Path(__file__).parent.glob("*.json"))
RELEASES = {path.stem: json.loads(path.read_text()) for path in FILES}


def samples(section):
    """Every release's, each as its key and its value."""
    for version, release in RELEASES.items():
        found = release.get(section, {})
        for key, value in found.items() if isinstance(found, dict) else enumerate(found):
            yield pytest.param(key, value, id=f"{version} {key}")


@pytest.mark.parametrize(("name", "old"), list(samples("signatures")))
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


@pytest.mark.parametrize(("source", "stored"), list(samples("pickles")))
def test_pickles(virtual, source, stored):
    value = released.value_of(source)
    assert behaviour(pickle.loads(stored.encode("latin1"))) == behaviour(value)
    today = pickle.dumps(value, 0)
    assert behaviour(pickle.loads(today)) == behaviour(value)
    modules = [name for code, name, _ in pickletools.genops(today) if code.name == "GLOBAL"]
    assert not [name for name in modules if name.startswith("devicestack.")]


@pytest.mark.parametrize(("number", "case"), list(samples("orders")))
def test_seeded_order(number, case):
    assert released.epochs(case["source"], case["options"]) == case["epochs"]


@pytest.mark.parametrize("version", RELEASES)
def test_seeded_draws(version):
    assert released.draws() == RELEASES[version]["draws"]


@pytest.mark.parametrize(("number", "sample"), list(samples("isolated draws")))
def test_draws_under_isolate_random(number, sample):
    assert released.global_draws(*sample["case"], "isolate_random") == sample["epochs"]


@pytest.mark.parametrize(("number", "sample"), list(samples("draws in processes")))
def test_draws_in_worker_processes(number, sample):
    assert released.global_draws(*sample["case"], "processes") == sample["epochs"]


@pytest.mark.parametrize(("arguments", "form"), list(samples("batches")))
def test_types_of_batches(virtual, arguments, form):
    assert released.form_of_batch(arguments) == form


@pytest.mark.parametrize(("number", "case"), list(samples("states")))
def test_state_saved_in_mid_epoch(number, case):
    loader = ds.DeviceLoader(released.source_of(case["source"]), **case["options"])
    loader.load_state_dict(case["state"])
    assert [released.listed(loader), released.listed(loader)] == [case["rest"], case["next epoch"]]
