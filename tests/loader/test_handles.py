"""Datasets that were written for processes, and hold what threads must not share."""

import collections
import functools
import io
import logging
import mmap
import multiprocessing
import pathlib
import queue
import random
import re
import sqlite3
import struct
import tarfile
import threading
import warnings
import zipfile

import numpy
import pytest

import devicestack as ds
from devicestack import DeviceLoader, LoaderWarning
from support import WAIT, installed, need, python
from support.loading import AnyDataset, values

COUNT = 400


@pytest.fixture
def path(tmp_path):
    numpy.repeat(numpy.arange(COUNT), 1024).tofile(tmp_path / "records")
    return tmp_path / "records"


def record(file, index):
    file.seek(index * 8192)
    return int(numpy.frombuffer(file.read(8192), int)[0])


class Dataset(AnyDataset):
    COUNT = COUNT


class Overlaps:
    """Counts the calls that begin while another is under way. Each gives the others a chance."""

    def __init__(self):
        self.busy, self.count = threading.Lock(), 0

    def __call__(self, value):
        if self.busy.acquire(blocking=False):
            threading.Event().wait(0.0002)
            self.busy.release()
        else:
            self.count += 1
        return value


def test_source_that_seeks_in_one_file(path):
    with path.open("rb", buffering=0) as file:
        source = Dataset(lambda self, index: record(self.file, index), file=file)
        loader = DeviceLoader(source, batch_size=8, workers=4)
        with pytest.warns(LoaderWarning, match=r"source\.file .*per_worker.*thread_safe") as caught:
            assert values(loader) == values(loader) == list(range(COUNT))
    assert len(caught) == 1


def test_file_that_is_opened_at_the_first_sample(path):
    def read(self, index):
        if self.file is None:
            opened.append(index)
            self.file = path.open("rb", buffering=0)
        return record(self.file, index)

    opened, source = [], Dataset(read, file=None)
    with pytest.warns(LoaderWarning, match=r"source\.file"):
        assert values(DeviceLoader(source, batch_size=8, workers=4)) == list(range(COUNT))
    source.file.close()
    assert opened == [0]


class Slotted:
    __slots__ = ("__file", "empty")

    def __init__(self, file):
        self.__file = file


SHARED = None


def uses_a_global():
    return [SHARED for _ in "a"]


class Store:
    file = None


def cached(file):
    opener = functools.lru_cache(lambda: files.pop())
    files = [file]
    opener()
    return opener


@pytest.mark.parametrize(
    ("hide", "name"),
    [
        (lambda file: [None] * 500 + [file] + [None] * 500, r"held\[500\]"),
        (lambda file: {**dict.fromkeys(range(9999), ()), "last": file}, r"held\['last'\]"),
        (lambda file: Dataset(inner=(Slotted(file),)), r"held\.inner\[0\]\._Slotted__file"),
        (lambda file: type("Shared", (), {"file": file})(), r"held\.file"),
        (lambda file: lambda: file, r"held's file"),
        (lambda file: lambda kept=file: 0, r"held's defaults\[0\]"),
        (lambda file: functools.partial(record, file), r"held\.args\[0\]"),
        (lambda file: file.read, "held is"),
        (lambda file: mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), "held is a mmap"),
        (lambda file: io.BytesIO(), "BytesIO"),
        (lambda file: (n for n in ()), "generator"),
        (lambda file: globals().update(SHARED=file) or uses_a_global, "held's SHARED"),
        (lambda file: setattr(Store, "file", file) or (lambda: Store.file), r"held's Store\.file"),
        (cached, "held's cache"),
        (
            lambda file: [Dataset(rows=[n], file=file if n == 1500 else None) for n in range(3000)],
            r"held\[1500\]\.file",
        ),
    ],
)
def test_handle_is_found_wherever_it_is_held(path, hide, name):
    overlaps = Overlaps()
    with path.open("rb") as file, pytest.warns(LoaderWarning, match=name):
        source = Dataset(lambda self, index: overlaps(index), held=hide(file))
        list(DeviceLoader(source, sampler=range(40), workers=4))
    assert overlaps.count == 0


