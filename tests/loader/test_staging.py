"""Each wait on the way to the GPU has a test here that fails without it."""

import gc

import numpy
import pytest

import devicestack as ds
from devicestack import DeviceLoader, _backends
from support import WAIT, in_thread, need_simulator, python

WIDTH = 300


@pytest.fixture
def cupy(cupy_gpus):
    return cupy_gpus.module


def rows(count, first=1):
    return numpy.repeat(numpy.arange(first, first + count), WIDTH).reshape(count, WIDTH)


def values(batch):
    return set(batch.get().ravel().tolist())


def read_later(cupy, batch, stream):
    """Queues a read of `batch`, as a kernel would."""
    copy = cupy.empty(batch.nbytes + 8192, "u1")  # too large to take a batch's block
    copy.data.copy_from_device_async(batch.data, batch.nbytes, stream)
    return copy[: batch.nbytes].view(batch.dtype)


def stall_copies(gpus):
    list(DeviceLoader(rows(1, first=-1), device=0))  # makes the side stream
    gpus.stall(_backends.active.memory()._stagings[0][0])


def settled(loader):
    """An epoch whose workers finish all that they may before each `next`, so copies run ahead."""
    running = iter(loader)
    while True:
        for job in running._window:
            assert job.signal.acquire(timeout=WAIT)
            job.signal.release()
        try:
            yield next(running)
        except StopIteration:
            return


@pytest.mark.parametrize("workers", [0, 2])
def test_batch_is_ready_on_the_consumers_stream(cupy_gpus, cupy, workers):
    with cupy.cuda.Stream(non_blocking=True):
        loader = DeviceLoader(rows(12), batch_size=1, device=0, workers=workers)
        stall_copies(cupy_gpus)
        assert [values(batch) for batch in loader] == [{n} for n in range(1, 13)]


def test_dropped_batch_is_still_read_rightly(cupy_gpus, cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        reads = []
        for batch in settled(DeviceLoader(rows(30), batch_size=1, device=0)):
            cupy_gpus.stall()
            reads.append(read_later(cupy, batch, stream))
            del batch
        assert [values(read) for read in reads] == [{n} for n in range(1, 31)]


def test_stream_may_change_between_batches(cupy_gpus, cupy):
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(3)]
    running, reads = settled(DeviceLoader(rows(18), batch_size=1, device=0)), []
    for number in range(18):
        with streams[number % 3] as stream:
            batch = next(running)
            stream.synchronize()  # the copy has ended, and the read has not begun
            cupy_gpus.stall()
            reads.append(read_later(cupy, batch, stream))
            del batch
        for other in streams:  # takes any block that was given back to the wrong stream
            if other is not stream:
                with other:
                    litter = [cupy.zeros(WIDTH, "i8") for _ in range(8)]
                    other.synchronize()
                    del litter
    ds.gpu(0).synchronize()
    assert [values(read) for read in reads] == [{n} for n in range(1, 19)]


@pytest.mark.parametrize("ending", ["close", "another stream"])
def test_copy_that_nobody_reads_does_not_land_in_reused_memory(cupy, ending):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        loader = DeviceLoader(rows(9), batch_size=1, device=0)
        running = settled(loader)
        kept = [next(running), next(running)]
        if ending == "close":
            loader.close()
        else:
            with cupy.cuda.Stream(non_blocking=True):
                kept.append(next(running))
        fresh = [cupy.zeros(WIDTH, "i8") for _ in range(6)]
        stream.synchronize()
        ds.gpu(0).synchronize()
        assert [values(each) for each in fresh] == [{0}] * 6
    loader.close()


def test_epoch_that_is_collected_with_its_consumers_stream(cupy):
    cycle = [cupy.cuda.Stream(non_blocking=True)]
    with cycle[0]:
        cycle += [cycle, settled(DeviceLoader(rows(9), batch_size=1, device=0))]
        next(cycle[-1]), next(cycle[-1])
    del cycle
    gc.collect()
    assert [values(batch) for batch in DeviceLoader(rows(2), device=0)] == [{1}, {2}]


def test_stalled_copies_keep_their_pinned_memory(simulated):
    """Nothing runs on simulated GPUs until something waits, so all of these copies are stalled."""
    with simulated.module.cuda.Stream(non_blocking=True):
        waits = simulated.machine.calls["eventSynchronize"]
        batches = list(DeviceLoader(rows(3), batch_size=1, device=0, workers=1, prefetch=1))
        batches += DeviceLoader(rows(3, first=4), batch_size=1, device=0)
        assert simulated.machine.calls["eventSynchronize"] == waits
        assert [values(batch) for batch in batches] == [{n} for n in range(1, 7)]


def test_arrays_that_a_transform_makes_on_the_gpu(cupy):
    with ds.device(0), cupy.cuda.Stream(non_blocking=True):
        loader = DeviceLoader(rows(8, first=50), transform=ds.to_gpu, batch_size=2)
        assert [values(batch) for batch in loader] == [{n, n + 1} for n in range(50, 58, 2)]


def test_source_that_the_consumers_stream_is_still_writing(cupy_gpus, cupy):
    with ds.device(0), cupy.cuda.Stream(non_blocking=True):
        cupy_gpus.stall()
        loader = DeviceLoader(ds.to_gpu(rows(3, first=70)), transform=values)
        assert list(loader) == [{70}, {71}, {72}]


