"""Sources and samplers that have a `set_epoch` or a `state_dict` of their own."""

import copy
import dataclasses
import io
import itertools
import json
import pickle

import numpy
import pytest

from devicestack import DeviceLoader, LoaderWarning
from support import need


def lists(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.parametrize("look", [lambda loader: next(iter(loader)), list])
@pytest.mark.parametrize("batched", [False, True])
def test_a_look_by_one_rank_does_not_put_it_an_epoch_ahead(look, batched):
    tools = need("torch").utils.data
    samplers = [tools.DistributedSampler(range(12), 2, rank) for rank in (0, 1)]
    loaders = [
        DeviceLoader(range(12), batch_sampler=tools.BatchSampler(each, 2, False))
        if batched
        else DeviceLoader(range(12), sampler=each, batch_size=2)
        for each in samplers
    ]
    look(loaders[0])
    for epoch in range(3):
        for sampler in samplers:
            sampler.set_epoch(epoch)
        assert sorted(numpy.concatenate([*loaders[0], *loaders[1]])) == list(range(12))


def test_sharded_sampler_that_the_loader_sets_warns_after_a_look():
    sampler = need("torch").utils.data.DistributedSampler(range(12), 2, 0)
    loader = DeviceLoader(range(12), sampler=sampler)
    next(iter(loader))
    with pytest.warns(LoaderWarning, match="out of step"):
        list(loader)


class Hiding:
    """Nothing that it has is called `epoch`."""

    def __init__(self):
        self.set_epoch(0)

    def set_epoch(self, epoch):
        self.seed = [epoch]

    def __iter__(self):
        return iter(self.seed)


@dataclasses.dataclass(slots=True)
class Slotted:
    number: int = 0

    def set_epoch(self, epoch):
        self.number = epoch

    def __iter__(self):
        yield self.number


class Wrapping:
    def __init__(self):
        self.inner = Hiding()

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __iter__(self):
        return iter(self.inner)


@pytest.mark.parametrize("kind", [Hiding, Slotted, Wrapping])
@pytest.mark.parametrize("role", ["source", "sampler"])
def test_programs_set_epoch_is_never_overruled(kind, role):
    def make(each):
        return DeviceLoader(each) if role == "source" else DeviceLoader(range(99), sampler=each)

    loader = make(each := kind())
    assert [list(loader), list(loader)] == [[0], [1]]
    each.set_epoch(epoch=1)
    assert [list(loader), list(loader), list(make(each))] == [[1], [1], [1]]
    if kind is not Slotted:  # such an object is known only while a loader has it
        (early := kind()).set_epoch(5)
        assert list(make(early)) == [5]


@pytest.mark.parametrize("role", ["source", "sampler"])
def test_first_epoch_keeps_the_epoch_that_it_finds(role):
    class Fresh:  # no loader has seen this class, and nothing shows its epoch
        def set_epoch(self, epoch):
            self.order = [epoch] * 2

        def __iter__(self):
            return iter(self.order)

    def make():
        (each := Fresh()).set_epoch(5)
        return DeviceLoader(each) if role == "source" else DeviceLoader(range(99), sampler=each)

    first, resumed = make(), make()
    assert next(iter(first)) == 5
    resumed.load_state_dict(first.state_dict())
    assert list(resumed) == [5]


def test_watched_object_is_unchanged_and_its_copies_are_its_own():
    list(DeviceLoader(source := Hiding()))
    for duplicate in (copy.copy(source), pickle.loads(pickle.dumps(source))):
        duplicate.set_epoch(3)
        assert (vars(source), vars(duplicate)) == ({"seed": [0]}, {"seed": [3]})


class Growing:
    epoch = 0

    def __init__(self, step=2):
        self.step = step

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 2 + self.step * self.epoch

    def __getitem__(self, index):
        return index


@pytest.mark.parametrize(("taken", "rest"), [(3, [3, 4, 5]), (None, list(range(8)))])
def test_source_whose_length_depends_on_the_epoch_resumes(taken, rest):
    first, second, other = (DeviceLoader(Growing(step)) for step in (2, 2, 3))
    list(first), list(first), list(itertools.islice(first, taken))
    second.load_state_dict(first.state_dict())
    assert list(second) == rest
    other.load_state_dict(first.state_dict())
    if taken:
        with pytest.raises(ValueError, match="length=6, but this one has length=8"):
            list(other)


def test_damaged_state_names_the_key_and_the_type():
    loader, file = DeviceLoader(range(4)), io.BytesIO()
    state = loader.state_dict()
    numpy.savez(file, **state)
    file.seek(0)
    for bad, text in (
        (state | {"version": "1"}, r"state\['version'\] must be an integer, not str"),
        (numpy.load(file), r"state\['version'\] must be an integer, not numpy.ndarray"),
        (state | {"shard": numpy.array([0, 1])}, r"state\['shard'\] .* not numpy.ndarray"),
        (
            state | {"batch_size": numpy.array([1, 2])},
            r"state\['batch_size'\] .* not numpy.ndarray",
        ),
        (state | {"length": "4"}, r"state\['length'\] .* not str"),
        (state | {"source": 3}, r"state\['source'\]"),
    ):
        with pytest.raises(ValueError, match=text):
            loader.load_state_dict(bad)


class Rewinding:
    """It counts its own epochs, and goes back to its start when it has reached its end."""

    def __init__(self):
        self.state, self.reads = {"at": 0, "round": 0}, 0

    def __iter__(self):
        while self.state["at"] < 23:
            self.state["at"] += 1
            self.reads += 1
            yield self.state["at"] - 1 + 100 * self.state["round"]
        self.state.update(at=0, round=self.state["round"] + 1)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Restarting(Rewinding):
    """It starts afresh, unless a state has just been loaded."""

    loaded = False

    def __iter__(self):
        start, self.loaded = self.state["at"] if self.loaded else 0, False
        for at in range(start, 23):
            self.state["at"] = at + 1
            self.reads += 1
            yield at

    def load_state_dict(self, state):
        self.state, self.loaded = state, True


@pytest.mark.parametrize("taken", [1, 2, 3, None])
@pytest.mark.parametrize("kind", [Rewinding, Restarting])
@pytest.mark.parametrize(
    "options",
    [{}, {"drop_last": True}, {"shard": (1, 2)}, {"shard": (0, 2), "uneven": "drop"}],
    ids=str,
)
def test_iterable_resumes_through_its_own_state(kind, taken, options):
    first = DeviceLoader(kind(), batch_size=4, workers=3, thread_safe=True, **options)
    list(first)
    running = iter(first)
    list(itertools.islice(running, taken))
    state = json.loads(json.dumps(first.state_dict()))
    expected = [lists(first if taken is None else running), lists(first)]
    for workers in (0, 1):
        resumed = DeviceLoader(kind(), batch_size=4, workers=workers, **options)
        resumed.load_state_dict(state)
        assert (state["version"], resumed.state_dict()) == (2, state)
        assert [lists(resumed), lists(resumed)] == expected


@pytest.mark.parametrize(
    ("options", "reads"),
    [({}, 3), ({"shuffle": True}, 23), ({"shard": (1, 2), "uneven": "pad", "batch_size": 2}, 23)],
    ids=str,
)
def test_it_is_read_again_only_where_the_loader_needs_earlier_items(options, reads):
    sources = Rewinding(), Rewinding()
    first, second = (DeviceLoader(each, **{"batch_size": 4, **options}) for each in sources)
    running = iter(first)
    list(itertools.islice(running, 5))
    second.load_state_dict(first.state_dict())
    assert (lists(second), sources[1].reads) == (lists(running), reads)


@pytest.mark.parametrize("taken", [4, 10, None])
@pytest.mark.parametrize("kind", ["datasets", "torchdata"])
def test_libraries_iterables_resume(kind, taken):
    def make():
        if kind == "datasets":
            data = need("datasets").Dataset.from_dict({"n": range(29)})
            source = data.to_iterable_dataset(29).shuffle(seed=0, buffer_size=1)
        else:
            nodes = need("torchdata.nodes")
            source = nodes.Loader(nodes.IterableWrapper([{"n": n} for n in range(29)]))
        return DeviceLoader(source, batch_size=3, transform=lambda row: row["n"])

    first, second = make(), make()
    list(first)
    running = iter(first)
    list(itertools.islice(running, taken))
    second.load_state_dict(first.state_dict())
    assert [lists(second), lists(second)] == [lists(running if taken else first), lists(first)]


def test_iterator_that_rewinds_its_file_can_be_peeked_at():
    class Lines:
        def __init__(self):
            self.file = io.StringIO("a\n" * 20)

        def __iter__(self):
            self.file.seek(0)
            return self

        def __next__(self):
            return next(self.file)

    loader = DeviceLoader(Lines())
    assert (next(iter(loader)), len(list(loader))) == ("a\n", 20)
