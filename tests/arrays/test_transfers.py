import collections
import dataclasses
import gc
import types
import weakref

import numpy
import pytest
from numpy.testing import assert_array_equal

import devicestack as ds
from support import in_thread, need

GRID = numpy.arange(24.0).reshape(2, 3, 4)
LAYOUTS = {
    "0-d": numpy.array(3.5),
    "empty": numpy.empty((0, 3)),
    "strided": GRID[:, ::2, 1:],
    "reversed": GRID[::-1],
    "fortran": numpy.asfortranarray(GRID),
    "read-only": numpy.broadcast_to(GRID[0, 0], (5, 4)),
    "swapped": GRID.astype(">f4"),
    "swapped 0-d": numpy.array(7, ">i8"),
    "unaligned": numpy.frombuffer(bytes(range(17)), "i4", offset=1),
}
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    value: object
    hidden: object = dataclasses.field(init=False, default=None)


class Attributes(dict):
    def __init__(self, *args):
        super().__init__(*args)
        self.__dict__ = self


def round_trip(gpus, array):
    first = ds.to_gpu(array, gpus[1])
    second = ds.to_device(first, gpus[2], copy=True)
    assert (first.device.id, second.device.id, gpus.landed()) == (gpus[1], gpus[2], 0)
    back = ds.to_cpu(second)
    assert type(back) is numpy.ndarray
    return back


@pytest.mark.parametrize("dtype", "?bhilqBHILQefdFD")
def test_every_dtype_is_exact(gpus, dtype):
    noise = numpy.random.default_rng(0).integers(0, 2 if dtype == "?" else 256, 160, "u1")
    back = round_trip(gpus, noise.view(dtype))
    assert (back.dtype, back.tobytes()) == (dtype, noise.tobytes())


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_is_exact(gpus, name):
    array = LAYOUTS[name]
    back = round_trip(gpus, array)
    assert_array_equal(back, array.astype(array.dtype.newbyteorder("=")), strict=True)
    assert back.flags.f_contiguous or name != "fortran"


def test_structured_dtype_moves_exactly_or_is_refused(cupy_gpus):
    array = numpy.array([(1, 2.5)], [("a", "i8"), ("b", "f8")])
    try:
        cupy_gpus.module.empty(1, array.dtype)
    except ValueError:
        with pytest.raises(TypeError, match="cannot hold"):
            ds.to_gpu(array)
    else:
        assert_array_equal(round_trip(cupy_gpus, array), array, strict=True)


def test_strided_gpu_view(computing_gpus):
    view = ds.to_gpu(GRID)[:, ::2, ::-1]
    assert_array_equal(round_trip(computing_gpus, view), GRID[:, ::2, ::-1])
    assert_array_equal(ds.to_cpu(view), GRID[:, ::2, ::-1])


def test_trees_keep_their_types_and_the_input(gpus):
    record = Record(GRID)
    object.__setattr__(record, "hidden", GRID)
    items = {"a": GRID}
    mappings = [
        collections.OrderedDict(items),
        collections.defaultdict(list, items),
        collections.UserDict(items),
        types.MappingProxyType(items),
        Attributes(items),
    ]
    tree = Pair([record, "text", None, numpy.float32(2)], mappings)
    moved = ds.to_gpu(tree, gpus[1])
    array = moved.left[0].value
    assert array.device.id == gpus[1]
    assert (type(moved), moved.left[1:]) == (Pair, ["text", None, 2])
    assert [type(each) for each in moved.right] == [type(each) for each in mappings]
    assert all(each["a"] is array for each in moved.right)  # moved once
    assert moved.left[0].hidden is moved.right[-1].a is array
    assert moved.right[1].default_factory is list
    assert record.value is GRID
    assert all(each["a"] is GRID for each in mappings)


