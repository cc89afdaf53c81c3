"""Tensors and JAX arrays keep their library."""

import dataclasses

import numpy
import pytest

import devicestack as ds
from devicestack._arrays.find_kind import kind_of, of_library

TABLE = numpy.arange(12, dtype="f4").reshape(4, 3)
EVERY_BFLOAT16 = numpy.arange(-(2**15), 2**15).astype("i2")


@dataclasses.dataclass
class Batch:
    x: object
    y: object


def test_tree_moves_and_each_array_keeps_its_library(library):
    array = library.array(TABLE)
    tree = Batch([array, array], TABLE)
    for device in (1, 2, -1):
        tree = ds.to_device(tree, device)
        assert isinstance(tree.x[0], library.array_type)
        assert not isinstance(tree.y, library.array_type)
        assert (library.place(tree.x[0]), ds.check_same_device(tree).id) == (device, device)
        assert tree.x[0] is tree.x[1]
        assert ds.to_device(tree, device) is tree
    assert tree.x[0].tolist() == TABLE.tolist()
    assert ds.to_cpu(array, copy=True) is not array


def test_mismatch_names_the_array(library):
    with pytest.raises(ds.DeviceMismatchError, match=r"t is on cuda:1.*a is on cuda:2.*to_device"):
        ds.check_same_device(t=ds.to_gpu(library.array(TABLE), 1), a=ds.to_gpu(TABLE, 2))


@pytest.mark.parametrize("axis", [0, -1])
def test_gather_undoes_split_and_load(library, axis):
    devices = [1, -1, 2]
    parts = ds.split_and_load({"x": library.array(TABLE)}, devices, axis, even_split=False)
    assert [library.place(part["x"]) for part in parts] == devices
    for target in (3, -1):
        whole = ds.gather(parts, target, axis)["x"]
        assert (library.place(whole), whole.tolist()) == (target, TABLE.tolist())


def test_list_of_arrays_is_one_array(library):
    first, second = ds.split_and_load(list(library.array(TABLE)), [1, 2])
    assert (library.place(first), second.tolist()) == (1, TABLE[2:].tolist())


def test_gather_stacks_each_devices_sum(library):
    parts = ds.split_and_load(library.array(TABLE), [1, -1])
    sums = ds.gather(ds.map_devices(lambda x: x.sum(), [1, -1], parts), 2)
    assert (library.place(sums), sums.tolist()) == (2, [15, 51])


def test_gather_refuses_parts_of_two_libraries(library):
    with pytest.raises(ValueError, match=r"parts\[1\] has a numpy.ndarray"):
        ds.gather([library.array(TABLE), TABLE])


def test_bfloat16_keeps_its_bits(library):
    array = library.bfloat16(EVERY_BFLOAT16)
    back = ds.to_cpu(ds.gather(ds.split_and_load(array, [1, 2]), 3))
    assert back.dtype == array.dtype
    assert library.bits(back) == EVERY_BFLOAT16.tolist()


@pytest.mark.parametrize("device", [-1, 2])
def test_bfloat16_crosses_through_integers(library, device):
    rows = list(library.bfloat16(EVERY_BFLOAT16.reshape(4, -1)))
    kind = kind_of(rows[0])
    view, name = kind.host_view(rows[0])
    stacked = kind.stack(rows, numpy.empty((4, *view.shape), view.dtype))
    adopted = of_library(library.name).adopt(ds.to_device(stacked, device), name)
    assert (library.place(adopted), adopted.dtype) == (device, rows[0].dtype)
    assert library.bits(ds.to_cpu(adopted).reshape(-1)) == EVERY_BFLOAT16.tolist()


@pytest.mark.parametrize("array", [TABLE[::-1], TABLE.astype(">f4"), numpy.broadcast_to(1, 3)])
def test_any_layout_is_adopted(library, array):
    assert of_library(library.name).adopt(array).tolist() == array.tolist()


def test_dlpack_in_both_directions(library):
    theirs = library.from_dlpack(ds.to_gpu(TABLE, 2))
    assert (library.place(theirs), theirs.tolist()) == (2, TABLE.tolist())
    for device in (2, 1, -1):
        for convert in (ds.xp.from_dlpack, ds.xp.asarray):
            ours = convert(theirs, device=device)
            assert not isinstance(ours, library.array_type)
            assert (ds.get_device_from_array(ours).id, ours.tolist()) == (device, TABLE.tolist())
    assert ds.xp.zeros_like(theirs).device.id == 2


def test_dlpack_without_a_library_names_the_fix(virtual):
    with pytest.raises(BufferError, match="libraries="):
        ds.to_gpu(TABLE).__dlpack__()


def test_numpy_fallback(library):
    double = ds.numpy_fallback(lambda x: (x * 2, numpy.asarray(x) * 2))
    result = double(ds.to_gpu(library.array(TABLE), 1))
    assert ds.check_same_device(result).id == 1
    assert result[0].tolist() == result[1].tolist() == (TABLE * 2).tolist()