def test_object_that_moves_itself(cupy):
    class Box:
        def __init__(self, array):
            self.array = array

        def __to_device__(self, device):
            return Box(ds.to_device(self.array, device))

    with cupy.cuda.Stream(non_blocking=True):
        (alone,) = DeviceLoader([Box(rows(1, 90))], device=0)
        assert values(alone.array) == {90}
        ((listed,),) = DeviceLoader([Box(rows(1, 91))], batch_size=1, device=0)
        assert values(listed.array) == {91}


def test_copies_run_ahead_from_pinned_memory_on_one_side_stream(simulated):
    machine = simulated.machine
    list(DeviceLoader(rows(1), device=1))
    before = machine.calls.copy()
    running = settled(DeviceLoader(list(rows(9)), batch_size=1, device=1))
    next(running), next(running)
    made = machine.calls - before
    assert (made["memcpyAsync"], made["streamCreate"], made["streamSynchronize"]) == (4, 0, 0)


def test_pinned_memory_and_pool_stay_flat(simulated):
    pool, sizes = simulated.module.get_default_memory_pool(), []
    for count in (50, 500):
        for _ in DeviceLoader(rows(count), batch_size=1, device=0):
            pass
        sizes.append(simulated.machine.pinned_bytes() + pool.total_bytes())
    assert sizes[1] - sizes[0] <= 12 * 4096


def test_out_of_memory_arrives_in_its_place_and_the_next_epoch_works(simulated):
    cupy, pool = simulated.module, simulated.module.get_default_memory_pool()
    loader = DeviceLoader([numpy.full(1 << 18, n) for n in range(5)], device=3)
    gc.collect()
    with ds.device(3):
        pool.free_all_blocks()
        simulated.machine.memory_per_gpu = pool.total_bytes() + (5 << 20)
    hoard = []
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        hoard.extend(settled(loader))
    assert [values(each) for each in hoard] == [{0}, {1}]
    hoard.clear()
    assert [values(batch) for batch in loader] == [{n} for n in range(5)]


def test_out_of_memory_frees_the_other_gpus_shares_before_the_handler_runs():
    with ds.testing.virtual_gpus(2, memory=4000):
        filler = ds.to_gpu(numpy.ones(300), 1)
        with pytest.raises(MemoryError) as caught:
            list(DeviceLoader(rows(2), batch_size=2, devices=[0, 1]))
        assert ds.memory_info(0).free == 4000
        del caught, filler


def test_consumer_on_a_plain_thread(cupy_gpus):
    loader = DeviceLoader(rows(4), batch_size=2, device=cupy_gpus[1])
    assert [values(each) for each in in_thread(list, loader)] == [{1, 2}, {3, 4}]


def test_no_context_on_gpu_0_from_a_helper_thread():
    script = """
        import numpy, devicestack as ds
        from support import in_thread
        ds.set_default_device(1)
        loader = ds.DeviceLoader(numpy.ones((8, 2)), batch_size=2)
        print(len(in_thread(list, loader)), machine.contexts)
    """
    assert python(script, gpus=2) == "4 {1}"


def test_threads_with_their_own_default_streams_take_turns():
    script = """
        import concurrent.futures, cupy, numpy, devicestack as ds
        rows = numpy.repeat(numpy.arange(24), 300).reshape(24, 300)
        loader = ds.DeviceLoader(rows, batch_size=1, device=0)
        running, reads = iter(loader), []
        def turn():
            for job in running._window:
                job.block(None)
            batch = next(running)
            reads.append(cupy.empty(batch.nbytes + 8192, "u1"))
            reads[-1].data.copy_from_device_async(batch.data, batch.nbytes)
        pools = [concurrent.futures.ThreadPoolExecutor(1) for _ in "ab"]
        for number in range(24):
            pools[number % 2].submit(turn).result()
        ds.gpu(0).synchronize()
        print([read[:2400].view("i8").get().tolist() for read in reads] == rows.tolist())
    """
    assert python(script, gpus=1, CUPY_CUDA_PER_THREAD_DEFAULT_STREAM=1) == "True"


def test_without_pinned_memory_it_goes_on_and_warns_once():
    script = """
        import warnings, numpy, support, devicestack as ds
        from simgpu import Machine
        def refuse(self, size, flags):
            raise self._error(2)
        Machine.hostAlloc = refuse
        support.simulate()
        import cupy  # its import may warn of NumPy
        with warnings.catch_warnings(record=True, action="always") as caught:
            print([b.get().tolist() for b in ds.DeviceLoader(range(4), batch_size=2, device=1)])
        print([str(each.message)[:24] for each in caught])
    """
    need_simulator()
    assert python(script) == "[[0, 1], [2, 3]]\n['No pinned memory is left']"


def test_converted_batch_outlasts_the_default_streams_reads(cupy_gpus, cupy):
    """PyTorch computes there, whichever stream is current in CuPy."""
    default, reads = cupy.cuda.Stream.null, []

    def convert(array):
        return array, array.__dlpack__(stream=1)  # as `torch.from_dlpack` asks for it

    with ds.device(cupy_gpus[1]):
        stream = cupy.cuda.Stream(non_blocking=True)  # which CUDA does not order with the default
    with ds.device(cupy_gpus[1], stream=stream):
        for batch in settled(DeviceLoader(rows(12), batch_size=1, convert=convert)):
            with default:
                cupy_gpus.stall()
                reads.append(read_later(cupy, batch[0], default))
            del batch
            cupy.zeros(WIDTH, "i8").get()  # takes the freed block
    assert [values(read) for read in reads] == [{n} for n in range(1, 13)]