def test_array_in_place_is_the_same_object_unless_copied(gpus):
    for device in ("cpu", gpus[1]):
        array = ds.to_device(GRID, device)
        with ds.device(device):
            assert ds.to_device([array])[0] is array
            copy = ds.to_device(array, copy=True)
        assert copy is not array
        assert_array_equal(ds.to_cpu(copy), GRID)


def test_to_gpu_means_the_nearest_gpu(gpus):
    with ds.device(gpus[2]), ds.device("cpu"):
        assert ds.to_gpu(GRID).device.id == gpus[2]
    with pytest.raises(ds.InvalidDeviceError, match="to_device"):
        ds.to_gpu(GRID, "cpu")
    with pytest.raises(ds.DeviceUnavailableError):
        ds.to_gpu([], 64)


def test_object_that_moves_itself(gpus):
    @dataclasses.dataclass
    class Model:
        where: object

        def __to_device__(self, device):
            return Model(device)

    assert ds.to_gpu({"m": Model(None)}, gpus[1]) == {"m": Model(ds.gpu(gpus[1]))}
    with pytest.raises(TypeError, match="returned None"):
        ds.to_cpu(type("InPlace", (), {"__to_device__": lambda self, device: None})())


@pytest.mark.parametrize(
    "leaf",
    [
        numpy.array(["a"]),
        numpy.array([None]),
        numpy.zeros(1, "M8[s]"),
        numpy.ma.array([1], mask=[True]),
        type("Foreign", (), {"__dlpack_device__": lambda self: (1, 0)})(),
    ],
)
def test_what_would_stay_behind_is_named(gpus, leaf):
    with pytest.raises(TypeError, match=r"tree\['x'\].right.value"):
        ds.to_gpu({"x": Pair(GRID, Record(leaf))})


@pytest.mark.parametrize("top", [object(), "text", {1, 2}, iter([GRID])])
def test_unknown_object_at_the_top(top):
    with pytest.raises(TypeError, match="__to_device__"):
        ds.to_cpu(top)


def test_cycle_and_depth():
    deep = GRID
    for _ in range(100):
        deep = [deep]
    assert ds.to_cpu(deep, copy=True) is not deep
    cycle = {}
    cycle.update(a=cycle, b=cycle)
    for tree in ([deep], cycle):
        with pytest.raises(ValueError, match="100 levels"):
            ds.to_cpu(tree)


def busy_stream(gpus, gpu, array):
    """A non-blocking stream on `gpu`, and an array there that it has yet to fill."""
    cupy = gpus.module
    with ds.device(gpu):
        values = ds.to_gpu(array)
        ds.gpu(gpu).synchronize()
        stream = cupy.cuda.Stream(non_blocking=True)
        with stream:
            pending = cupy.empty_like(values)
            gpus.stall()
            pending.data.copy_from_device_async(values.data, values.nbytes, stream)
    return stream, pending, values


def test_copies_follow_the_sources_stream_and_precede_the_targets(cupy_gpus):
    gpus, cupy = cupy_gpus, cupy_gpus.module
    stream, pending, _values = busy_stream(gpus, gpus[1], GRID)
    with ds.device(gpus[1]), stream, ds.device(gpus[2]), cupy.cuda.Stream(non_blocking=True) as own:
        if gpus.count == 1:
            own.wait_event(stream.record())
        moved = ds.to_gpu(pending, copy=True)
        assert_array_equal(ds.to_cpu(moved), GRID)


def test_later_write_to_the_source_does_not_overtake_the_copy(simulated):
    stream, pending, _values = busy_stream(simulated, 1, GRID)
    syncs = simulated.machine.calls["deviceSynchronize"]
    with ds.device(1), stream:
        moved = ds.to_gpu(pending, 2)
        pending.data.memset_async(0, pending.nbytes, stream)
        stream.synchronize()
    assert_array_equal(ds.to_cpu(moved), GRID)
    assert simulated.machine.calls["deviceSynchronize"] == syncs


