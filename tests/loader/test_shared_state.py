"""Datasets that count on having a process to themselves, and show no handle at the first sample."""

import asyncio
import decimal
import functools
import io
import random
import threading
import warnings

import numpy
import pytest

import devicestack as ds
from devicestack import DeviceLoader, LoaderWarning
from support import WAIT, need, python
from support.loading import AnyDataset, values

COUNT = 96


class Dataset(AnyDataset):
    COUNT = COUNT


def let_others_run():
    threading.Event().wait(0.0002)


def from_the_latest_shard(self, index):
    number, row = divmod(index, 12)
    if self.number != number:
        self.number = number
        let_others_run()
        self.shard = numpy.arange(12) + 12 * number
    return self.shard[row]


def test_source_that_keeps_its_latest_shard():
    loader = DeviceLoader(Dataset(from_the_latest_shard, number=None), batch_size=4, workers=4)
    with pytest.warns(LoaderWarning, match=r"source\.shard was replaced.*per_worker") as caught:
        assert values(loader) == values(loader) == list(range(COUNT))
    assert ["may be wrong" in str(each.message) for each in caught] == [False]


def test_latest_shard_after_a_look_at_one_batch():
    source = Dataset(from_the_latest_shard, number=None)
    loader = DeviceLoader(source, batch_size=2, prefetch=1)
    next(iter(loader))
    with pytest.warns(LoaderWarning, match=r"source\.shard was replaced") as caught:
        assert values(loader) == list(range(COUNT))
    assert "may be wrong" not in str(caught[0].message)


def test_data_that_is_loaded_once_with_its_length_is_parallel_after_a_whole_pass():
    def read(self, index):
        if self.data is None:
            self.data, self.length = numpy.arange(COUNT), COUNT
        if loader.epoch and index in (90, 91):
            both.wait(WAIT)
        return self.data[index]

    both, loader = threading.Barrier(2), DeviceLoader(Dataset(read, data=None))
    assert list(loader) == list(loader) == list(range(COUNT))


def test_scratch_that_the_first_sample_leaves_as_it_was_is_warned_of():
    def read(self, index):
        self.path = self.paths[index]
        return index

    source = Dataset(read, paths=list(map(str, range(COUNT))))
    source[0]
    with pytest.warns(LoaderWarning, match=r"source\.path was replaced.*may be wrong"):
        list(DeviceLoader(source, batch_size=4))


def test_shard_in_a_helper_with_many_attributes_and_a_numpy_key():
    helper = Dataset(from_the_latest_shard, number=None, **dict.fromkeys(map(str, range(99))))
    source = Dataset(lambda self, index: from_the_latest_shard(helper, numpy.int64(index)))
    with pytest.warns(LoaderWarning, match=r"helper\.\w+ was replaced"):
        assert values(DeviceLoader(source, batch_size=4, workers=4)) == list(range(COUNT))


@pytest.mark.parametrize("options", [{}, {"thread_safe": False}, {"workers": 1}])
def test_two_loaders_over_one_dataset_take_turns_with_each_other(options):
    def read(self, index):
        self.scratch = numpy.array(index)
        let_others_run()
        return self.scratch

    whole = Dataset(read)
    views = [Dataset(lambda self, index: self.whole[index], whole=whole) for _ in "ab"]
    loaders = [DeviceLoader(each, batch_size=4, **options) for each in views]
    with warnings.catch_warnings(action="ignore"):
        first, second = zip(*zip(*loaders, strict=True), strict=True)
    assert values(first) == values(second) == list(range(COUNT))


def test_loader_as_the_source_of_another_with_the_same_serial_transform():
    options = {"transform": lambda n: n + 1, "thread_safe": False, "timeout": WAIT}
    assert list(DeviceLoader(DeviceLoader(range(9), **options), **options)) == [*range(2, 11)]


def test_second_loader_takes_turns_with_one_that_only_suspects_a_shard():
    def read(self, index):
        value = from_the_latest_shard(self, index)
        if index == 1:  # the first loader's worker stays here while the second loader begins
            inside.set()
            overlapped.append(second_read.wait(0.05))
        elif index == 50:
            second_read.set()
        return value

    inside, second_read, overlapped = threading.Event(), threading.Event(), []
    source = Dataset(read, number=None)
    with warnings.catch_warnings(action="ignore"):
        first = iter(DeviceLoader(source, sampler=range(3)))
        assert next(first) == 0
        assert inside.wait(WAIT)
        assert [*DeviceLoader(source, sampler=[50]), *first] == [50, 1, 2]
    assert overlapped == [False]


