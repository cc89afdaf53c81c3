"""With default settings, the user's code gives what a plain loop over it would."""

import asyncio
import os
import random
import sqlite3
import tarfile
import threading
import types
import zipfile
from random import seed as imported_seed

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import devicestack as ds
from devicestack import DeviceLoader, LoaderWarning
from support import WAIT, need, python
from support.loading import AnyDataset, values

COUNT = 24
KEPT = {}


class Dataset(AnyDataset):
    COUNT = COUNT


def let_others_run():
    threading.Event().wait(0.0002)


def index_on_self(self, index):
    self.index = index
    let_others_run()
    return self.index


def flip_on_self(self, index):
    self.flip = index % 2 == 1
    let_others_run()
    return index - index % 2 + self.flip


def from_a_shard(kept, index):
    number, row = divmod(index, 4)
    if getattr(kept, "number", None) != number:
        kept.number = number
        let_others_run()
        kept.shard = numpy.arange(4) + 4 * number
    return kept.shard[row]


def shard_on_the_class(self, index):
    return from_a_shard(type(self), index)


def shard_in_a_global(self, index):
    return from_a_shard(KEPT.setdefault("shard", types.SimpleNamespace()), index)


def refilled_buffer(self, index):
    self.buffer[:] = index
    let_others_run()
    return self.buffer[0]


def temporary_file(self, index):
    (path := self.folder / f"{os.getpid()}.tmp").write_text(str(index))
    let_others_run()
    return int(path.read_text())


def bare_descriptor(self, index):
    os.lseek(self.descriptor, index, os.SEEK_SET)
    let_others_run()
    return os.read(self.descriptor, 1)[0]


def seeded_by(seed, draw):
    def read(self, index):
        seed(self)(index)
        let_others_run()
        return index if draw(self) == random.Random(index).random() else -1

    return read


READS = [
    *(index_on_self, flip_on_self, from_a_shard, shard_on_the_class, shard_in_a_global),
    *(refilled_buffer, temporary_file, bare_descriptor),
    seeded_by(lambda self: self.rng.seed, lambda self: self.rng.random()),
    seeded_by(lambda self: imported_seed, lambda self: random.random()),
]


@pytest.mark.parametrize("role", ["source", "transform", "collate"])
@pytest.mark.parametrize("read", READS)
def test_code_that_keeps_state(read, role, tmp_path):
    (tmp_path / "rows").write_bytes(bytes(range(COUNT)))
    with open(tmp_path / "rows", "rb") as file:
        held = {"buffer": numpy.zeros(1, int), "rng": random.Random(), "folder": tmp_path}
        data = type("Fresh", (Dataset,), {})(read, descriptor=file.fileno(), **held)
        data[0]  # as people look at a sample first
        code = {
            "source": data,
            "transform": lambda index: data[index],
            "collate": lambda indices: [data[index] for index in indices],
        }
        loader = DeviceLoader(**{"source": range(COUNT), role: code[role]}, batch_size=2)
        assert values(loader) == list(range(COUNT))


class History:
    """Each call's result depends on every call before it, in the source, transform or collate."""

    def __init__(self, length):
        self.length, self.total = length, 0

    def __call__(self, value):
        self.total = (self.total * 31 + value + 1) % 1_000_003
        return self.total

    __getitem__ = __call__

    def __len__(self):
        return self.length

    def collate(self, items):
        return [*items, self(len(items))]


@settings(max_examples=60)
@given(
    st.integers(1, 30),
    st.integers(1, 5),
    st.booleans(),
    st.sets(st.sampled_from(["transform", "collate"])),
    st.sampled_from(
        [{}, {"workers": 0}, {"prefetch": 5}, {"isolate_random": True}, {"thread_safe": False}]
    ),
    st.integers(0, 99),
)
def test_dataset_that_keeps_state_gives_what_a_plain_loop_does(
    length, size, shuffle, steps, options, seed
):
    order = {"batch_size": size, "shuffle": shuffle, "seed": seed}
    indices, oracle, data = DeviceLoader(range(length), **order), History(length), History(length)
    code = {name: {"transform": data, "collate": data.collate}[name] for name in steps}
    loader = DeviceLoader(data, **order, **code, **options)
    for _ in range(2):
        expected = []
        for batch in indices:
            transform = oracle if "transform" in steps else int
            items = [transform(oracle[index]) for index in batch.tolist()]
            expected.append(oracle.collate(items) if "collate" in steps else items)
        assert [list(batch) for batch in loader] == expected