def test_source_lives_until_it_has_been_read(simulated):
    cupy = simulated.module
    stream, pending, _values = busy_stream(simulated, 1, GRID)
    stream.synchronize()
    moved, source = ds.to_gpu(pending, 2), weakref.ref(pending)
    del pending
    with ds.device(1), stream:
        cupy.zeros(GRID.shape)  # would take the freed block
        stream.synchronize()
    assert_array_equal(ds.to_cpu(moved), GRID)
    assert source() is None


@pytest.mark.parametrize("pinned", [False, True])
def test_host_array_may_be_overwritten_at_once(cupy_gpus, pinned):
    cupy = cupy_gpus.module
    block = cupy.cuda.alloc_pinned_memory(GRID.nbytes) if pinned else bytearray(GRID.nbytes)
    host = numpy.frombuffer(block, float, GRID.size)
    host[:] = GRID.ravel()
    with cupy.cuda.Stream(non_blocking=True):
        cupy_gpus.stall()
        moved = ds.to_gpu(host)
        host[:] = 0
        assert_array_equal(ds.to_cpu(moved), GRID.ravel())


@pytest.mark.parametrize("source", ["cpu", 1])
def test_out_of_memory_halfway_leaks_nothing(simulated, source):
    cupy, pool = simulated.module, simulated.module.get_default_memory_pool()
    tree = ds.to_device([numpy.full(1 << 18, at) for at in range(4)], source)
    gc.collect()
    with ds.device(3):
        pool.free_all_blocks()
        used = pool.used_bytes()
        simulated.machine.memory_per_gpu = pool.total_bytes() + (5 << 20)
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError) as still_held:
            ds.to_gpu(tree)
        assert (pool.used_bytes(), bool(still_held)) == (used, True)
    assert [int(each[-1]) for each in ds.to_cpu(tree)] == [0, 1, 2, 3]
    assert simulated.landed() == 0


def test_plain_thread(gpus):
    assert in_thread(lambda: round_trip(gpus, GRID)).shape == GRID.shape


def test_rebuilt_nodes_keep_all_that_they_held(gpus):
    class Encoding(collections.UserDict):
        def __init__(self, data, note):
            super().__init__(data)
            self.note = note

    class Result(Pair):
        def __new__(cls, both):
            return super().__new__(cls, *both)

    attrs = need("attrs")
    result = Result((GRID, 1))
    result.note = "kept"
    frozen = attrs.make_class("Frozen", ["_x"], frozen=True, slots=True)(GRID)
    tree = [Encoding({"x": GRID}, "kept"), result, frozen, types.SimpleNamespace(x=GRID)]
    moved = ds.to_gpu(tree, gpus[1])
    assert list(map(type, moved)) == list(map(type, tree))
    assert moved[0]["x"] is moved[1].left is moved[2]._x is moved[3].x is not GRID
    assert (moved[0].note, moved[1].note) == ("kept", "kept")
    assert tree[0]["x"] is tree[3].x is GRID


@pytest.mark.gpu
def test_strided_view_leaves_a_stream_that_use_set(real):
    real.need_kernels()

    def work():
        used = real.module.cuda.Stream().use()
        ds.to_cpu(ds.to_gpu(GRID)[:, ::2])
        return real.module.cuda.get_current_stream() is used

    assert in_thread(work)


def test_copies_between_gpus_use_the_call_that_every_pool_allows(simulated):
    before = simulated.machine.calls["memcpyPeerAsync"]
    round_trip(simulated, GRID)
    assert simulated.machine.calls["memcpyPeerAsync"] == before + 1


def test_bfloat16_moves_exactly_or_is_refused(gpus):
    array = numpy.arange(2**16).astype("u2").view(need("ml_dtypes").bfloat16)
    if gpus.kind != "virtual" and gpus.module.__version__.startswith("13."):
        with pytest.raises(TypeError, match="cannot hold"):
            ds.to_gpu(array)
    else:
        back = round_trip(gpus, array)
        assert (back.dtype, back.tobytes()) == (array.dtype, array.tobytes())