@pytest.mark.parametrize("between", [False, True])
def test_source_that_takes_turns_may_run_a_loader_over_what_it_holds(between):
    def total(source, **options):
        return sum(DeviceLoader(source, sampler=range(3), timeout=WAIT, **options))

    frames = Dataset(lambda self, index: index)
    clips = Dataset(lambda self, index: total(frames, thread_safe=False))
    videos = Dataset(lambda self, index: total(clips, thread_safe=True)) if between else clips
    assert total(videos, thread_safe=False) == (27 if between else 9)


def test_iterable_that_takes_turns_may_run_a_loader_over_its_own_method():
    class Stream:
        file = io.BytesIO(bytes(range(9)))

        def decode(self, index):
            self.file.seek(index)
            return self.file.read(1)[0]

        def __iter__(self):
            yield from DeviceLoader(range(9), transform=self.decode, thread_safe=False)

    assert list(DeviceLoader(Stream(), thread_safe=False, timeout=WAIT)) == list(range(9))


def test_ctrl_c_at_any_moment_gives_the_turn_back():
    script = """
        import io, random, signal, sqlite3, warnings, devicestack as ds
        warnings.simplefilter("ignore")
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        random.seed(0)
        labels = {}
        class Rows:
            def __init__(self, handle):
                self.handle, self.labels = handle, labels
            def __getitem__(self, index):
                return index
        for _ in range(40):  # SQLite keeps this pass on the thread that is interrupted
            rows = Rows(sqlite3.connect(":memory:"))
            next(batches := iter(ds.DeviceLoader(rows, sampler=range(10**9), batch_size=64)))
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(0.001, 0.003))
                list(batches)
            except KeyboardInterrupt:
                other = list(ds.DeviceLoader(Rows(io.BytesIO()), sampler=[7], timeout=5))
        print(other)
    """
    assert python(script, timeout=2 * WAIT) == "[7]"


@pytest.mark.parametrize("holder", ["dictionary", "partial"])
def test_shard_in_a_helper_that_is_an_item_of_a_container(holder):
    class Reader:
        number = None
        get = from_the_latest_shard

    if holder == "partial":
        read = functools.partial(lambda self, index, reader: reader.get(index), reader=Reader())
        source = Dataset(read)
    else:
        source = Dataset(lambda self, n: self.readers["x"].get(n), readers={"x": Reader()})
    with pytest.warns(LoaderWarning, match=r"\]\.shard was replaced"):
        assert values(DeviceLoader(source, batch_size=4, workers=4)) == list(range(COUNT))


def test_per_worker_is_the_cure():
    source = ds.per_worker(lambda: Dataset(from_the_latest_shard, number=None))
    assert values(DeviceLoader(source, batch_size=4, workers=4)) == list(range(COUNT))


@pytest.mark.parametrize("role", ["source", "transform"])
def test_scratch_attribute(role):
    def read(self, index):
        self.scratch = numpy.array(index)
        let_others_run()
        return self.scratch

    holder = Dataset(read)
    options = {"source": range(COUNT), role: holder if role == "source" else holder.__getitem__}
    loader = DeviceLoader(**options, batch_size=4, workers=4)
    with pytest.warns(LoaderWarning, match=rf"{role}\.scratch was replaced"):
        assert values(loader) == values(loader) == list(range(COUNT))


@pytest.mark.parametrize("form", [str, float, numpy.array, decimal.Decimal])
@pytest.mark.parametrize("where", ["attribute", "dictionary"])
def test_scratch_of_any_form_is_caught_before_a_sample_is_wrong(where, form):
    def read(self, index):
        store = vars(self) if where == "attribute" else self.out
        store["value"] = form(index)
        let_others_run()
        return int(store["value"])

    loader = DeviceLoader(Dataset(read, out={}), batch_size=4, workers=4)
    with pytest.warns(LoaderWarning, match=r"value('\])? was replaced") as caught:
        assert values(loader) == values(loader) == list(range(COUNT))
    assert ["may be wrong" in str(each.message) for each in caught] == [False]


def test_latest_shard_in_a_dictionary():
    def read(self, index):
        number, row = divmod(index, 12)
        if self.cache.get("number") != number:
            self.cache["number"] = number
            let_others_run()
            self.cache["shard"] = numpy.arange(12) + 12 * number
        return self.cache["shard"][row]

    with pytest.warns(LoaderWarning, match=r"source\.cache\['shard'\] was replaced"):
        assert values(DeviceLoader(Dataset(read, cache={}), batch_size=4)) == list(range(COUNT))


