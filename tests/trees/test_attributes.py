"""Attributes that a dataclass holds, but does not declare."""

import dataclasses
import functools
import itertools
import sys
import types

import numpy
import pytest

import devicestack as ds


@pytest.fixture
def Level():
    """A class of its own for each test, because each class warns only once."""

    @dataclasses.dataclass
    class Level:
        data: object
        children: list = dataclasses.field(default_factory=list)

    return Level


@dataclasses.dataclass
class Derived:
    weights: object

    def __post_init__(self):
        self.name, self.copies = "derived", [self.weights.copy()]

    @functools.cached_property
    def again(self):
        return self.weights.copy()

    @functools.cached_property
    def size(self):
        return self.weights.size


def test_they_move_and_are_checked_as_fields_are(gpus):
    record = Derived(numpy.ones(3))
    assert record.again is not record.weights
    moved = ds.to_gpu(record, gpus[1])
    arrays = moved.weights, moved.copies[0], moved.again
    assert ([each.device.id for each in arrays], moved.name) == ([gpus[1]] * 3, "derived")
    assert list(ds.placement(moved)) == [".weights", ".copies[0]", ".again"]
    moved.again = numpy.ones(3)
    with pytest.raises(ds.DeviceMismatchError, match=r"record\.again is on cpu"):
        ds.check_same_device(record=moved)


def test_array_behind_many_other_objects_moves(virtual, Level):
    record = Level(None)
    record.log = [*([n] for n in range(5000)), {"last": numpy.ones(1)}]
    assert ds.to_gpu(record, 1).log[-1]["last"].device.id == 1


@pytest.mark.parametrize("data", [None, numpy.ones(1)])
@pytest.mark.parametrize("link", ["its own class", "a list", "a parent", "an object", "a cycle"])
def test_link_to_arrays_outside_the_tree_warns(virtual, Level, link, data):
    fine, coarse = Level(data), Level(numpy.ones(2))
    cycle = [coarse.data]
    cycle.append(cycle)
    fine.coarser = {
        "its own class": coarse,
        "a list": [coarse],
        "a parent": types.SimpleNamespace(child=fine, data=coarse.data),
        "an object": functools.partial(print),
        "a cycle": cycle,
    }[link]
    if link == "an object":
        fine.coarser.level = coarse
    assert ds.to_cpu(fine) is fine  # nothing is left behind, so nothing warns
    with pytest.warns(RuntimeWarning, match=r"Level\.coarser.* is an array, but stays"):
        moved = ds.to_gpu(fine, 1)
    assert moved.coarser is fine.coarser
    assert data is None or moved.data.device.id == 1


def test_link_into_the_tree_leads_to_what_has_moved(gpus, Level):
    parent = Level(numpy.ones(1), [Level(numpy.full(1, n)) for n in range(3)])
    for child in parent.children:
        child.parent = parent
    moved = ds.to_gpu(parent, gpus[1])
    for new in (moved, *ds.replicate(parent, [gpus[1], "cpu"])):
        assert all(child.parent is new for child in new.children)
    assert all(child.parent is parent for child in parent.children)
    assert [child.data.tolist() for child in moved.children] == [[0], [1], [2]]


def test_long_chain(virtual, Level):
    chain = [Level(numpy.ones(1)) for _ in range(500)]
    for this, following in itertools.pairwise(chain):
        this.next = following
    last = functools.reduce(getattr, ["next"] * 499, ds.to_gpu(chain, 1)[0])
    assert last.data.device.id == 1
    with pytest.warns(RuntimeWarning, match=r"Level\.next\.data"):
        assert ds.to_gpu(chain[0], 1).data.device.id == 1


def test_parent_that_moves_its_children_itself(virtual, Level):
    class Parent:
        def __to_device__(self, device):
            self.children = ds.to_device(self.children, device)
            return self

    parent = Parent()
    parent.children = [Level(numpy.ones(1))]
    parent.children[0].parent = parent
    with pytest.warns(RuntimeWarning, match=r"Level\.parent"):  # its old children, as yet
        assert ds.to_gpu(parent, 1).children[0].data.device.id == 1


@pytest.mark.parametrize("parent", ["moved too", "outside", "behind a list", "a plain object"])
def test_work_grows_as_the_tree_does(Level, parent):
    def calls(count):
        children = [Level(numpy.ones(1)) for _ in range(count)]
        owner = type("Owner", (), {})() if parent == "a plain object" else types.SimpleNamespace()
        owner.children, events = children, []
        for child in children:
            child.parent = [owner] if parent == "behind a list" else owner
        sys.setprofile(lambda *event: events.append(None))
        try:
            ds.to_cpu(owner if parent == "moved too" else children)
        finally:
            sys.setprofile(None)
        return len(events)

    calls(1)
    assert calls(500) < 11 * calls(50)


@pytest.mark.parametrize("read", [0, 1])
def test_cached_property_is_computed_anew_where_samples_are_joined(read):
    samples = [Derived(numpy.full(1, n)) for n in range(3)]
    assert (samples[read].again.tolist(), samples[read].size) == ([read], 1)
    (batch,) = ds.DeviceLoader(samples, batch_size=3)
    assert batch.again.tolist() == batch.copies[0].tolist() == [[0], [1], [2]]
    whole = ds.gather(samples, "cpu")
    assert (whole.again.tolist(), whole.size, batch.size) == ([0, 1, 2], 3, 3)


def test_loader_warns_of_a_link_too(virtual, Level):
    samples = [Level(numpy.ones(1)) for _ in range(2)]
    for sample in samples:
        sample.coarser = Level(numpy.ones(1))
    with pytest.warns(RuntimeWarning, match=r"Level\.coarser\.data is an array"):
        (batch,) = ds.DeviceLoader(samples, batch_size=2, device=1)
    assert batch.data.device.id == 1
