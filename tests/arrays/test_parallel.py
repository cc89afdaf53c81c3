import threading

import numpy
import pytest
from numpy.testing import assert_array_equal

import devicestack as ds
from support import WAIT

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
        ((TABLE, "cpu"), TypeError, "list of devices"),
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
        array = ds.to_gpu(TABLE + 1000)
        (result,) = ds.map_devices(duplicate, [gpu], [array])
        assert_array_equal(ds.to_cpu(result), TABLE + 1000)
