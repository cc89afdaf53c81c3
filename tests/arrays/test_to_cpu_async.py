"""`to_cpu_async`."""

import asyncio
import collections
import ctypes
import gc
import logging
import threading

import numpy
import pytest
from numpy.testing import assert_array_equal

import devicestack as ds
from devicestack._arrays import copy_threads
from devicestack._backends.cuda import capture
from support import WAIT, eventually, installed, need, python, values

GRID = numpy.arange(24.0).reshape(2, 3, 4)
Pair = collections.namedtuple("Pair", "left right")


def noise(size, seed=0):
    return numpy.frombuffer(numpy.random.default_rng(seed).bytes(size), "u1")


def test_it_gives_what_to_cpu_gives(gpus, run, caplog):
    arrays = [GRID, numpy.asfortranarray(GRID), numpy.array(3.5), numpy.empty((0, 3), "i2")]
    here, there = ds.to_gpu(arrays, gpus[1]), ds.to_gpu(GRID > 9, gpus[2])
    tree = {"all": here, "pair": Pair(there, here[0]), "host": GRID, "name": "a"}
    with caplog.at_level(logging.DEBUG, "devicestack.transfers"):
        found = run(ds.to_cpu_async(tree))
    for each, array in zip([*found["all"], found["pair"].left], [*arrays, GRID > 9], strict=True):
        assert_array_equal(each, array, strict=True)
        assert (type(each), each.flags.f_contiguous) == (numpy.ndarray, array.flags.f_contiguous)
    assert found["pair"].right is found["all"][0]
    assert (found["host"] is GRID, found["name"], gpus.landed()) == (True, "a", 0)
    assert [record.args[0] for record in caplog.records] == [192, 192, 8, 0, 24]
    assert run(ds.to_cpu_async(arrays)) is arrays


def test_what_would_stay_behind_is_named_at_the_call(gpus):
    foreign = type("Foreign", (), {"__dlpack_device__": lambda self: (2, 0)})()
    with pytest.raises(TypeError, match=r"tree\['x'\]"):
        ds.to_cpu_async({"x": foreign})


def test_strided_view_and_sparse_matrix(computing_gpus):
    matrix = need("scipy.sparse").csr_matrix(GRID[0])
    array, sparse = ds.to_gpu([GRID, matrix], computing_gpus[1])
    view, back = asyncio.run(ds.to_cpu_async([array[:, ::2, ::-1], sparse]))
    assert_array_equal(view, GRID[:, ::2, ::-1])
    assert (type(back), (back != matrix).nnz) == (type(matrix), 0)


