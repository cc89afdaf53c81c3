"""Stand-ins from `per_worker`, and how what the program sets on one reaches the workers."""

import copy
import functools
import io
import pickle
import threading

import numpy
import pytest

import devicestack as ds
from devicestack import DeviceLoader
from support import WAIT, eventually
from support.loading import AnyDataset, values

COUNT = 40


class Dataset(AnyDataset):
    COUNT = COUNT


class Shifted(Dataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.epoch


@pytest.mark.parametrize("workers", [0, 2])
def test_per_worker_as_the_source(workers):
    def load(factory, **options):
        return DeviceLoader(ds.per_worker(factory), batch_size=4, workers=workers, **options)

    assert values(load(lambda: numpy.arange(9))) == values(load(lambda: {*range(9)})) == [*range(9)]
    loader = DeviceLoader(source := ds.per_worker(Shifted), workers=workers)
    assert [set(loader), set(loader)] == [{0}, {1}]
    source.set_epoch(7)
    assert set(loader) == {7}


def test_assignment_to_a_proxy_is_refused_and_changes_nothing():
    source = ds.per_worker(Shifted)
    with pytest.raises(AttributeError, match=r"'epoch'.*inside the factory"):
        source.epoch = 3
    with pytest.raises(AttributeError, match=r"'read'.*inside the factory"):
        del source.read
    assert (source.epoch, set(DeviceLoader(source))) == (0, {0})


def test_proxy_as_the_source_runs_on_every_worker():
    both = threading.Barrier(2)
    source = ds.per_worker(lambda: Dataset(lambda self, index: both.wait(WAIT)))
    assert sorted(DeviceLoader(source, sampler=range(2), workers=2)) == [0, 1]


def test_each_thread_opens_its_own_and_closes_it_when_it_ends():
    files, both = [], threading.Barrier(2)

    def read(self, index):
        if index in (8, 16):
            both.wait(WAIT)
        self.file.seek(index)
        return self.file.read(1)[0]

    file = ds.per_worker(lambda: files.append(new := io.BytesIO(bytes(range(COUNT)))) or new)
    loader = DeviceLoader(Dataset(read, file=file), batch_size=8, thread_safe=True)
    assert values(loader) == list(range(COUNT))
    eventually(lambda: [each.closed for each in files] == [True, True])


@pytest.mark.parametrize("workers", [0, 2])
def test_each_object_of_a_proxy_gets_the_programs_whole_set_epoch_once(workers):
    class Logged(Dataset):
        calls = ""

        def set_epoch(self, epoch, total=1):
            self.calls += f"{epoch}/{total}"

    source = ds.per_worker(lambda: Logged(lambda self, index: self.calls))
    loader = DeviceLoader(source, workers=workers)
    source.set_epoch(3, total=10)
    assert set(loader) == {"3/10"}


def test_per_worker_forwards_everything_and_pickles():
    proxy = ds.per_worker(dict)
    proxy["a"] = 1
    assert ("a" in proxy, list(proxy), proxy.get("a"), bool(proxy)) == (1, ["a"], 1, 1)
    assert len(pickle.loads(pickle.dumps(proxy))) == len(copy.deepcopy(proxy)) == 0
    assert b"_loader" not in pickle.dumps(proxy)
    (shifted := ds.per_worker(Shifted)).set_epoch(4)
    assert copy.deepcopy(shifted)[0] == 4
    with ds.per_worker(io.BytesIO) as file:
        assert file.write(b"a") == 1
    assert ds.per_worker(lambda: abs)(-1) == 1
    assert ds.per_worker(Shifted).set_epoch.__name__ == "set_epoch"
    with pytest.raises(TypeError, match="factory must be callable"):
        ds.per_worker(file)


class Wrapper(Dataset):
    def __init__(self, inner):
        super().__init__(lambda self, index: inner[index])
        self.inner = inner

    def set_epoch(self, epoch):
        self.inner.set_epoch(epoch)

    def on_epoch_start(self, epoch):
        self.set_epoch(epoch)


def test_set_epoch_that_the_program_calls_through_another_method():
    source = ds.per_worker(lambda: Wrapper(Shifted()))
    loader = DeviceLoader(source)
    for epoch in (5, 2):
        source.on_epoch_start(epoch)
        assert set(loader) == {epoch}


def test_set_epoch_that_a_source_forwards_to_its_proxy():
    loader = DeviceLoader(Wrapper(ds.per_worker(Shifted)))
    assert [set(loader), set(loader)] == [{0}, {1}]


@pytest.mark.parametrize("workers", [0, 2])
def test_loader_over_a_proxy_as_the_source_of_another(workers):
    loader = DeviceLoader(DeviceLoader(ds.per_worker(Shifted), workers=workers))
    assert [set(loader) for _ in range(3)] == [{0}, {1}, {2}]


@pytest.mark.parametrize("is_source", [True, False])
def test_worker_that_is_slow_to_open_gets_no_epoch_from_after_its_epoch_began(is_source):
    built, building, changed = [], threading.Event(), threading.Event()

    def build():
        built.append(True)
        if len(built) == 3:  # the program's, the first worker's, and then the second's
            building.set()
            assert changed.wait(WAIT)
        return Shifted()

    def leave_work_for_the_second(epoch):
        assert building.wait(WAIT)
        return epoch

    source = ds.per_worker(build)
    source.set_epoch(5)
    given = source if is_source else Dataset(lambda self, index: source[index])
    loader = DeviceLoader(given, transform=leave_work_for_the_second, thread_safe=True)
    with ds.ThreadPoolExecutor(1) as consumer:
        epochs = consumer.submit(set, loader)
        assert building.wait(WAIT)
        source.set_epoch(6)
        changed.set()
    assert epochs.result() == {5}


def test_set_epoch_that_is_no_plain_method_reaches_the_workers():
    class Partial(Shifted):
        set_epoch = functools.partialmethod(lambda self, epoch: setattr(self, "epoch", epoch))

    loader = DeviceLoader(ds.per_worker(Partial))
    assert [set(loader), set(loader)] == [{0}, {1}]
