"""netCDF4, HDF5, SQLite and LMDB datasets, written as people write them for `DataLoader`."""

import asyncio
import contextlib
import functools
import sqlite3
import warnings

import numpy
import pytest

import devicestack as ds
from devicestack import DeviceLoader
from support import need

DATA = numpy.arange(60 * 1200.0).reshape(60, 1200)


def netcdf_library():
    with warnings.catch_warnings(action="ignore"):  # its import warns of NumPy's size
        return need("netCDF4")


def netcdf(path):
    library = netcdf_library()
    with library.Dataset(path, "w") as file:
        file.createDimension("row", len(DATA)), file.createDimension("column", DATA.shape[1])
        file.createVariable("x", "f8", ("row", "column"), zlib=True, chunksizes=(1, 1200))[:] = DATA
    return functools.partial(library.Dataset, path), lambda file, index: file["x"][index]


def hdf5(path):
    with need("h5py").File(path, "w") as file:
        file.create_dataset("x", data=DATA, compression="gzip", chunks=(1, 1200))
    return functools.partial(need("h5py").File, path), lambda file, index: file["x"][index]


def sqlite(path):
    def read(connection, index):
        (row,) = connection.execute("select x from t where n = ?", (index,)).fetchone()
        return numpy.frombuffer(row)

    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("create table t (n integer primary key, x blob)")
        connection.executemany("insert into t values (?, ?)", enumerate(map(bytes, DATA)))
    return functools.partial(sqlite3.connect, path), read


def lmdb(path):
    def read(environment, index):
        with environment.begin() as transaction:
            return numpy.frombuffer(transaction.get(b"%d" % index))

    with need("lmdb").open(str(path)) as environment, environment.begin(write=True) as transaction:
        for index, row in enumerate(DATA):
            transaction.put(b"%d" % index, row.tobytes())
    return functools.partial(need("lmdb").open, str(path), readonly=True, lock=False), read


class Rows:
    def __init__(self, opener, read, style):
        self.opener, self.read, self.style, self.handle = opener, read, style, None
        if style == "in __init__":
            self.handle = opener()
        elif style == "per_worker":
            self.handle = ds.per_worker(opener)

    def __len__(self):
        return len(DATA)

    def __getitem__(self, index):
        if self.style == "for each sample":
            with contextlib.closing(self.opener()) as handle:
                return self.read(handle, index)
        if self.handle is None:
            self.handle = self.opener()
        return self.read(self.handle, index)


@pytest.mark.parametrize("style", ["in __init__", "lazily", "for each sample", "per_worker"])
@pytest.mark.parametrize("processes", [False, "fork"])
@pytest.mark.parametrize("kind", [netcdf, hdf5, sqlite, lmdb])
def test_every_row_is_right(tmp_path, kind, processes, style):
    opener, read = kind(tmp_path / "data")
    if kind is sqlite and not processes:  # the background thread is not the one that opens it
        opener = functools.partial(opener, check_same_thread=False)
    source = Rows(opener, read, style)
    loader = DeviceLoader(source, batch_size=4, shuffle=True, seed=0, processes=processes)
    order = DeviceLoader(DATA, batch_size=4, shuffle=True, seed=0)
    for _ in range(2):
        assert numpy.array_equal(list(loader), list(order))
    if style in ("in __init__", "lazily") and source.handle is not None:
        source.handle.close()


def test_sqlite_connection_of_the_loops_thread_works_in_forked_workers(tmp_path):
    async def drain():
        return [row async for row in DeviceLoader(source, processes="fork")]

    source = Rows(*sqlite(tmp_path / "data"), "in __init__")
    assert numpy.array_equal(asyncio.run(drain()), DATA)
    source.handle.close()


@pytest.mark.parametrize("processes", [False, "fork"])
def test_missing_values_of_a_netcdf_variable_stay_missing(tmp_path, processes):
    with netcdf_library().Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("n", 2)
        file.createVariable("x", "i4", ("n",))[0] = 5
    with netcdf_library().Dataset(tmp_path / "a.nc") as file:
        (batch,) = DeviceLoader(file["x"], batch_size=2, processes=processes)
    assert batch.tolist() == [5, None]


def test_netcdf_samples_with_no_missing_value_become_tensors(tmp_path):
    need("torch")
    with netcdf_library().Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("n", 3)
        file.createVariable("x", "i4", ("n", "n"))[:2] = 5
        options = {"transform": file["x"].__getitem__, "batch_size": 2, "arrays": "torch"}
        assert next(iter(DeviceLoader([0, 1], **options))).tolist() == [[5] * 3] * 2
        with pytest.raises(TypeError, match="missing values"):
            list(DeviceLoader([1, 2], **options))
