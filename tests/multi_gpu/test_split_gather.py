import dataclasses
import threading

import numpy
import pytest
from numpy.testing import assert_array_equal

import devicestack as ds
from support import FREE_THREADED, WAIT, eventually

TABLE = numpy.arange(30).reshape(5, 6)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_split_and_load(gpus, axis):
    devices = [gpus[1], -1, gpus[2]]
    parts = ds.split_and_load(TABLE, devices, axis, even_split=axis != 0)
    assert [ds.get_device_from_array(part).id for part in parts] == devices
    for part, expected in zip(parts, numpy.array_split(TABLE, 3, axis), strict=True):
        assert_array_equal(ds.to_cpu(part), expected)


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ((TABLE, ["cpu"] * 2), ValueError, "even_split=False"),
        ((TABLE, []), ValueError, "empty"),
        ((TABLE, 1), TypeError, "list of devices"),
        ((TABLE, ["cpu"], 2), ValueError, "axis=2"),
        ((None, ["cpu"]), TypeError, "array"),
    ],
)
def test_bad_split(arguments, error, text):
    with pytest.raises(error, match=text):
        ds.split_and_load(*arguments)


def test_map_devices_runs_side_by_side_and_in_order(gpus):
    together = threading.Barrier(3, timeout=WAIT)

    def work(letter):
        together.wait()
        return letter, *gpus.both()

    with ds.device(gpus[3]):
        results = ds.map_devices(work, [gpus[2], gpus[1], "cpu"], "abc")
    assert results == [("a", gpus[2], gpus[2]), ("b", gpus[1], gpus[1]), ("c", -1, gpus[3])]
    with pytest.raises(ValueError, match="2 items for 1 devices"):
        ds.map_devices(work, ["cpu"], "ab")


def test_failures_come_as_one_group(gpus):
    with pytest.raises(ExceptionGroup) as caught:
        ds.map_devices(lambda n: 1 / n, [0, "cpu", gpus[1]], [0, 1, None])
    assert [type(each) for each in caught.value.exceptions] == [ZeroDivisionError, TypeError]
    assert "cuda:0" in caught.value.exceptions[0].__notes__[0]


def test_inputs_and_results_are_safe_on_the_callers_own_stream(cupy_gpus):
    cupy, gpu = cupy_gpus.module, cupy_gpus[1]

    def duplicate(array):
        copy = cupy.empty_like(array)
        copy.data.copy_from_device_async(array.data, array.nbytes)
        return copy

    with ds.device(gpu), cupy.cuda.Stream(non_blocking=True):
        cupy_gpus.stall()
        array = ds.to_gpu(TABLE + 1000)
        (result,) = ds.map_devices(duplicate, [gpu], [array])
        assert_array_equal(ds.to_cpu(result), TABLE + 1000)


@dataclasses.dataclass
class Batch:
    x: object
    more: object


@pytest.mark.parametrize("target", [-1, 1, 3])
def test_gather_undoes_split_and_load(gpus, target):
    tree = Batch(TABLE, ({"y": TABLE[:, 0] / 2, "names": list("abcde"), "scale": 2}, None))
    parts = ds.split_and_load(tree, [gpus[1], -1, gpus[2]], even_split=False)
    assert [part.more[0]["names"] for part in parts] == [["a", "b"], ["c", "d"], ["e"]]
    assert [ds.check_same_device(part).id for part in parts] == [gpus[1], -1, gpus[2]]
    whole = ds.gather(parts, target if target < 0 else gpus[target])
    assert ds.check_same_device(whole).id == (target if target < 0 else gpus[target])
    assert repr(ds.to_cpu(whole)) == repr(tree)


@pytest.mark.parametrize("devices", [[-1, -1], [1, 2], [-1, 1]])
@pytest.mark.parametrize("target", [-1, 1])
def test_gather_along_another_axis(computing_gpus, devices, target):
    devices, (target,) = (
        [n if n < 0 else computing_gpus[n] for n in x] for x in (devices, [target])
    )
    whole = ds.gather(ds.split_and_load(TABLE, devices, axis=-1), target, axis=-1)
    assert ds.get_device_from_array(whole).id == target
    assert_array_equal(ds.to_cpu(whole), TABLE, strict=True)


def test_tuple_is_a_tree_and_a_list_is_one_array():
    x, y = numpy.arange(4), numpy.arange(4, 8)
    assert repr(ds.split_and_load((x, y), "cpu cpu")) == repr([(x[:2], y[:2]), (x[2:], y[2:])])
    assert repr(ds.split_and_load([x, y], "cpu cpu")) == repr([x[None], y[None]])
    assert repr(ds.split_and_load((0, 1, 2, 3), "cpu cpu")) == repr([x[:2], x[2:]])
    with pytest.raises(
        ValueError, match=r"\['x'\] has shape \(4,\) and array\['y'\] has shape \(2,"
    ):
        ds.split_and_load({"x": x, "y": y[:2]}, "cpu cpu")


