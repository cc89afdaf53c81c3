"""The data that people have: tables, sparse matrices, files, data sets and iterables."""

import argparse
import datetime
import sqlite3
import threading

import numpy
import pytest
from numpy.testing import assert_array_equal

import devicestack as ds
from devicestack import DeviceLoader
from support import WAIT, installed, need, python

BIG = 2**53 + 1
COLUMNS = {
    "id": numpy.arange(5) + BIG,
    "x": numpy.arange(5, dtype="f4"),
    "flag": numpy.arange(5) > 2,
    "name": list("abcde"),
    "day": numpy.arange(5).astype("M8[us]"),
}


def pandas_frame(columns):
    frame = need("pandas").DataFrame(columns)
    return frame.set_axis(range(len(frame))[::-1])


def polars_frame(columns):
    return need("polars").DataFrame(columns)


def arrow_table(columns):
    return need("pyarrow").table(columns)


def chunked_table(columns):
    table = arrow_table(columns)
    return need("pyarrow").concat_tables([table[:2], table[2:]])


TABLES = [pandas_frame, polars_frame, arrow_table, chunked_table]


def where(array):
    return ds.get_device_from_array(array).id


@pytest.mark.parametrize("transform", [None, dict])
@pytest.mark.parametrize("make", TABLES)
def test_table_gives_columns_in_their_own_dtypes(gpus, make, transform):
    rows = [3, 0, -1, 3]
    (batch,) = DeviceLoader(
        make(COLUMNS), batch_sampler=[rows], transform=transform, device=gpus[1]
    )
    assert [where(batch[name]) for name in COLUMNS] == [gpus[1]] * 3 + [-1] * 2
    for name in ("id", "x", "flag"):
        assert_array_equal(ds.to_cpu(batch[name]), COLUMNS[name][rows], strict=True)
    assert (list(batch["name"]), list(batch["day"])) == (list("daed"), list(COLUMNS["day"][rows]))
    assert [row["id"] for row in DeviceLoader(make(COLUMNS))] == list(COLUMNS["id"])


@pytest.mark.parametrize("make", TABLES)
def test_column_is_read_by_position(make):
    column = make({"n": [12, 10, 13, 11]})["n"]
    assert [batch.tolist() for batch in DeviceLoader(column, batch_size=3)] == [[12, 10, 13], [11]]
    assert list(DeviceLoader(column, transform=int)) == [12, 10, 13, 11]


@pytest.mark.parametrize("make", TABLES)
def test_missing_integers_are_neither_rounded_nor_left_behind(virtual, make):
    values = [BIG, None, 3, 4]
    table = make({"n": need("pandas").array(values, "Int64") if make is pandas_frame else values})
    batches = list(DeviceLoader(table, batch_size=2))
    assert [batch["n"].tolist() for batch in batches] == [[BIG, None], [3, 4]]
    assert [row["n"] for row in DeviceLoader(table)] == values
    with pytest.raises(TypeError, match=r"batch\['n'\].*missing values"):
        list(DeviceLoader(table, batch_size=2, device=0))


@pytest.mark.parametrize("make", TABLES)
def test_column_of_arrays_moves(virtual, make):
    vectors = [numpy.array([n, n + 1.0]) for n in range(4)]
    (batch,) = DeviceLoader(make({"v": vectors}), batch_size=4, device=1)
    assert (where(batch["v"]), batch["v"].tolist()) == (1, numpy.stack(vectors).tolist())


@pytest.mark.parametrize("make", TABLES)
def test_items_that_are_tables(virtual, make):
    table = make({"id": COLUMNS["id"], "x": COLUMNS["x"]})
    ((first, second),) = DeviceLoader(iter([table]), devices=[1, 2])
    assert (where(first["id"]), where(second["x"])) == (1, 2)
    assert first["id"].tolist() + second["id"].tolist() == COLUMNS["id"].tolist()


def test_pandas_oddities():
    pandas = need("pandas")
    wide = pandas.DataFrame(numpy.arange(12).reshape(2, 6))
    (batch,) = DeviceLoader(wide, batch_size=2)
    assert {n: each.tolist() for n, each in batch.items()} == {n: [n, n + 6] for n in range(6)}
    kinds = pandas.DataFrame({"c": pandas.Categorical([7, 9]), "i": pandas.array([1, 2], "Int8")})
    (batch,) = DeviceLoader(kinds, batch_size=2)
    assert (batch["c"].tolist(), batch["i"].dtype) == ([7, 9], "int8")
    with pytest.raises(ValueError, match="two columns named 'a'"):
        DeviceLoader(pandas.DataFrame([[1, 2]], columns=["a", "a"]))


