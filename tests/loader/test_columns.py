"""A column has one form in every batch, and a null is never a value."""

import decimal
import io

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import devicestack as ds
from devicestack import DeviceLoader
from support import need

BIG = 2**53 + 1


def as_library(library, table):
    if library == "pandas":
        return table.to_pandas(types_mapper=need("pandas").ArrowDtype)
    return need("polars").from_arrow(table, rechunk=False) if library == "polars" else table


def chunked(values, kind=None, size=2):
    arrow = need("pyarrow")
    whole = values if hasattr(values, "type") else arrow.array(values, kind)
    chunks = [whole[start : start + size] for start in range(0, len(whole), size)]
    return arrow.table({"c": arrow.chunked_array(chunks)})


def plain(value):
    """As Python values, with None for each way of saying that one is missing."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list):
        return list(map(plain, value))
    return None if value != value else value


def form(batch):
    return type(batch), getattr(batch, "dtype", None), getattr(batch, "shape", ())[1:]


def load(table, rows=([3, 0], [1], [2, 2])):
    """Each row's value, and the one form of the batches."""
    batches = [batch["c"] for batch in DeviceLoader(table, batch_sampler=rows)]
    (only,) = set(map(form, batches))
    pairs = zip(rows, map(plain, batches), strict=True)
    found = {row: value for each in pairs for row, value in zip(*each, strict=True)}
    return [found[row] for row in sorted(found)], only


MASKED, ARRAY = numpy.ma.MaskedArray, numpy.ndarray
CASES = {
    "integers": ([BIG, None, 3, 4], None, MASKED),
    "flags": ([True, None, False, True], None, MASKED),
    "floats": ([0.5, None, 1.5, 2.5], None, ARRAY),
    "text": (["a", None, "b", ""], None, ARRAY),
    "string_view": (["a", None, "b" * 30, ""], lambda arrow: arrow.string_view(), ARRAY),
    "decimals": ([decimal.Decimal(n) for n in (1, 2, BIG, 4)], None, ARRAY),
    "structs": (
        [{"a": BIG, "b": 0.5}, {"a": None, "b": 1.0}, None, {"a": 1, "b": 2.0}],
        None,
        ARRAY,
    ),
    "embeddings": ([[1.0, 2.0]] * 4, None, ARRAY),
    "null element": ([[BIG, 1], [2, None], [3, 4], [5, 6]], None, MASKED),
    "null row": ([[1.0, 2.0], None, [3.0, 4.0], [5.0, 6.0]], None, list),
    "ragged": ([[BIG], [1, 2], [], [3]], None, list),
    "nested": ([[[1], [2]], [[3], [4]]] * 2, None, ARRAY),
    "nested ragged": ([[[1], [2, 3]], [[4], None]] * 2, None, list),
    "words": ([["a"], ["b", None], [], None], None, list),
    "fixed": ([[BIG, None]] * 4, lambda arrow: arrow.list_(arrow.int64(), 2), MASKED),
    "fixed null row": ([[BIG, 1], None] * 2, lambda arrow: arrow.list_(arrow.int64(), 2), list),
}


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("library", ["arrow", "pandas", "polars"])
@pytest.mark.parametrize("case", CASES)
def test_values_are_exact_in_one_form(case, library, size):
    values, kind, expected = CASES[case]
    table = as_library(library, chunked(values, kind and kind(need("pyarrow")), size))
    found, (cls, _, _) = load(table)
    assert (found, cls) == (values, expected)
    assert [plain(row["c"]) for row in DeviceLoader(table)] == values


@pytest.mark.parametrize("reader", ["pyarrow.parquet", "pandas", "polars"])
@pytest.mark.parametrize("values", [["cat", None, "dog", None], [BIG, None, 7, None]])
def test_categories_keep_their_nulls_through_parquet(tmp_path, reader, values):
    arrow, parquet = need("pyarrow"), need("pyarrow.parquet")
    table = arrow.table({"c": arrow.array(values).dictionary_encode()})
    assert load(chunked(table["c"].chunk(0)))[0] == values
    if isinstance(values[0], str):
        parquet.write_table(table, tmp_path / "a.parquet", row_group_size=2)
        read = parquet.read_table if "." in reader else need(reader).read_parquet
        assert load(read(tmp_path / "a.parquet"))[0] == values


