"""What a batch holds, and where."""

import collections

import numpy
import pytest
from numpy.testing import assert_array_equal

import devicestack as ds
from devicestack import DeviceLoader
from support import need

TABLE = numpy.arange(20, dtype="f").reshape(10, 2)
Sample = collections.namedtuple("Sample", "features labels")


def where(tree):
    return ds.get_device_from_array(tree).id


@pytest.mark.parametrize("workers", [0, 3])
def test_default_collate(gpus, workers):
    items = [Sample(TABLE[n], {"n": n, "name": f"s{n}", "ok": numpy.True_}) for n in range(3)]
    items[1] = items[1]._replace(labels=dict(reversed(items[1].labels.items())))
    (batch,) = DeviceLoader(items, batch_size=4, device=gpus[1], workers=workers)
    assert {where(batch.features), where(batch.labels["n"]), where(batch.labels["ok"])} == {gpus[1]}
    features, labels = ds.to_cpu(batch)
    assert_array_equal(features, TABLE[:3], strict=True)
    assert (labels["n"].tolist(), labels["name"]) == ([0, 1, 2], ["s0", "s1", "s2"])
    assert gpus.landed() == 0


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        ([1, 2.5], [1.0, 2.5]),
        ([numpy.int8(1), 300], [1, 300]),
        ([numpy.ones(1, "i"), numpy.full(1, 0.5)], [[1.0], [0.5]]),
        ([2**63 + 1, 1], [2**63 + 1, 1]),
        ([2**63 + 1, -1], [2**63 + 1, -1]),
        ([None, "a"], [None, "a"]),
        ([numpy.ma.array([1], mask=[True]), numpy.ma.array([2])], [[None], [2]]),
    ],
)
def test_no_value_is_changed_by_stacking(items, expected):
    (batch,) = DeviceLoader(items, batch_size=2)
    assert (batch if isinstance(batch, list) else batch.tolist()) == expected


def test_gpu_arrays_of_two_dtypes_are_stacked_on_their_gpu(computing_gpus):
    gpu = computing_gpus[1]
    items = [ds.to_gpu(numpy.array([1], "i"), gpu), ds.to_gpu(numpy.array([0.5]), gpu)]
    (batch,) = DeviceLoader(items, batch_size=2, device=gpu)
    assert (where(batch), ds.to_cpu(batch).tolist()) == (gpu, [[1.0], [0.5]])


@pytest.mark.parametrize(
    ("odd", "text"),
    [
        (
            {"x": TABLE[:1, 0]},
            r"item\['x'\]: sample 2 has shape \(2,\), but sample 3 has shape \(1,\)",
        ),
        ({"y": TABLE[0]}, r"item: sample 2 .*\['x'\], but sample 3 .*\['y'\]"),
        ({"x": TABLE[0], "y": 1}, r"sample 3 .*\['x', 'y'\]"),
        ({"x": None}, r"item\['x'\].*sample 3 has a NoneType"),
        ({"x": numpy.array(["a", "b"])}, r"item\['x'\].*sample 3 has dtype"),
    ],
)
def test_mismatch_names_the_field_and_the_samples(odd, text):
    with pytest.raises(ValueError, match=text):
        list(DeviceLoader([{"x": TABLE[0]}] * 3 + [odd], batch_size=2))


@pytest.mark.parametrize(
    "kind", ["array", "strided", "swapped", "memmap", "list", "generator", "gpu"]
)
def test_sources(gpus, kind, tmp_path):
    numpy.save(tmp_path / "table.npy", TABLE)
    source = {
        "array": lambda: TABLE,
        "strided": lambda: numpy.asfortranarray(TABLE),
        "swapped": lambda: TABLE.astype(">f"),
        "memmap": lambda: numpy.load(tmp_path / "table.npy", mmap_mode="r"),
        "list": lambda: list(TABLE),
        "generator": lambda: (row for row in TABLE),
        "gpu": lambda: ds.to_gpu(TABLE, gpus[2]),
    }[kind]
    for device in (-1, gpus[1], gpus[2]):
        batches = list(DeviceLoader(source(), batch_size=4, device=device))
        assert {where(batch) for batch in batches} == {device}
        assert_array_equal(numpy.concatenate(ds.to_cpu(batches)), TABLE, strict=True)


def test_pytorch_datasets(gpus):
    torch = need("torch")
    pairs = torch.utils.data.TensorDataset(torch.from_numpy(TABLE), torch.arange(10))

    class Streaming(torch.utils.data.IterableDataset):
        def __len__(self):
            return 10

        def __iter__(self):
            return iter(pairs)

    for source in (pairs, Streaming()):
        loader = DeviceLoader(source, batch_size=10, device=gpus[1])
        ((x, y),) = loader
        assert (len(loader), where(y), ds.to_cpu(y).tolist()) == (1, gpus[1], list(range(10)))
        assert_array_equal(ds.to_cpu(x), TABLE, strict=True)
    assert where(next(iter(DeviceLoader(pairs, device=gpus[1])))) == gpus[1]


def test_items_as_batches_and_custom_collate(gpus):
    with ds.device(gpus[1]):
        plain = DeviceLoader([{"x": TABLE[:, ::-1], "n": 1}])
        custom = DeviceLoader(TABLE, batch_size=10, collate=lambda rows: {"x": numpy.flip(rows, 1)})
    for (batch,) in (plain, custom):
        assert where(batch) == gpus[1]
        assert_array_equal(ds.to_cpu(batch["x"]), TABLE[:, ::-1])


def test_dtype_that_a_gpu_cannot_hold(gpus):
    with pytest.raises(TypeError, match=r"batch\['x'\].*dtype"):
        list(DeviceLoader([{"x": numpy.ones(1, numpy.longdouble)}], batch_size=1, device=0))