@pytest.mark.parametrize(
    ("other", "text"),
    [
        ({"w": TABLE[:, :2], "n": 1}, r"parts\[0\]\['w'\] has shape \(5, 6\).*has shape \(5, 2\)"),
        ({"w": TABLE[0], "n": 1}, r"\['w'\] has shape \(5, 6\).*has shape \(6,\)"),
        ({"w": TABLE / 2, "n": 1}, "has dtype float64"),
        ({"w": None, "n": 1}, "has a NoneType"),
        ({"w": TABLE, "n": 2}, r"parts\[1\]\['n'\] has 2"),
        ({"w": TABLE}, r"with keys \['w'\]"),
    ],
)
def test_parts_that_do_not_match(other, text):
    with pytest.raises(ValueError, match=text):
        ds.gather([{"w": TABLE, "n": 1}, other])


def test_each_byte_is_copied_once(simulated):
    def copies(work):
        before = simulated.machine.calls.copy()
        result = work()
        made = simulated.machine.calls - before
        return result, sum(count for name, count in made.items() if name.startswith("memcpy"))

    tree = {"x": numpy.arange(8), "y": numpy.ones((8, 2))}
    parts = ds.split_and_load(tree, "0-3")
    assert [copies(lambda d=device: ds.gather(parts, d))[1] for device in ("cpu", 1)] == [8, 8]
    assert copies(lambda: ds.gather([tree, tree], 1))[1] == 4
    assert [copies(lambda t=each: ds.replicate(t, "0-3"))[1] for each in (tree, parts[0])] == [8, 8]


def test_replicas_share_nothing(computing_gpus):
    class InPlace:
        def __init__(self, array):
            self.array = array

        def __to_device__(self, device):
            self.array = ds.to_device(self.array, device)
            return self

    devices, weight = [-1, -1, computing_gpus[1], computing_gpus[1]], numpy.zeros(1)
    replicas = ds.replicate([weight, weight, InPlace(weight)], devices)
    for device, (first, tied, held) in zip(devices, replicas, strict=True):
        with ds.check_same_device(first, held.array) as found:
            first += 1
            held.array += 1
        assert (found.id, tied is first) == (device, True)
    assert {float(x[0]) for first, _, held in replicas for x in (first, held.array)} == {1}
    assert weight[0] == 0


def test_map_devices_names_a_bad_argument_and_frees_memory_at_once():
    def greedy(size):
        held = ds.xp.zeros(400, "u1")
        return held, ds.xp.zeros(size, "u1")

    with pytest.raises(TypeError, match=r"per_device_args\[0\] is int 5"):
        ds.map_devices(greedy, ["cpu"], 5)
    with ds.testing.virtual_gpus(2, memory=1000):
        with pytest.raises(ExceptionGroup) as still_held:
            ds.map_devices(greedy, [0, 1], [1, 700])
        assert still_held.group_contains(MemoryError)
        if FREE_THREADED:
            eventually(lambda: ds.memory_info(0).free == 1000)
        assert [ds.memory_info(gpu).free for gpu in (0, 1)] == [1000, 1000]


@pytest.mark.parametrize("wrap", [list, tuple, lambda numbers: {"x": numbers}])
def test_large_integers_are_not_rounded(gpus, wrap):
    numbers = [2**63 + 1, 2**60 + 1]
    whole = ds.gather(ds.split_and_load(wrap(numbers), [gpus[0], gpus[1]]), "cpu")
    assert (whole["x"] if isinstance(whole, dict) else whole).tolist() == numbers
    for mixed in ([2**63 + 1, -1], [[2**53 + 1], [0.5]]):
        with pytest.raises(ValueError, match="would be rounded"):
            ds.split_and_load(mixed, [gpus[0], gpus[1]])


def test_gather_stacks_parts_that_have_no_axis(gpus):
    parts = [numpy.float64(1), ds.to_gpu(numpy.array(2.0), gpus[1]), numpy.float64(1)]
    assert ds.to_cpu(ds.gather(parts, gpus[2])).tolist() == [1, 2, 1]
    equal = [{"sum": row.sum(), "all": row.all()} for row in numpy.ones((2, 3))]
    assert {k: v.tolist() for k, v in ds.gather(equal).items()} == {"sum": [3, 3], "all": [1, 1]}
    shared = ds.split_and_load({"x": TABLE[:4], "scale": numpy.float32(2)}, "cpu cpu")
    assert ds.gather(shared)["scale"].shape == ()
    with pytest.raises(ValueError, match="out of range"):
        ds.gather([TABLE, TABLE.sum(keepdims=True).reshape(())])
