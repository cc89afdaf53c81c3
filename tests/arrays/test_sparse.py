"""Sparse matrices move, and keep their format."""

import copy
import logging
import pickle

import numpy
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import devicestack as ds
from devicestack import xp
from support import need

DENSE = numpy.arange(24.0).reshape(4, 6) % 5 / 3
FORMATS = ["csr", "csc", "coo", "dia"]


@pytest.fixture
def sparse():
    return need("scipy.sparse")


@pytest.mark.parametrize("flavour", ["matrix", "array"])
@pytest.mark.parametrize("format", FORMATS)
def test_round_trip(computing_gpus, sparse, format, flavour):
    gpus, name = computing_gpus, f"{format}_{flavour}"
    matrix = getattr(sparse, name)(DENSE)
    if not hasattr(ds.gpu(0).xp.scipy.sparse, name):
        with pytest.raises(TypeError, match=f"{format}_matrix first"):
            ds.to_gpu(matrix)
        return
    first = ds.to_gpu({"m": matrix}, gpus[1])["m"]
    second = ds.to_device(first, gpus[2], copy=True)
    assert (type(first).__name__, type(second).__name__) == (name, name)
    assert (first.data.device.id, second.data.device.id, gpus.landed()) == (gpus[1], gpus[2], 0)
    assert ds.to_device(first, gpus[1]) is first
    with ds.device(gpus[1]):
        first.data.fill(0)
    back = ds.to_cpu(second)
    assert type(back) is type(matrix)
    assert_array_equal(back.toarray(), DENSE, strict=True)
    assert_array_equal(matrix.toarray(), DENSE)


@pytest.mark.parametrize("dtype", "?fFD")
def test_dtype_is_kept(computing_gpus, sparse, dtype):
    matrix = sparse.csr_matrix(DENSE.astype(dtype))
    assert_array_equal(ds.to_cpu(ds.to_gpu(matrix)).toarray(), matrix.toarray(), strict=True)


def test_empty_unsorted_and_repeated_entries(computing_gpus, sparse):
    repeated = sparse.coo_matrix(([1.0, 2.0, 4.0], ([1, 1, 0], [2, 2, 0])), shape=(2, 3))
    unsorted = sparse.csr_matrix(([1.0, 2.0], [2, 0], [0, 2, 2]), shape=(2, 3))
    with ds.device(computing_gpus[1]):
        for matrix in (repeated, unsorted):
            product = ds.to_gpu(matrix) @ xp.arange(1.0, 4.0)
            assert_allclose(ds.to_cpu(product), matrix @ numpy.arange(1.0, 4.0))
        back = ds.to_cpu(ds.to_gpu(sparse.csr_matrix((2, 3))))
    assert (back.shape, back.nnz) == ((2, 3), 0)


def test_what_cupy_lacks_is_refused_with_the_fix(gpus, sparse):
    cases = [(sparse.csr_matrix(DENSE).asformat(each), "tocsr") for each in ("lil", "dok", "bsr")]
    cases += [(sparse.csr_matrix(DENSE.astype(each)), "astype") for each in "lBg"]
    cases += [(sparse.coo_array(DENSE[0]), "reshape")]
    for matrix, fix in cases:
        with pytest.raises(TypeError, match=rf"tree\['m'\].*\.{fix}\(\) first"):
            ds.to_gpu({"m": matrix})
        assert ds.to_cpu(matrix) is matrix
        own = ds.to_cpu(matrix, copy=True)
        assert (own is not matrix, own.format, own.nnz) == (True, matrix.format, matrix.nnz)


def test_large_indices_are_exact_or_refused(computing_gpus, sparse):
    matrix = sparse.csr_matrix(([1.0], [2**32 + 1], [0, 1]), shape=(1, 2**33))
    if computing_gpus.kind != "virtual" and computing_gpus.module.__version__ < "14.2":
        with pytest.raises(TypeError, match="64-bit"):
            ds.to_gpu(matrix)
    else:
        assert ds.to_cpu(ds.to_gpu(matrix)).indices.tolist() == [2**32 + 1]


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("format", FORMATS)
def test_gather_undoes_split_and_load(virtual, sparse, format, axis):
    matrix = ds.to_gpu(sparse.csr_matrix(DENSE).asformat(format), 3)
    parts = ds.split_and_load(matrix, [1, -1], axis)
    assert [ds.get_device_from_array(part).id for part in parts] == [1, -1]
    whole = ds.gather(parts, 2, axis)
    assert (whole.device.id, whole.format) == (2, format.replace("dia", "csr"))
    assert_array_equal(whole.get().toarray(), DENSE)


def test_other_calls_see_one_matrix(virtual, sparse, caplog):
    matrix = sparse.csr_matrix(DENSE)
    with caplog.at_level(logging.DEBUG, "devicestack.transfers"):
        first, second = ds.replicate({"m": matrix}, [1, 2])
    size = matrix.data.nbytes + matrix.indices.nbytes + matrix.indptr.nbytes
    assert [record.args[0] for record in caplog.records] == [size, size]
    assert (ds.placement(first), ds.memory_stats(1).used) == ({"['m']": ds.gpu(1)}, size)
    with pytest.raises(ds.DeviceMismatchError, match=r"a\['m'\] is on cuda:1.*to_device"):
        ds.check_same_device(a=first, b=second)


def test_numpy_fallback_takes_gives_and_writes_matrices(computing_gpus, sparse):
    gpu = computing_gpus[1]
    matrix = ds.to_gpu(sparse.csr_matrix(DENSE), gpu)
    upper = ds.numpy_fallback(sparse.triu)(matrix)
    assert upper.data.device.id == gpu
    assert_array_equal(ds.to_cpu(upper).toarray(), numpy.triu(DENSE))
    ds.numpy_fallback(lambda m: m.setdiag(7))(matrix)
    assert ds.to_cpu(matrix).diagonal().tolist() == [7] * 4


def test_virtual_matrix_behaves_as_cupys(virtual, sparse):
    host = sparse.csr_matrix(DENSE)
    matrix, vector = ds.to_gpu([host, numpy.ones(6)], 1)
    with pytest.raises(ds.DeviceMismatchError, match="current GPU"):
        matrix @ vector
    assert (matrix.T.device.id, copy.deepcopy(matrix).device.id, matrix.nnz) == (1, 1, host.nnz)
    with ds.device(1):
        matrix *= 2
        matrix.data /= 2
        found = (abs(-matrix).T @ matrix)[1:3].sum(axis=0)
        assert_allclose(found.get(), (host.T @ host)[1:3].sum(axis=0))
        assert (matrix != pickle.loads(pickle.dumps(matrix))).nnz == 0
        assert xp.scipy.sparse.issparse(xp.scipy.sparse.coo_matrix(host))
        for error, attempt in (
            (TypeError, lambda: matrix @ numpy.ones(6)),
            (TypeError, lambda: matrix + host),
            (TypeError, lambda: matrix.tocoo()[0]),
            (ds.DeviceMismatchError, lambda: matrix @ ds.to_gpu(vector, 2)),
            (AttributeError, lambda: matrix.tolil()),
            (ValueError, lambda: matrix.asformat("dok")),
            (ValueError, lambda: matrix.asformat("bsr")),
            (ValueError, lambda: matrix.astype(int)),
        ):
            with pytest.raises(error):
                attempt()
