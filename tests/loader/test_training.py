"""Samplers, saved states and `convert`."""

import itertools
import json
import random

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import devicestack as ds
from devicestack import DeviceLoader
from support import need


class Stream:
    def __iter__(self):
        return iter(range(11))


class Seeded:
    def __init__(self):
        self.set_epoch(0)

    def set_epoch(self, epoch):
        self.random = random.Random(epoch)

    def __iter__(self):
        return iter(self.random.choices(range(11), k=11))


def noisy(item):
    return item + ds.sample_rng().random()


KINDS = {
    "shuffled": lambda: {"source": range(11), "shuffle": True},
    "iterable": lambda: {"source": Stream(), "shuffle": True, "shuffle_buffer": 4},
    "sharded": lambda: {"source": range(22), "shuffle": True, "shard": (1, 2), "seed": 2**70},
    "sampled": lambda: {"source": range(11), "sampler": Seeded()},
}


def lists(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.parametrize("taken", [0, 1, 3, 4, None])
@pytest.mark.parametrize("kind", KINDS)
def test_resuming_delivers_exactly_the_rest(kind, taken):
    def make(workers):
        return DeviceLoader(
            **KINDS[kind](), batch_size=3, transform=noisy, workers=workers, thread_safe=True
        )

    first = make(3)
    list(first)
    running = iter(first)
    list(itertools.islice(running, taken))
    state = json.loads(json.dumps(first.state_dict()))
    for workers in (0, 2):
        resumed = make(workers)
        resumed.load_state_dict(state)
        assert (resumed.seed, resumed.state_dict()) == (first.seed, state)
        resumed.set_epoch(resumed.epoch)  # as a training loop does
        found = [lists(resumed), lists(resumed)]
        if not workers:
            expected = [lists(first) if taken is None else lists(running), lists(first)]
        assert found == expected
    assert len(expected[0]) == 4 - (taken or 0)


@pytest.mark.parametrize(
    "change",
    [
        {"source": range(12)},
        {"batch_size": 2},
        {"shard": (0, 2)},
        {"shuffle": True},
        {"sampler": [1]},
    ],
    ids=str,
)
def test_state_of_another_loader_is_refused_and_changes_nothing(change):
    options = {"source": range(11), "batch_size": 3, "seed": 1}
    loader = DeviceLoader(**options)
    before = loader.state_dict()
    name = next(iter(change)).replace("source", "length")
    with pytest.raises(ValueError, match=f"with {name}="):
        loader.load_state_dict(DeviceLoader(**options | change | {"seed": 2}).state_dict())
    for bad in ({}, before | {"version": 3}, before | {"batch": 9}, before | {"epoch": "1"}):
        with pytest.raises(ValueError, match=r"lacks|version 3|start=9|damaged"):
            loader.load_state_dict(bad)
    assert loader.state_dict() == before


def test_state_is_that_of_the_epoch_that_delivered_last():
    first, second = (DeviceLoader(range(8), batch_size=2, shuffle=True, seed=0) for _ in "ab")
    running = iter(first)
    next(running), next(iter(first)), next(running)  # a peek in mid-epoch
    second.load_state_dict(first.state_dict())
    assert (first.epoch, lists(second)) == (0, lists(running))


def test_state_of_version_1_opens():
    stored = """{"version": 1, "seed": 0, "epoch": 1, "batch": 4, "checksum": null, "length": 23,
        "batch_size": 4, "shard": [0, 1], "uneven": null, "drop_last": false, "shuffle": true,
        "shuffle_buffer": null, "sampler": null}"""
    resumed, whole = (
        DeviceLoader(range(23), batch_size=4, shuffle=True, seed=n) for n in (None, 0)
    )
    resumed.load_state_dict(json.loads(stored))
    whole.set_epoch(1)
    assert lists(resumed) == lists(whole)[4:]


def test_resuming_in_an_order_that_cannot_be_the_same_warns():
    with pytest.warns(RuntimeWarning, match="new seed"):
        DeviceLoader(range(9), shuffle=True).set_epoch(0, start=1)
    first, second = (DeviceLoader(range(9), sampler=order) for order in ([0, 1, 2], [1, 0, 2]))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.warns(RuntimeWarning, match="other indices"):
        list(second)


@pytest.mark.parametrize("workers", [0, 2])
def test_samplers(workers):
    def load(source=None, **options):
        return DeviceLoader(
            numpy.arange(5) * 10 if source is None else source,
            workers=workers,
            thread_safe=True,
            **options,
        )

    loader = load(sampler=numpy.array([4, 4, -5]), batch_size=2)
    assert (len(loader), lists(loader)) == (2, [[40, 40], [0]])
    assert lists(load({"a": 1, "b": 2}, batch_sampler=[("b", "a")], transform=noisy))[0][0] >= 2
    assert (
        lists(itertools.islice(load(sampler=itertools.cycle([1]), batch_size=1), 2)) == [[10]] * 2
    )
    for bad, kind in ((5, IndexError), (1.0, TypeError), (True, TypeError)):
        seen = []
        with pytest.raises(kind, match="sampler gave"):
            seen.extend(load(sampler=[0, bad], batch_size=1))
        assert lists(seen) == [[0]]
    seen, loader = [], load(sampler=(10 // n for n in (5, 0)))
    with pytest.raises(ZeroDivisionError):
        seen.extend(loader)
    with pytest.raises(RuntimeError, match="used up"):
        list(loader)
    assert seen == [20]


@pytest.mark.parametrize(
    "options",
    [
        *({"sampler": [0], name: value} for name, value in [("shuffle", True), ("shard", (0, 2))]),
        *({"batch_sampler": [[0]], name: 1} for name in ("batch_size", "drop_last", "sampler")),
    ],
    ids=str,
)
def test_what_does_not_combine_is_refused_with_the_reason(options):
    with pytest.raises(ValueError, match=r"does not combine with \w+: \w+"):
        DeviceLoader([1], **options)


def test_convert_gets_each_array_of_numbers_on_its_device(gpus):
    item = {"x": numpy.ones(2), "names": numpy.array(["a"]), "n": 1}
    for device in (-1, gpus[1]):
        (batch,) = DeviceLoader([item], device=device, convert=ds.get_device_from_array)
        assert (batch["x"].id, batch["names"].tolist(), batch["n"]) == (device, ["a"], 1)


def test_pytorch_tensors_share_the_batchs_memory():
    torch, array = need("torch"), numpy.arange(4.0)
    shared, backwards = DeviceLoader([array, array[::-1]], convert=torch.from_dlpack)
    assert (shared.data_ptr(), backwards.tolist()) == (array.ctypes.data, [3, 2, 1, 0])


@settings(max_examples=100)
@given(st.lists(st.integers(0, 9), max_size=30), st.integers(1, 7), st.booleans(), st.data())
def test_same_batches_as_pytorchs_dataloader(indices, size, drop_last, data):
    torch = need("torch")
    tools, draw = torch.utils.data, lambda *each: data.draw(st.sampled_from(each))
    pairs = tools.TensorDataset(torch.arange(20.0).reshape(10, 2), torch.arange(10))
    source = draw(
        pairs, tools.Subset(pairs, range(9, -1, -1)), [(numpy.ones(2) * n, n) for n in range(10)]
    )
    options = draw(
        {"sampler": indices, "batch_size": size, "drop_last": drop_last},
        {"batch_sampler": tools.BatchSampler(indices, size, drop_last)},
    )
    collate = draw(None, tools.default_collate, lambda items: tools.default_collate(items[::-1]))
    theirs = tools.DataLoader(source, collate_fn=collate, **options)
    ours = DeviceLoader(
        source,
        collate=collate,
        workers=draw(0, 3),
        thread_safe=True,
        convert=torch.from_dlpack,
        **options,
    )
    assert len(ours) == len(theirs)
    torch.testing.assert_close(list(ours), list(theirs), rtol=0, atol=0)
