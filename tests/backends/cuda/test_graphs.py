"""New streams beside CUDA graphs. A graph keeps every address that its capture used."""

import asyncio
import contextlib

import pytest

import devicestack as ds
from support import need, values

SIZE = 4096


@contextlib.contextmanager
def capturing(cupy, stream):
    runtime = cupy.cuda.runtime
    runtime.streamBeginCapture(stream.ptr, runtime.streamCaptureModeRelaxed)
    try:
        yield
    finally:
        if graph := runtime.streamEndCapture(stream.ptr):
            runtime.graphDestroy(graph)


def burst(gpus, count):
    """Open that many new streams at once. Returns an array from each."""

    async def request():
        with ds.device(gpus[1], stream="new"):
            array = gpus.module.empty(SIZE, "u1")
            await together.wait()
        return array

    async def main():
        return await asyncio.gather(*(request() for _ in range(count)))

    together = asyncio.Barrier(count)
    return asyncio.run(main())


@pytest.mark.parametrize("made", ["before the capture", "in the capture"])
def test_memory_that_a_capture_used_is_not_reused(cupy_gpus, made):
    cupy = cupy_gpus.module
    with ds.device(cupy_gpus[1], stream="new") as device:
        ds.empty_cache()
        box = [cupy.empty(SIZE, "u1")] if made == "before the capture" else []
        with capturing(cupy, device.stream):
            box = box or [cupy.empty(SIZE, "u1")]
            box[0].data.memset_async(1, SIZE)
            address = box.pop().data.ptr
    assert address not in [array.data.ptr for array in burst(cupy_gpus, 3)]
    ds.empty_cache(cupy_gpus[1])
    assert cupy.cuda.runtime.pointerGetAttributes(address).type == 2  # it is still GPU memory


@pytest.mark.gpu
def test_replay_leaves_later_arrays_alone(real):
    real.need_hardware("CUDA graphs")
    cupy = real.module
    with ds.device(0, stream="new") as device:
        x = cupy.ones(SIZE, "u1")
        y = (x + x) + x  # this compiles the kernel
        device.stream.begin_capture()
        y = (x + x) + x
        graph = device.stream.end_capture()
    with ds.device(0, stream="new"):
        later = [cupy.zeros(SIZE, "u1") for _ in range(8)]
        graph.launch()
    assert (values(y), set().union(*map(values, later))) == ({3}, {0})


def test_burst_frees_only_the_memory_of_our_own_streams(cupy_gpus):
    cupy = cupy_gpus.module
    with ds.device(cupy_gpus[1]):
        pool, own = cupy.get_default_memory_pool(), cupy.cuda.Stream(non_blocking=True)
        pool.free_all_blocks()
        with own:
            cupy.empty(64 << 20, "u1")  # as a graph's temporary, which the pool now caches
        burst(cupy_gpus, 40)
        burst(cupy_gpus, 1)
        assert 64 << 20 <= pool.free_bytes() < (64 << 20) + 34 * SIZE
        pool.free_all_blocks()


@pytest.mark.parametrize("another_scope_is_open", [False, True])
def test_new_stream_is_not_drawn_into_anothers_capture(
    cupy_gpus, another_scope_is_open, monkeypatch
):
    monkeypatch.setattr(need("devicestack._backends.cuda.reuse"), "MAX_HELD", 0)
    cupy, scope = cupy_gpus.module, ds.device(cupy_gpus[1], stream="new")
    with ds.device(cupy_gpus[1]):
        own = cupy.cuda.Stream(non_blocking=True)
    with scope if another_scope_is_open else contextlib.nullcontext():
        with ds.device(cupy_gpus[1], stream=own):
            with scope:
                x, expected = cupy_gpus.late_write()
            x = cupy_gpus.late_copy(x)  # `own` has yet to read the block that this frees
        with capturing(cupy, own), scope as device:
            assert not device.stream.is_capturing()
            written = [cupy_gpus.late_write() for _ in range(3)]
            assert [values(array) for array, _ in written] == [each for _, each in written]
    with ds.device(cupy_gpus[1], stream=own):
        assert values(x) == expected


def test_new_stream_inside_a_capture_joins_it(cupy_gpus):
    with ds.device(cupy_gpus[1]):
        own = cupy_gpus.module.cuda.Stream(non_blocking=True)
    with ds.device(cupy_gpus[1], stream=own), capturing(cupy_gpus.module, own):
        with ds.device(cupy_gpus[1], stream="new") as device:
            assert device.stream.is_capturing()