@pytest.mark.parametrize("role", ["source", "own source", "transform", "collate"])
def test_batch_that_lies_in_a_buffer_which_is_then_refilled(gpus, role):
    def make():
        def refill(value):
            buffer[:], names[:] = value, [str(value)]
            return {"x": buffer, "names": names}

        buffer, names = numpy.zeros(2, int), []
        return refill

    options = {
        "source": {"source": Dataset(lambda self, n: self.refill(n), refill=make())},
        "own source": {"source": ds.per_worker(lambda: Dataset(lambda s, n: s.f(n), f=make()))},
        "transform": {"source": range(COUNT), "transform": make()},
        "collate": {"source": range(COUNT), "collate": make()},
    }
    for device in (-1, gpus[1]):
        batches = ds.to_cpu(list(DeviceLoader(**options[role], device=device)))
        assert [(each["x"][0], *each["names"]) for each in batches] == [
            (n, str(n)) for n in range(COUNT)
        ]


def test_one_thread_in_the_background_runs_all_of_it():
    def note(value):
        seen.add(threading.current_thread())
        return value

    for source in (Dataset(lambda self, index: note(index)), map(note, range(9))):
        seen = set()
        list(DeviceLoader(source, transform=note, collate=note, batch_size=2))
        assert len(seen - {threading.current_thread()}) == len(seen) == 1


@pytest.mark.parametrize("role", ["source", "transform", "collate"])
def test_thread_safe_code_runs_side_by_side(role):
    def meet(*_):
        return both.wait(WAIT)

    both = threading.Barrier(2)
    options = {"source": range(2), role: Dataset(meet) if role == "source" else meet}
    assert sorted(DeviceLoader(**options, sampler=range(2), thread_safe=True)) == [0, 1]


@pytest.mark.parametrize(
    "options",
    [
        {"source": Dataset()},
        {"source": type("Subclass", (list,), {})(range(COUNT))},
        {"source": range(COUNT), "transform": int},
        {"source": ds.per_worker(Dataset), "collate": list},
        {"source": range(COUNT), "isolate_random": True},
    ],
)
def test_asking_for_workers_that_cannot_be_used_warns_once(options):
    with pytest.warns(LoaderWarning, match="workers=2.*processes=True.*thread_safe=True") as caught:
        loader = DeviceLoader(**options, batch_size=4, workers=2)
        assert values(loader) == values(loader) == list(range(COUNT))
    assert [each.filename for each in caught] == [__file__]
    DeviceLoader(**options), DeviceLoader(**options, workers=1)
    DeviceLoader(**options, workers=2, processes=True)


class Overlaps:
    """Counts the calls that begin while another is under way. Each gives the others a chance."""

    def __init__(self):
        self.busy, self.count = threading.Lock(), 0

    def __call__(self, value):
        if self.busy.acquire(blocking=False):
            let_others_run()
            self.busy.release()
        else:
            self.count += 1
        return value


@pytest.mark.parametrize("second", [{}, {"workers": 0}, {"thread_safe": False}], ids=str)
@pytest.mark.parametrize("shared", ["source", "subsets", "transform"])
def test_loaders_that_share_a_dataset_take_turns(shared, second):
    overlaps = Overlaps()
    source = Dataset(lambda self, index: overlaps(index))

    def make(**options):
        if shared == "transform":
            return DeviceLoader(range(COUNT), transform=overlaps, **options)
        tools = need("torch").utils.data if shared == "subsets" else None
        given = tools.Subset(tools.ConcatDataset([source]), range(COUNT)) if tools else source
        return DeviceLoader(given, **options)

    assert list(zip(make(), make(**second), strict=True)) == [(n, n) for n in range(COUNT)]
    assert overlaps.count == 0