@pytest.mark.parametrize("batched", [True, False])
def test_devices_get_one_slice_each(gpus, batched):
    devices = [gpus[1], gpus[2], -1]
    if batched:
        source, size = [(TABLE[n], str(n)) for n in range(5)], 4
    else:
        source, size = [(TABLE[:4], list("0123")), (TABLE[4:5], ["4"])], None
    steps = list(DeviceLoader(source, batch_size=size, devices=devices))
    assert [[where(x) for x, _ in step] for step in steps] == [devices] * 2
    assert [[names for _, names in step] for step in steps] == [
        [["0", "1"], ["2"], ["3"]],
        [["4"], [], []],
    ]
    assert_array_equal(numpy.concatenate([ds.to_cpu(x) for s in steps for x, _ in s]), TABLE[:5])


def test_tree_among_plain_values_is_not_listed():
    with pytest.raises(ValueError, match="sample 0 has a NoneType, but sample 1 has a dict"):
        list(DeviceLoader([None, {"x": TABLE}], batch_size=2))


def test_devices_need_equal_rows():
    with pytest.raises(ValueError, match=r"batch\[0\] has 10, batch\[1\] has 2"):
        list(DeviceLoader([(TABLE, TABLE[0])], devices=["cpu", "cpu"]))


@pytest.mark.parametrize("workers", [0, 4])
@pytest.mark.parametrize("source", [range(6), {0, 1, 2}])
def test_workers_run_under_the_scopes_of_construction(gpus, workers, source):
    def look(_):
        return *gpus.both(), len(ds.device_stack())

    with ds.device(gpus[1]), ds.device("cpu"):
        loader = DeviceLoader(source, transform=look, workers=workers, thread_safe=True)
    with ds.device(gpus[2]):
        assert {(batch, gpus.both()) for batch in loader} == {((-1, gpus[1], 2), (gpus[2],) * 2)}


def test_missing_gpu_is_refused_at_construction(gpus):
    with pytest.raises(ds.DeviceUnavailableError):
        DeviceLoader([1], device=64)


BIG = 2**53 + 1


def test_large_integers_are_never_rounded():
    assert list(DeviceLoader([BIG, 0.5], batch_size=2)) == [[BIG, 0.5]]
    late = numpy.array(["3000"], "M8[Y]"), numpy.array([0], "M8[ns]")
    for items in ([numpy.int64(BIG), 0.5], [numpy.array([BIG]), numpy.ones(1, "u8")], late):
        with pytest.raises(ValueError, match="would be rounded"):
            list(DeviceLoader(list(items), batch_size=2))


LABELS = [[0], [10, 11], [20], [30, 31]]


@pytest.mark.parametrize("count", [4, 2, 1])
@pytest.mark.parametrize(
    "collate",
    [
        lambda ns: (TABLE[ns], [LABELS[n] for n in ns]),
        lambda ns: [TABLE[ns], tuple(map(str, ns))],
        lambda ns: [TABLE[ns], TABLE[ns] + 1],
        lambda ns: {"x": TABLE[ns], "flat": numpy.array([x for n in ns for x in LABELS[n]], int)},
        lambda ns: {"time first": TABLE[ns].T, "total": sum(ns)},
        lambda ns: [{"x": TABLE[n], "n": n} for n in ns],
        lambda ns: {"x": TABLE[ns], "names": list(map(str, ns))},
    ],
)
def test_each_device_gets_its_own_samples_and_no_others(virtual, collate, count):
    (step,) = DeviceLoader(range(count), batch_size=4, collate=collate, devices=[1, 2])
    for share, own, gpu in zip(step, numpy.array_split(range(count), 2), (1, 2), strict=True):
        assert repr(ds.to_cpu(share)) == repr(collate(own.tolist()))
        assert where(share) == gpu or share == []


def test_collate_is_called_once_for_each_device_and_rows_stay_with_their_samples(virtual):
    def collate(items):
        calls.append(len(items))
        return numpy.concatenate(items)

    calls, samples = [], [numpy.arange(rows) for rows in (3, 1, 0, 0)]
    (step,) = DeviceLoader(samples, batch_size=4, collate=collate, devices=[0, 1])
    assert ([each.tolist() for each in step], calls) == ([[0, 1, 2, 0], []], [2, 2])


def test_container_that_cannot_hold_a_batch_names_collate():
    sample = need("xarray").Dataset({"t": ("x", [1.0, 2.0])})
    with pytest.raises(TypeError, match=r"xarray\.Dataset.*collate="):
        list(DeviceLoader([sample] * 2, batch_size=2))


def test_collate_that_takes_its_items_apart_and_cannot_make_an_empty_batch(virtual):
    def collate(items):
        return numpy.stack([item.pop("x") for item in items]), len(items)

    (step,) = DeviceLoader([{"x": TABLE[0]}], batch_size=2, collate=collate, devices=[1, 2])
    assert [x.shape for x, _ in step] == [(1, 2), (0, 2)]


@pytest.mark.parametrize("first", [TABLE[:2], ["a", "b"]])
def test_whole_batch_with_as_many_fields_as_rows(first):
    second = ["c", "d"] if isinstance(first, list) else [numpy.ones(1), numpy.ones(3)]
    (step,) = DeviceLoader([(first, second)], devices="cpu cpu")
    assert repr(step) == repr([(first[:1], second[:1]), (first[1:], second[1:])])


def test_whole_batches_with_ragged_fields_are_cut(virtual):
    batch = {"x": TABLE[:4], "labels": LABELS, "boxes": [numpy.array(each) for each in LABELS]}
    ((_, second),) = DeviceLoader([batch], devices=[1, 2])
    assert second["labels"] == [each.tolist() for each in second["boxes"]] == LABELS[2:]
    assert where(second["boxes"]) == 2