def test_sample_may_fill_in_its_own_record():
    def read(self, index):
        row = self.rows[index]
        row["x"], row["name"] = numpy.array(index), row["name"] + "!"
        if index in (1, 2):
            both.wait(WAIT)
        return row["x"]

    both, source = threading.Barrier(2), Dataset(read, rows=[{"name": ""} for _ in range(COUNT)])
    loader = DeviceLoader(source)
    assert list(loader) == list(loader) == list(range(COUNT))


def test_program_may_change_a_setting_during_a_pass():
    source = Dataset(lambda self, index: index, strength=0.0, mode="a")
    with warnings.catch_warnings(action="error"):
        for index in DeviceLoader(source):
            source.strength, source.mode = index / 2, str(index)
    assert index == COUNT - 1


def test_workers_inherit_no_grad():
    async def drain():
        return {each async for each in loader}

    torch = need("torch")
    loader = DeviceLoader(Dataset(lambda self, index: torch.is_grad_enabled()))
    with torch.no_grad():
        assert set(loader) == asyncio.run(drain()) == {False}
    assert set(loader) == {True}


def test_file_that_is_opened_at_a_later_sample(tmp_path):
    def read(self, index):
        if index == 50:
            self.files["late"] = (tmp_path / "a").open("w")
        return index

    source = Dataset(read, files={})
    with pytest.warns(LoaderWarning, match=r"source\.files\['late'\] was opened.*may be wrong"):
        list(DeviceLoader(source))
    source.files["late"].close()


def test_counters_caches_and_data_that_is_loaded_once_stay_parallel():
    both = threading.Barrier(2)

    def read(self, index):
        self.calls += index > 0
        self.cache[index] = self.cache[str(index)] = numpy.array(index)
        if self.data is None:
            self.data, self.loaded = numpy.arange(COUNT), True
        if index in (90, 91):
            both.wait(WAIT)
        return self.data[index]

    loader = DeviceLoader(Dataset(read, calls=0, cache={}, data=None, loaded=False))
    assert list(loader) == list(loader) == list(range(COUNT))


def test_trainer_whose_method_is_the_collate_may_change_itself():
    class Trainer:
        def collate(self, items):
            return numpy.array(items)

    trainer = Trainer()
    with warnings.catch_warnings(action="error"):
        for batch in DeviceLoader(range(8), batch_size=2, collate=trainer.collate):
            trainer.latest = batch
    assert trainer.latest.tolist() == [6, 7]


@pytest.mark.parametrize("library", ["random", "numpy.random", "torch"])
def test_image_and_mask_that_are_drawn_from_one_seed(library):
    module = random if library == "random" else need(library)
    name = "manual_seed" if library == "torch" else "seed"
    original = getattr(module, name)

    def draw(index):
        getattr(module, name)(index)
        let_others_run()
        return float(module.rand(()) if library == "torch" else module.random())

    source = Dataset(lambda self, index: draw(index) == draw(index))
    with pytest.warns(LoaderWarning, match="source seeds the global generator.*isolate_random"):
        assert all(DeviceLoader(source, workers=4))
    assert getattr(module, name) is original
    with warnings.catch_warnings(action="error"):
        assert all(DeviceLoader(source, workers=4, isolate_random=True))


def test_dataset_that_needs_worker_info_gets_the_cure():
    data = need("torch").utils.data

    class Sharded(data.IterableDataset):
        def __iter__(self):
            return iter(range(data.get_worker_info().id, 9))

    with pytest.raises(AttributeError, match=r"get_worker_info\(\) gives None"):
        list(DeviceLoader(Sharded()))


def test_pytorchs_wrappers_around_a_lazily_opened_file(tmp_path):
    data = need("torch").utils.data
    (tmp_path / "a").write_bytes(bytes(range(COUNT)))

    def read(self, index):
        self.file = self.file or (tmp_path / "a").open("rb", buffering=0)
        self.file.seek(index)
        let_others_run()
        return self.file.read(1)[0]

    parts = [Dataset(read, file=None) for _ in "ab"]
    source = data.Subset(data.ConcatDataset(parts), range(0, 2 * COUNT, 2))
    with pytest.warns(LoaderWarning, match=r"source\.dataset\.datasets\[0\]\.file"):
        assert values(DeviceLoader(source, batch_size=4, workers=4)) == [*range(0, COUNT, 2)] * 2
    for part in parts:
        part.file.close()