def test_two_passes_over_a_plain_source_take_turns_in_a_function():
    overlaps = Overlaps()
    loader = DeviceLoader(range(COUNT), transform=lambda item: overlaps(item))
    assert list(zip(loader, loader, strict=True)) == [(n, n) for n in range(COUNT)]
    assert overlaps.count == 0


def test_other_loaders_never_wait_for_each_other():
    def meet(item):
        return both.wait(WAIT)

    both = threading.Barrier(2)
    loaders = [DeviceLoader(Dataset(), sampler=[0], transform=meet) for _ in "ab"]
    with ds.ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(list, loaders)) == [[0], [1]]


def test_source_may_run_a_loader_over_itself():
    def read(self, index):
        return index if index else sum(DeviceLoader(self, sampler=[1, 2], timeout=WAIT))

    assert list(DeviceLoader(Dataset(read), sampler=[0, 5], timeout=WAIT)) == [3, 5]


def test_ctrl_c_at_any_moment_gives_the_turn_back():
    script = """
        import random, signal, devicestack as ds
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        random.seed(0)
        class Rows:
            def __getitem__(self, index):
                return index
        rows = Rows()
        for _ in range(40):
            next(batches := iter(ds.DeviceLoader(rows, sampler=range(10**9), workers=0)))
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(0.001, 0.003))
                list(batches)
            except KeyboardInterrupt:
                other = list(ds.DeviceLoader(rows, sampler=[7], timeout=5))
        print(other)
    """
    assert python(script, timeout=2 * WAIT) == "[7]"


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_images_that_are_decoded_after_they_leave_an_archive(tmp_path, kind):
    image, pixels = need("PIL.Image"), numpy.random.default_rng(0).integers(255, size=(24, 99, 99))
    opener = zipfile.ZipFile if kind == "zip" else tarfile.open
    with opener(tmp_path / "all", "w") as archive:
        for number, each in enumerate(pixels):
            image.fromarray(each.astype("u1")).save(tmp_path / "one.png")
            (archive.write if kind == "zip" else archive.add)(tmp_path / "one.png", str(number))
    with opener(tmp_path / "all") as archive:
        member = archive.open if kind == "zip" else archive.extractfile
        source = Dataset(lambda self, index: image.open(member(str(index))))
        loader = DeviceLoader(source, batch_size=4, transform=numpy.asarray)
        assert values(loader) == pixels.tolist()


def test_sqlite_connection_of_another_thread_gets_its_fix():
    connection = sqlite3.connect(":memory:")
    source = Dataset(lambda self, index: connection.execute("select ?", (index,)).fetchone()[0])
    with pytest.raises(sqlite3.ProgrammingError, match=r"per_worker.*workers=0"):
        list(DeviceLoader(source, on_error="skip"))
    assert list(DeviceLoader(source, workers=0)) == list(range(COUNT))
    connection.close()


@pytest.mark.parametrize("options", [{}, {"processes": True}], ids=str)
def test_workers_inherit_no_grad(options):
    async def drain():
        return {each async for each in loader}

    torch = need("torch")
    loader = DeviceLoader(Dataset(lambda self, index: torch.is_grad_enabled()), **options)
    with torch.no_grad():
        assert set(loader) == asyncio.run(drain()) == {False}
    assert set(loader) == {True}


def test_dataset_that_needs_worker_info_gets_the_fix():
    data = need("torch").utils.data

    class Sharded(data.IterableDataset):
        def __iter__(self):
            return iter(range(data.get_worker_info().id, 9))

    with pytest.raises(AttributeError, match=r"get_worker_info\(\) gives None"):
        list(DeviceLoader(Sharded()))