def test_arrays_that_span_and_share_buffers(cupy_gpus):
    sizes = [5, 2 * copy_threads.BUFFER_BYTES + 3, 7, copy_threads.BUFFER_BYTES - 15, 1, 100]
    arrays = [noise(size, size) for size in sizes]
    moved = [ds.to_gpu(array, cupy_gpus[at // 5]) for at, array in enumerate(arrays)]
    found = asyncio.run(ds.to_cpu_async(moved))
    assert all(map(numpy.array_equal, found, arrays))


class Box:
    def __init__(self, array):
        self.array = array

    def __to_device__(self, device):
        self.thread, self.array = threading.current_thread(), ds.to_device(self.array, device)
        return self


def labelled(array):
    return need("xarray").DataArray(array)


@pytest.mark.parametrize("wrap", [lambda array: array, Box, labelled])
@pytest.mark.parametrize("library", ["asyncio", "trio"])
def test_other_tasks_run_while_the_stream_is_busy(cupy_gpus, library, wrap):
    gpus, found = cupy_gpus, []

    async def fetch():
        with ds.device(gpus[1], stream="new"):
            gpus.module.empty(1 << 16, "u1")  # so that the pool need not ask CUDA while it is held
            array, expected = gpus.late_write()
            leaf = wrap(array)
            held.append(gpus.hold())
            result = await ds.to_cpu_async(leaf)
        assert getattr(result, "thread", threading.current_thread()) is threading.current_thread()
        host = numpy.asarray(getattr(result, "array", result))
        found.append(set(host.tolist()) == expected)

    async def release(sleep):
        while not held:
            await sleep(0)
        found.append("ran first")
        held[0].set()

    async def with_asyncio():
        await asyncio.gather(fetch(), release(asyncio.sleep))

    async def with_trio():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(fetch)
            nursery.start_soon(release, trio.sleep)

    wrap(GRID)  # it may skip
    held, trio = [], need("trio") if library == "trio" else None
    trio.run(with_trio) if trio else asyncio.run(with_asyncio())
    assert found == ["ran first", True]


def test_array_may_be_overwritten_and_dropped_after_the_call(cupy_gpus):
    with ds.device(cupy_gpus[1]), cupy_gpus.module.cuda.Stream(non_blocking=True) as stream:
        array, expected = cupy_gpus.late_write()
        fetching = ds.to_cpu_async(array)
        array.data.memset_async(0, array.nbytes, stream)
        del array
    assert values(asyncio.run(fetching)) == expected


def test_busy_stream_does_not_delay_anothers_fetch(simulated):
    async def main():
        with ds.device(1, stream="new"):
            array, expected = simulated.late_write()
            return values(await ds.to_cpu_async(array)) == expected

    with ds.device(1), simulated.module.cuda.Stream(non_blocking=True):
        slow, release = ds.to_gpu(GRID), simulated.hold()
        fetches = [ds.to_cpu_async(slow) for _ in range(2 * copy_threads.MAX_THREADS)]

    async def both():
        waiting = asyncio.gather(*fetches)
        assert (await main(), waiting.done()) == (True, False)
        release.set()
        assert all(numpy.array_equal(each, GRID) for each in await waiting)

    asyncio.run(both())


@pytest.mark.parametrize("wrap", [lambda array: array, labelled])
def test_one_new_stream_does_not_wait_for_another(simulated, wrap):
    """A copy on the default stream would."""
    found = []

    async def fetch(opened, stalled):
        with ds.device(1, stream="new"):
            leaf = wrap(ds.to_gpu(GRID))
            opened.set()
            await stalled.wait()
            return await ds.to_cpu_async(leaf)

    async def main():
        opened, stalled = asyncio.Event(), asyncio.Event()
        fetching = asyncio.create_task(fetch(opened, stalled))
        await opened.wait()
        with ds.device(1, stream="new") as device:
            release = simulated.hold()
            stalled.set()
            found.extend([numpy.asarray(await fetching), device.stream.done])
            release.set()
            await device.wait()

    wrap(GRID)  # it may skip
    asyncio.run(main())
    assert (numpy.array_equal(found[0], GRID), found[1]) == (True, False)


@pytest.mark.parametrize("wrap", [lambda array: array, labelled])
def test_threads_excuse_themselves_from_captures(simulated, monkeypatch, wrap):
    """The simulator has no driver, so this keeps each thread's capture mode in its place."""
    modes, calls, bind = threading.local(), set(), simulated.machine._bind

    def exchange(pointer):
        mode = ctypes.cast(pointer, ctypes.POINTER(ctypes.c_int)).contents
        mode.value, modes.mode = getattr(modes, "mode", 0), mode.value
        return 0

    def note(call, *device):
        if threading.current_thread().name.startswith("devicestack") and call != "setDevice":
            calls.add((call, getattr(modes, "mode", 0)))
        return bind(call, *device)

    leaf = wrap(ds.to_gpu(GRID, 1))
    monkeypatch.setattr(capture, "_exchange_mode", lambda: exchange)
    monkeypatch.setattr(simulated.machine, "_bind", note)
    assert_array_equal(asyncio.run(ds.to_cpu_async(leaf)), GRID)
    relaxed = simulated.module.cuda.runtime.streamCaptureModeRelaxed
    assert ({mode for _, mode in calls}, ("memcpyAsync", relaxed) in calls) == ({relaxed}, True)


@pytest.mark.gpu
@pytest.mark.parametrize("leaf", ["array", "labelled", "tensor"])
@pytest.mark.parametrize("mode", ["Global", "ThreadLocal", "Relaxed"])
@pytest.mark.parametrize("non_blocking", [False, True])
def test_fetch_never_spoils_a_capture(real, request, leaf, mode, non_blocking):
    real.need_hardware("CUDA graphs")
    cupy, host = real.module, noise(3 * copy_threads.BUFFER_BYTES)
    if leaf == "tensor":
        tree = request.getfixturevalue("torch_cuda").tensor(host, device="cuda:0")
    else:
        tree = labelled(ds.to_gpu(host, 0)) if leaf == "labelled" else ds.to_gpu(host, 0)
    counter, stream = cupy.zeros(8), cupy.cuda.Stream(non_blocking=non_blocking)
    counter += 1
    cupy.cuda.Device().synchronize()

    async def main():
        real.stall()
        fetching = ds.to_cpu_async(tree)
        stream.begin_capture(getattr(cupy.cuda.runtime, f"streamCaptureMode{mode}"))
        try:
            with stream:
                cupy.add(counter, 1, out=counter)
            return await fetching
        finally:
            stream.end_capture().launch(stream)
            stream.synchronize()

    assert numpy.array_equal(asyncio.run(main()), host)
    assert values(counter) == {2}


@pytest.fixture
def paused(simulated, monkeypatch):
    """Stops the first copy into a pinned buffer just before it writes there."""
    machine, pause = simulated.machine, threading.Barrier(2, timeout=WAIT)
    enqueue, firsts = machine._enqueue, [True]

    def enqueue_late(call, handle, work):
        is_download = threading.current_thread().name == "devicestack-download"
        if is_download and call == "memcpyAsync" and firsts and firsts.pop():
            return enqueue(call, handle, lambda: (pause.wait(), pause.wait(), work()))
        return enqueue(call, handle, work)

    monkeypatch.setattr(machine, "_enqueue", enqueue_late)
    return pause


@pytest.mark.parametrize("library", ["asyncio", "trio"])
def test_cancelled_copy_keeps_its_buffer_and_its_source(simulated, paused, library):
    anyio, pool = need("anyio"), simulated.module.get_default_memory_pool()
    need(library)
    first, second = ds.to_gpu([noise(4096, 1), noise(4096, 2)], 0)
    gc.collect()
    used = pool.used_bytes()

    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(ds.to_cpu_async, first)
            await anyio.to_thread.run_sync(paused.wait)
            group.cancel_scope.cancel()
        gc.collect()
        assert (copy_threads._copiers._threads, pool.used_bytes()) == (1, used + 4096)
        idle = [channel._buffer.ptr for channel in copy_threads._copiers._idle_channels]
        found = await ds.to_cpu_async(second)
        paused.wait()
        return found, idle

    found, idle = anyio.run(main, backend=library)
    eventually(lambda: not copy_threads._copiers._threads)
    assert copy_threads._copiers._idle_channels[-1]._buffer.ptr not in idle
    assert_array_equal(found, noise(4096, 2))
    gc.collect()
    assert pool.used_bytes() == used


def test_cancelling_at_any_moment_spoils_no_other_fetch(cupy_gpus):
    hosts = [noise(copy_threads.BUFFER_BYTES + 9, seed) for seed in range(2)]
    doomed, wanted = ds.to_gpu(hosts, cupy_gpus[1])

    async def main():
        for turns in range(0, 400, 50):
            task = asyncio.ensure_future(ds.to_cpu_async(doomed))
            for _ in range(turns + 1):
                await asyncio.sleep(0)
            task.cancel()
            assert numpy.array_equal(await ds.to_cpu_async(wanted), hosts[1])

    asyncio.run(main())


def test_pinned_memory_and_threads_are_bounded_whatever_is_kept(simulated):
    array, threads = ds.to_gpu(noise(1 << 20), 1), set()
    before = simulated.machine.pinned_bytes()

    async def main():
        fetches = asyncio.gather(*(ds.to_cpu_async(array) for _ in range(40)))
        while not fetches.done():
            threads.add(copy_threads._copiers._threads)
            await asyncio.sleep(0)
        return fetches.result()

    kept = asyncio.run(main())
    assert all(numpy.array_equal(each, noise(1 << 20)) for each in kept[::13])
    assert simulated.machine.pinned_bytes() - before <= 16 << 20
    assert max(threads) <= 4
    assert {simulated.machine.pointerGetMemoryType(each.ctypes.data) for each in kept} == {0}


def test_array_with_no_room_for_a_second_copy_still_arrives(simulated):
    pool = simulated.module.get_default_memory_pool()
    with ds.device(3):
        array = ds.to_gpu(noise(4 << 20))
        gc.collect()
        pool.free_all_blocks()
        simulated.machine.memory_per_gpu = pool.total_bytes() + (1 << 20)
    assert numpy.array_equal(asyncio.run(ds.to_cpu_async(array)), noise(4 << 20))


def test_failed_copy_is_raised_and_the_next_one_works(simulated, monkeypatch):
    array, enqueue = ds.to_gpu(GRID, 1), simulated.machine._enqueue

    def fail(call, handle, work):
        if threading.current_thread().name == "devicestack-download" and call == "memcpyAsync":
            raise simulated.module.cuda.runtime.CUDARuntimeError(1)
        return enqueue(call, handle, work)

    with monkeypatch.context() as patch:
        patch.setattr(simulated.machine, "_enqueue", fail)
        with pytest.raises(RuntimeError, match="InvalidValue"):
            asyncio.run(ds.to_cpu_async(array))
    assert_array_equal(asyncio.run(ds.to_cpu_async(array)), GRID)


@pytest.mark.parametrize(
    "choice", ["ds.set_default_device(2)", "ds.gpu(2).use()", "ds.patch_threads(), ds.gpu(2).use()"]
)
def test_no_context_on_a_gpu_that_was_not_named(choice):
    installed("xarray")
    script = f"""
        import asyncio, threading, numpy, xarray, devicestack as ds
        {choice}
        async def main():
            with ds.device(2, stream="new"):
                array = ds.to_gpu(numpy.arange(2))
                return await ds.to_cpu_async([array, xarray.DataArray(array)])
        found = asyncio.run(main())
        for thread in set(threading.enumerate()) - {{threading.current_thread()}}:
            thread.join()
        print(*map(numpy.asarray, found), machine.contexts)
    """
    assert python(script, gpus=4) == "[0 1] [0 1] {2}"


@pytest.mark.gpu
def test_tensors_on_pytorchs_own_stream(real):
    torch = need("torch")
    if real.kind != "real" or not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor, model = torch.zeros(4096, device="cuda"), torch.nn.Linear(1, 1).cuda()
        torch.cuda._sleep(100_000_000)
        tensor.fill_(7)
        fetching = ds.to_cpu_async([tensor, model])
        tensor.fill_(0)
    found, model = asyncio.run(fetching)
    assert (found.is_cpu, set(found.tolist()), model.weight.is_cpu) == (True, {7}, True)