def runs_side_by_side(**held):
    """Samples 1 and 2 end only if two workers are in the source at once."""
    both = threading.Barrier(2)
    source = Dataset(lambda self, index: index and both.wait(WAIT) * 0, **held)
    return list(DeviceLoader(source, sampler=range(3))) == [0, 0, 0]


def test_plain_data_is_no_handle(path):
    with path.open() as closed:
        pass
    assert runs_side_by_side(
        data=[{"a": (1, b"")}, {2}, collections.deque("a"), bytearray(1), range(1), {}.keys()],
        arrays=[numpy.ones(1), numpy.memmap(path, mode="r"), numpy.float32(1), numpy.add],
        locks=[threading.RLock(), threading.Event(), queue.SimpleQueue(), threading.local()],
        random=[random.Random(), random.SystemRandom(), numpy.random.default_rng(), random.random],
        others=[closed, pathlib.Path(), re.compile("a"), struct.Struct("i"), logging.getLogger()],
        more=[multiprocessing.Value("i"), functools.cache(int), numpy, print],
    )


def test_attribute_is_not_taken_for_a_global_of_its_name(path, monkeypatch):
    with path.open() as log:
        monkeypatch.setitem(globals(), "SHARED", log)
        assert runs_side_by_side(read_one=lambda self: self.SHARED)


def test_closed_connection_is_no_handle():
    connection = sqlite3.connect(":memory:")
    cursor = connection.cursor()
    connection.close()
    assert runs_side_by_side(connection=connection, cursor=cursor)


def test_libraries_data_is_no_handle(tmp_path):
    torch, image, h5py = need("torch"), need("PIL.Image"), need("h5py")
    columns = {"a": [1], "b": ["b"]}
    with h5py.File(tmp_path / "a.h5", "w") as file:
        assert runs_side_by_side(
            torch=[torch.ones(1), torch.nn.Linear(1, 1), torch.Generator(), torch.device("cpu")],
            tables=[need(name).DataFrame(columns) for name in ("pandas", "polars")],
            arrow=[need("pyarrow").table(columns), need("datasets").Dataset.from_dict(columns)],
            others=[image.new("L", (1, 1)), file, need("scipy.sparse").eye(2), torch.float32],
            jax=[need("jax.numpy").ones(1), need("jax").random.key(0)],
            scaler=need("sklearn.preprocessing").StandardScaler().fit([[1.0], [2.0]]),
        )


def test_thread_safe_settles_it_without_a_warning(path):
    both, overlaps = threading.Barrier(2), Overlaps()
    with path.open() as file:
        source = Dataset(lambda self, index: both.wait(WAIT), file=file)
        assert sorted(DeviceLoader(source, sampler=range(2), thread_safe=True)) == [0, 1]
        assert len(list(DeviceLoader(Dataset(file=file), workers=1))) == COUNT
    options = {"transform": overlaps, "collate": overlaps, "thread_safe": False, "workers": 4}
    list(DeviceLoader(Dataset(lambda self, index: overlaps(index)), sampler=range(40), **options))
    assert overlaps.count == 0


def test_transform_stays_parallel_beside_a_source_with_a_handle(path):
    both = threading.Barrier(2)
    with path.open() as file, pytest.warns(LoaderWarning, match="the source is called"):
        options = {"sampler": range(3), "transform": lambda n: n and both.wait(WAIT) * 0}
        assert list(DeviceLoader(Dataset(file=file), **options)) == [0, 0, 0]


def test_loaders_that_share_a_handle_take_turns_with_each_other(path):
    overlaps = Overlaps()
    with path.open() as file, pytest.warns(LoaderWarning):
        sources = [Dataset(lambda self, index: overlaps(index), file=file) for _ in "ab"]
        list(zip(*(DeviceLoader(each, sampler=range(40)) for each in sources), strict=True))
    assert overlaps.count == 0