@pytest.mark.parametrize(
    "kind", ["csr_matrix", "csc_array", "coo_matrix", "dok_array", "dia_matrix"]
)
def test_scipy_sparse(virtual, kind):
    sparse, dense = need("scipy.sparse"), numpy.arange(15.0).reshape(5, 3) % 4
    source = getattr(sparse, kind)(dense)
    loader = DeviceLoader(source, batch_size=2)
    assert len(loader) == 3
    assert_array_equal(sparse.vstack(list(loader)).toarray(), dense)
    for processes in (False, "fork"):
        (batch,) = DeviceLoader(source, batch_size=5, device=1, processes=processes)
        assert ds.get_device_from_array(batch).id == 1
        assert_array_equal(ds.to_cpu(batch).toarray(), dense)
    options = {"transform": lambda row: row.toarray().ravel(), "device": 1, "batch_size": 5}
    assert [batch.tolist() for batch in DeviceLoader(source, **options)] == [dense.tolist()]


def test_zarr_array_has_rows_though_it_has_no_len(tmp_path):
    installed("zarr")
    script = f"""
        import numpy, zarr, devicestack as ds
        data = numpy.arange(20).reshape(10, 2)
        zarr.save({str(tmp_path)!r}, data)
        options = dict(batch_size=5, shuffle=True, seed=0)
        for processes in (False, "spawn"):
            loader = ds.DeviceLoader(zarr.open({str(tmp_path)!r}), processes=processes, **options)
            same = numpy.array_equal(list(loader), list(ds.DeviceLoader(data, **options)))
            print(len(loader), same)
    """
    assert python(script).split() == ["2", "True"] * 2


def test_h5py_is_read_once_for_each_batch(gpus, tmp_path):
    h5py, reads = need("h5py"), []

    class Counting(h5py.Dataset):
        def __getitem__(self, key):
            reads.append(key)
            return super().__getitem__(key)

    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["x"], file["text"] = numpy.arange(12).reshape(6, 2), list("abcdef")
        rows = [[5, 1, 5], [0, -2]]
        batches = list(DeviceLoader(Counting(file["x"].id), batch_sampler=rows, device=gpus[1]))
        assert [ds.to_cpu(batch)[:, 0].tolist() for batch in batches] == [[10, 2, 10], [0, 8]]
        assert len(reads) == 2
        assert list(DeviceLoader(file["text"], batch_sampler=rows[1:])) == [[b"a", b"e"]]


def test_hugging_face_datasets(gpus):
    data = need("datasets").Dataset.from_dict({"n": range(6), "text": list("abcdef")})
    for source in (data, data.with_format("numpy"), data.to_iterable_dataset()):
        batch = next(iter(DeviceLoader(source, batch_size=4, device=gpus[1])))
        assert (ds.to_cpu(batch["n"]).tolist(), list(batch["text"])) == ([0, 1, 2, 3], list("abcd"))
    loader = DeviceLoader(data.to_iterable_dataset(3).shuffle(seed=0))
    assert len({tuple(row["n"] for row in loader) for _ in range(3)}) == 3


class Batched:
    def __init__(self):
        self.reads = []

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return index

    def __getitems__(self, indices):
        self.reads.append(indices)
        return indices


def test_getitems():
    class Overriding(Batched):
        def __getitem__(self, index):
            return -index

    class Short(Batched):
        def __getitems__(self, indices):
            return indices[1:]

    source = Batched()
    batches = DeviceLoader(source, batch_size=32, shuffle=True, transform=lambda n: 2 * n)
    assert sorted(numpy.concatenate(list(batches))) == list(range(0, 128, 2))
    assert [(len(each), type(each[0])) for each in source.reads] == [(32, int)] * 2
    assert next(iter(DeviceLoader(Overriding(), batch_size=2))).tolist() == [0, -1]
    with pytest.raises(TypeError, match="list of the 2 samples"):
        list(DeviceLoader(Short(), batch_size=2))


def test_array_is_indexed_once_for_each_batch():
    class Counting(numpy.ndarray):
        def __getitem__(self, key):
            reads.append(key)
            return super().__getitem__(key)

    reads = []
    batches = list(DeviceLoader(numpy.arange(8).view(Counting), batch_size=4))
    assert ([batch.tolist() for batch in batches], len(reads)) == ([[0, 1, 2, 3], [4, 5, 6, 7]], 2)


class Reshuffling:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        yield self.epoch


@pytest.mark.parametrize("role", ["source", "sampler"])
def test_set_epoch_is_passed_on_unless_the_program_does_it(role):
    def make(each):
        return DeviceLoader(each) if role == "source" else DeviceLoader(range(99), sampler=each)

    shared = Reshuffling()
    for found in (0, 2):  # a new loader's first epoch keeps the epoch that it finds
        loader = make(shared)
        assert [list(loader) for _ in range(3)] == [[found], [1], [2]]
    for epochs in ([0, 10, 20, 20], [5, 6, 0]):
        loader = make(own := Reshuffling())
        assert [(own.set_epoch(n), *loader)[1] for n in epochs] == epochs


