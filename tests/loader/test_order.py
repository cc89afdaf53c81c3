import collections
import itertools

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import devicestack as ds
from devicestack import DeviceLoader
from support import need


class Stream:
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(range(self.length))


class Recording:
    def __init__(self, length):
        self.length, self.loaded = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.loaded.append(index)
        return index


def lists(loader):
    return [batch.tolist() for batch in loader]


@settings(max_examples=300)
@given(
    st.sampled_from([range, Stream, numpy.arange]),
    st.integers(0, 40),
    st.integers(1, 5),
    st.integers(1, 4),
    st.integers(0, 12),
    st.fixed_dictionaries(
        {
            "batch_size": st.integers(1, 7),
            "shuffle": st.booleans(),
            "uneven": st.sampled_from(["keep", "pad", "drop"]),
            "drop_last": st.booleans(),
            "shuffle_buffer": st.integers(1, 9),
            "prefetch": st.integers(1, 3),
        }
    ),
)
def test_each_item_arrives_as_often_as_promised(kind, length, shards, workers, start, options):
    def make(index, workers, **changes):
        shard = (index, shards)
        return DeviceLoader(
            kind(length),
            seed=3,
            shard=shard,
            workers=workers,
            thread_safe=True,
            **options | changes,
        )

    whole = []
    for index in range(shards):
        expected = lists(make(index, 0))
        loader = make(index, workers)
        assert lists(loader) == expected
        assert kind is Stream or len(loader) == len(expected)
        loader.set_epoch(0, start=min(start, len(expected)))
        assert lists(loader) == expected[start:]
        batches = lists(make(index, 0, drop_last=False))
        assert all(len(batch) == options["batch_size"] for batch in batches[:-1])
        full = [batch for batch in batches if len(batch) == options["batch_size"]]
        assert expected == (full if options["drop_last"] else batches)
        whole.append([*itertools.chain(*batches)])

    seen, sizes = collections.Counter(itertools.chain(*whole)), set(map(len, whole))
    if options["uneven"] == "keep":
        assert seen == collections.Counter(range(length))
        assert max(sizes) - min(sizes) <= 1
    elif options["uneven"] == "pad":
        assert (set(seen), sizes) == (set(range(length)), {-(-length // shards)})
    else:
        assert (set(seen.values()) - {1}, sizes) == (set(), {length // shards})


@pytest.mark.parametrize("kind", [range, Stream])
def test_random_transforms_depend_on_seed_and_epoch_not_on_workers(kind):
    def noise(item):
        return item, ds.sample_rng().random(), ds.sample_rng().random()

    def epochs(workers, seed=1):
        loader = DeviceLoader(
            kind(20), transform=noise, workers=workers, seed=seed, shuffle=True, thread_safe=True
        )
        return list(loader), list(loader)

    first, second = epochs(1)
    assert epochs(8) == epochs(0) == (first, second) != epochs(1, seed=2)
    assert [item for item, *_ in first] != [item for item, *_ in second]
    assert len({draw for _, *draws in first + second for draw in draws}) == 80
    assert ds.sample_rng().random() != ds.sample_rng().random()  # outside a loader


def test_epoch_is_taken_at_the_first_next():
    loader = DeviceLoader(range(4))
    iter(loader), iter(loader)
    epochs = [{loader.epoch for _ in need("tqdm").tqdm(loader, disable=True)} for _ in range(2)]
    loader.set_epoch(7)
    assert (epochs, loader.epoch, {loader.epoch for _ in loader}) == ([{0}, {1}], 7, {7})


def test_resuming_loads_no_skipped_item_and_only_once():
    source = Recording(10)
    loader = DeviceLoader(source, batch_size=3)
    loader.set_epoch(1, start=2)
    assert (lists(loader), sorted(source.loaded)) == ([[6, 7, 8], [9]], [6, 7, 8, 9])
    assert (len(lists(loader)), loader.epoch) == (4, 2)
    with pytest.raises(ValueError, match="start=5"):
        loader.set_epoch(0, start=5)
    loader = DeviceLoader(Stream(3))
    loader.set_epoch(0, start=5)
    with pytest.raises(ValueError, match="start=5"):
        list(loader)


def test_shuffled_shards_must_stay_in_step():
    loader = DeviceLoader(range(10), shuffle=True, seed=0, shard=(0, 2))
    assert len(list(itertools.islice(loader, 5))) == 5  # all of it, without the StopIteration
    next(iter(loader))
    with pytest.raises(RuntimeError, match="set_epoch"):
        next(iter(loader))
    loader.set_epoch(2)
    assert len(list(loader)) == 5


@pytest.mark.parametrize("taken", [1, None])
@pytest.mark.parametrize("make", [lambda: (n for n in range(9)), lambda: map(int, range(9))])
def test_used_up_iterator_is_an_error(make, taken):
    loader = DeviceLoader(make())
    assert next(iter(list(itertools.islice(loader, taken)))) == 0
    with pytest.raises(RuntimeError, match="used up"):
        list(loader)


def test_iterable_that_hides_a_used_up_generator():
    inner = iter(range(3))
    loader = DeviceLoader(type("Wrapper", (), {"__iter__": lambda self: inner})())
    assert list(loader) == [0, 1, 2]
    with pytest.raises(RuntimeError, match="used up"):
        list(loader)
    with pytest.raises(TypeError, match="no length"):
        len(loader)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"batch_size": 2.0},
        {"workers": -1},
        {"workers": True},
        {"prefetch": 0},
        {"transform": 1},
        {"collate": "stack"},
        {"shuffle": "no"},
        {"seed": -1},
        {"shard": (2, 2)},
        {"shard": "all"},
        {"shard": 1},
        {"uneven": "fill"},
        {"drop_last": True},
        {"shuffle_buffer": 0},
        {"timeout": 0},
        {"timeout": float("nan")},
        {"arrays": "numpy"},
        {"thread_safe": "no"},
        {"isolate_random": None},
        {"on_error": "ignore"},
        {"processes": "threads"},
        {"processes": 4},
        {"device": 1.5},
        {"devices": []},
        {"devices": ["cpu"], "device": "cpu"},
        {"seed": None, "shuffle": True, "shard": (0, 2)},
        *({"source": each} for each in (3, "data.npy", {"x": [1]}, numpy.array(1), Stream)),
    ],
    ids=lambda options: next(iter(options)),
)
def test_bad_argument_is_refused_by_name(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        DeviceLoader(**{"source": [1], **options})