def test_loader_that_shares_one_handle_with_each_of_two_others(path):
    def load(*files):
        source = Dataset(lambda self, n: [record(each, n) for each in files][-1])
        return DeviceLoader(source, batch_size=8)

    with path.open("rb", 0) as a, path.open("rb", 0) as b, pytest.warns(LoaderWarning):
        found = zip(*zip(load(a), load(b), load(a, b), strict=True), strict=True)
    assert [values(each) for each in found] == [list(range(COUNT))] * 3


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_images_that_are_decoded_after_they_leave_an_archive(tmp_path, kind):
    image, pixels = need("PIL.Image"), numpy.random.default_rng(0).integers(255, size=(60, 99, 99))
    opener = zipfile.ZipFile if kind == "zip" else tarfile.open
    with opener(tmp_path / "all", "w") as archive:
        for number, each in enumerate(pixels):
            image.fromarray(each.astype("u1")).save(tmp_path / "one.png")
            (archive.write if kind == "zip" else archive.add)(tmp_path / "one.png", str(number))
    with opener(tmp_path / "all") as archive, pytest.warns(LoaderWarning, match="source.member"):
        member = archive.open if kind == "zip" else archive.extractfile
        source = Dataset(lambda self, index: image.open(self.member(str(index))), member=member)
        options = {"sampler": range(60), "batch_size": 4, "workers": 4, "transform": numpy.asarray}
        assert values(DeviceLoader(source, **options)) == pixels.tolist()


class Encoder:
    """It changes the tokenizer's settings for each call, as Transformers does."""

    def __init__(self):
        self.library = library = need("tokenizers")
        self.text, self.overlaps = "a b c d e f g h", Overlaps()
        trains = hasattr(library, "trainers")  # version 1 cannot, and is given its words
        words = {word: n for n, word in enumerate(["?", *([] if trains else self.text.split())])}
        self.tokenizer = library.Tokenizer(library.models.WordLevel(words, "?"))
        self.tokenizer.pre_tokenizer = library.pre_tokenizers.Whitespace()
        if trains:
            self.tokenizer.train_from_iterator([self.text], library.trainers.WordLevelTrainer())

    def count(self, max_length):
        if hasattr(self.tokenizer, "enable_truncation"):  # before version 1
            self.tokenizer.enable_truncation(max_length)
            return len(self.overlaps(self.tokenizer).encode(self.text).ids)
        self.tokenizer.truncation = self.library.Truncation(max_length=max_length)
        return len(self.overlaps(self.tokenizer).compile().encode(self.text).ids)

    def __call__(self, _):
        return self.count(3), self.count(6)


@pytest.mark.parametrize("role", ["source", "transform", "collate"])
def test_fast_tokenizer_with_two_lengths(role):
    encode = Encoder()
    options = {"source": Dataset(lambda _, n: encode(n))} if role == "source" else {role: encode}
    loader = DeviceLoader(**{"source": range(40), **options}, sampler=range(40), workers=4)
    with pytest.warns(LoaderWarning, match=rf"{role}.*tokenizer is a tokenizers\.Tokenizer"):
        assert list(loader) == [(3, 6)] * 40


@pytest.mark.parametrize(
    "source",
    [
        "netCDF4.Dataset(PATH)['x']",
        "Holding(ds.per_worker(lambda: netCDF4.Dataset(PATH)))",
        "Reopening()",
    ],
)
def test_netcdf(tmp_path, source):
    installed("netCDF4")
    script = f"""
        import warnings, netCDF4, numpy, devicestack as ds
        PATH, data = {str(tmp_path / "a.nc")!r}, numpy.arange(40000.0).reshape(200, 200)
        with netCDF4.Dataset(PATH, "w") as file:
            file.createDimension("n", 200)
            file.createVariable("x", "f8", ("n", "n"), zlib=True, chunksizes=(1, 200))[:] = data
        class Reopening:
            def __len__(self):
                return 200
            def __getitem__(self, index):
                with netCDF4.Dataset(PATH) as file:
                    return file["x"][index]
        class Holding:
            def __init__(self, file):
                self.file, self.length = file, len(file["x"])
            def __len__(self):
                return self.length
            def __getitem__(self, index):
                return self.file["x"][index]
        with warnings.catch_warnings(record=True, action="always") as caught:
            loaders = [ds.DeviceLoader({source}, batch_size=4, workers=4) for _ in "ab"]
            found = [numpy.concatenate(each) for each in zip(*zip(*loaders))]
        print(all((each == data).all() for each in found), caught[0].message)
    """
    assert re.match(r"True source.* is from netCDF4.*DataLoader", python(script))