class Box:
    def __init__(self, array):
        self.array = array


@pytest.mark.parametrize("options", [{"workers": 0}, {"shuffle": True}, {"shard": (0, 1)}], ids=str)
@pytest.mark.parametrize(
    ("wrap", "read"),
    [
        (lambda array, raw: array, lambda item: item[0]),
        (lambda array, raw: {"x": (numpy.broadcast_to(array, 2),)}, lambda item: item["x"][0][0]),
        (lambda array, raw: raw, lambda item: item[0]),
        (lambda array, raw: memoryview(raw), lambda item: item[0]),
        (lambda array, raw: Box(array), lambda item: item.array[0]),
        (lambda array, raw: argparse.Namespace(x=array), lambda item: item.x[0]),
    ],
)
def test_iterable_that_refills_a_buffer(wrap, read, options):
    def refilling():
        array, raw = numpy.zeros(1, int), bytearray(1)
        item = wrap(array, raw)
        for array[0] in range(6):
            raw[0] = array[0]
            yield item

    loader = DeviceLoader(refilling(), batch_size=2, transform=read, **options)
    assert sorted(numpy.concatenate(list(loader))) == list(range(6))


@pytest.mark.parametrize("workers", [0, 2])
def test_iterable_of_gpu_arrays_made_on_its_own_stream(cupy_gpus, workers):
    cupy = cupy_gpus.module

    def source():
        with ds.device(0), cupy.cuda.Stream(non_blocking=True):
            array = cupy.empty(64, "u1")
            for n in range(1, 7):
                cupy_gpus.stall()
                array.data.memset_async(n, array.nbytes)
                yield array

    loader = DeviceLoader(source(), batch_size=2, device=0, workers=workers, thread_safe=True)
    assert [ds.to_cpu(batch)[:, -1].tolist() for batch in loader] == [[1, 2], [3, 4], [5, 6]]


@pytest.mark.parametrize("where", [{"workers": 0}, {}, {"thread_safe": True}], ids=str)
def test_scope_that_the_source_leaks_reaches_nobody_else(gpus, where):
    def source():
        with ds.device(gpus[2]):
            for _ in range(3):
                yield gpus.both()

    with ds.device(gpus[1]):
        loader = DeviceLoader(source(), transform=lambda n: (n, gpus.both()), **where)
    seen = {(*batch, gpus.both()) for batch in loader}
    assert seen == {((gpus[2],) * 2, (gpus[1],) * 2, (-1, 0))}


@pytest.mark.parametrize("where", [{"workers": 0}, {}, {"thread_safe": True}], ids=str)
def test_source_is_closed_on_the_thread_that_read_it(where):
    class Locked:
        lock = threading.RLock()

        def __iter__(self):
            with self.lock:
                connection = sqlite3.connect(":memory:")
                try:
                    yield from range(99)
                finally:
                    connection.close()

    loader = DeviceLoader(Locked(), timeout=WAIT, **where)
    assert [next(iter(loader)) for _ in range(3)] == [0, 0, 0]


class Counter:
    def __init__(self):
        self.items = iter(range(20))

    def __iter__(self):
        return self

    def __next__(self):
        return next(self.items)


class Rewinding(Counter):
    def __iter__(self):
        self.items = iter(range(20))
        return self


class Lending(Counter):
    def __iter__(self):
        return self.items


@pytest.mark.parametrize("kind", [Counter, Lending, Rewinding])
def test_peeking_at_a_hand_written_iterator_loses_nothing_silently(kind):
    loader = DeviceLoader(kind())
    assert next(iter(loader)) == 0
    if kind is Rewinding:
        assert list(loader) == list(range(20))
    else:
        with pytest.raises(RuntimeError, match="used up"):
            list(loader)


@pytest.mark.parametrize("batch_size", [None, 2])
def test_text_and_dates_stay_on_the_host(gpus, batch_size):
    kept = [
        numpy.array(["a"]),
        numpy.zeros(1, "M8[s]"),
        numpy.array([None]),
        numpy.zeros(1, "f,U1"),
    ]
    item = (numpy.ones(1), datetime.date.min, *kept)
    batch = next(iter(DeviceLoader([item] * 2, batch_size=batch_size, device=gpus[1])))
    assert [where(each) for each in batch] == [gpus[1], *[-1] * 5]
    assert [each.dtype for each in batch[2:]] == [each.dtype for each in kept]


def test_batch_that_is_an_object(gpus):
    def load(kind):
        return list(DeviceLoader([1], collate=lambda _: kind(numpy.ones(1)), device=gpus[1]))

    assert where(load(lambda array: argparse.Namespace(x=array))[0].x) == gpus[1]
    with pytest.raises(TypeError, match="__to_device__"):
        load(Box)