def test_pandas_own_columns():
    pandas = need("pandas")
    ragged = [numpy.ones(1), numpy.ones(1), numpy.ones(2), numpy.ones(1)]
    for column, values, cls in (
        (pandas.Categorical([7, None, 9, 7]), [7, None, 9, 7], MASKED),
        (pandas.array(["a", None, "b", "c"], "string[python]"), ["a", None, "b", "c"], ARRAY),
        (pandas.array([0.5, None, 1, 2], "Float32"), [0.5, None, 1, 2], ARRAY),
        (ragged, [[1], [1], [1, 1], [1]], list),
        ([None, *[numpy.ones(1)] * 3], [None, [1], [1], [1]], list),
    ):
        found, (kind, _, _) = load(pandas.DataFrame({"c": column}))
        assert (found, kind) == (values, cls)


def test_columns_of_a_fixed_shape(virtual):
    arrow, polars, data = need("pyarrow"), need("polars"), numpy.arange(24.0).reshape(4, 2, 3)
    tensors = chunked(arrow.FixedShapeTensorArray.from_numpy_ndarray(data))
    for table in (tensors, polars.DataFrame({"c": data})):
        assert load(table) == (data.tolist(), (ARRAY, data.dtype, (2, 3)))
    floats = polars.DataFrame({"c": [[1, 2], None] * 2}, {"c": polars.Array(polars.Float32, 2)})
    assert load(floats) == ([[1, 2], [None, None]] * 2, (ARRAY, "f4", (2,)))
    (batch,) = DeviceLoader(floats.cast(polars.Array(polars.Int64, 2)), batch_size=4, device=1)
    assert (batch["c"][0].device.id, batch["c"][1]) == (1, None)


def test_streams_of_tables_put_their_numbers_on_the_gpu(virtual):
    text = io.StringIO("a,b\n1,2\n3,4\n5,6\n")
    chunks = need("pandas").read_csv(text, chunksize=2, dtype_backend="pyarrow")
    batches = list(DeviceLoader(chunks, device=1))
    assert [(x.device.id, x.tolist()) for x in batches] == [(1, [[1, 2], [3, 4]]), (1, [[5, 6]])]
    table = need("pyarrow").table({"e": [[1.0, 2.0]] * 3, "text": list("abc")})
    for batch in DeviceLoader(iter(table.to_batches(2)), device=1):
        assert (batch["e"].device.id, batch["e"].shape[1:]) == (1, (2,))
        assert ds.get_device_from_array(batch["text"]) is ds.cpu()


@settings(max_examples=40)
@given(
    st.sampled_from(["arrow", "polars"]),
    st.sampled_from([int, str, lambda n: [n] * (n % 3), lambda n: n % 5 or None]),
    st.integers(1, 150),
    st.lists(st.integers(-150, 149), min_size=1, max_size=9),
    st.sampled_from([1, 40]),
)
def test_any_rows_of_any_chunks(library, value, size, rows, times):
    values = list(map(value, range(150)))
    (batch,) = DeviceLoader(
        as_library(library, chunked(values, size=size)), batch_sampler=[rows * times], workers=0
    )
    assert plain(batch["c"]) == [values[row] for row in rows * times]


def test_writing_to_a_batch_leaves_the_table_alone():
    for library in ("arrow", "pandas", "polars"):
        for values in ([1, 2], [[1], [2]], [[1], [2, 3]]):
            loader = DeviceLoader(as_library(library, chunked(values)), batch_size=2)
            batch = next(iter(loader))["c"]
            (batch[0] if isinstance(batch, list) else batch)[...] = 0
            assert plain(next(iter(loader))["c"]) == values