def test_missing_values_of_a_netcdf_variable_stay_missing(tmp_path):
    with warnings.catch_warnings(action="ignore"):  # its import warns of NumPy's size
        netcdf = need("netCDF4")
    with netcdf.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("n", 2)
        file.createVariable("x", "i4", ("n",))[0] = 5
        (batch,) = DeviceLoader(file["x"], batch_size=2, thread_safe=False)
    assert batch.tolist() == [5, None]


def test_netcdf_samples_with_no_missing_value_become_tensors(tmp_path):
    need("torch")
    with warnings.catch_warnings(action="ignore"):
        netcdf = need("netCDF4")
    with netcdf.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("n", 3)
        file.createVariable("x", "i4", ("n", "n"))[:2] = 5
        source = Dataset(lambda self, index: file["x"][index])
        options = {"batch_size": 2, "arrays": "torch", "workers": 0}
        assert next(iter(DeviceLoader(source, **options))).tolist() == [[5] * 3] * 2
        with pytest.raises(TypeError, match="missing values"):
            list(DeviceLoader(source, sampler=[1, 2], **options))


@pytest.fixture
def database(tmp_path):
    connection = sqlite3.connect(tmp_path / "a.db")
    with connection:
        connection.execute("create table t (n integer primary key)")
        connection.executemany("insert into t values (?)", zip(range(COUNT)))
    connection.close()
    return tmp_path / "a.db"


class Database(Dataset):
    connection = None

    def __getitem__(self, index):
        if self.connection is None:
            self.connection = sqlite3.connect(self.path, check_same_thread=self.checks)
        return self.connection.execute("select n from t where n = ?", (index,)).fetchone()[0]


@pytest.mark.parametrize("checks", [True, False])
@pytest.mark.parametrize("opened", [True, False])
def test_sqlite_connection(database, opened, checks):
    source = Database(path=database, checks=checks)
    if opened:
        source[0]
    loader = DeviceLoader(source, batch_size=8)
    with pytest.warns(LoaderWarning, match=r"source\.connection.*per_worker"):
        assert values(loader) == values(loader) == list(range(COUNT))
    source.connection.close()


def test_sqlite_connection_that_is_not_looked_for_gets_its_cure(database):
    source = Database(path=database, checks=True)
    source[0]
    with pytest.raises(sqlite3.ProgrammingError, match="per_worker"):
        list(DeviceLoader(source, thread_safe=True, on_error="skip"))
    source.connection.close()


def test_per_worker_opens_for_each_thread_and_closes_when_it_ends(path, database):
    files, both = [], threading.Barrier(2)

    def read(self, index):
        if index in (8, 16):
            both.wait(WAIT)
        assert self.rows.execute("select n from t where n = ?", (index,)).fetchone() == (index,)
        return record(self.file, index)

    file = ds.per_worker(lambda: files.append(opened := path.open("rb")) or opened)
    source = Dataset(read, file=file, rows=ds.per_worker(lambda: sqlite3.connect(database)))
    assert values(DeviceLoader(source, batch_size=8)) == list(range(COUNT))
    for thread in threading.enumerate():
        if thread.name.startswith("devicestack-loader"):
            thread.join(WAIT)
    assert [each.closed for each in files] == [True, True]


def test_attribute_that_is_assigned_to_a_stand_in_reaches_the_workers(database):
    rows = ds.per_worker(lambda: sqlite3.connect(database))
    rows.row_factory = sqlite3.Row
    source = Dataset(
        lambda self, n: self.rows.execute("select n from t").fetchone()["n"], rows=rows
    )
    assert set(DeviceLoader(source)) == {0}
    rows.close()


def test_handle_that_is_assigned_to_a_stand_in_is_found(path):
    source = ds.per_worker(lambda: Dataset(lambda self, index: record(self.file, index)))
    with path.open("rb", buffering=0) as source.file, pytest.warns(LoaderWarning, match=r"\.file"):
        assert values(DeviceLoader(source, batch_size=8)) == list(range(COUNT))
