"""A program may capture a CUDA graph, in CUDA's strictest mode, while its loader runs ahead."""

import contextlib
import multiprocessing
import threading

import numpy
import pytest

import devicestack as ds
from devicestack import DeviceLoader
from devicestack._backends.cuda import capture
from support import WAIT
from support.gpus import values

WIDTH = 1 << 13


@pytest.fixture
def capturing(cupy_gpus, monkeypatch):
    """The block raises, at its end if not before, if any thread has spoiled the capture."""
    cupy, machine = cupy_gpus.module, cupy_gpus.machine
    if machine is not None:
        monkeypatch.setattr(capture, "_exchange_mode", lambda: machine.exchange_capture_mode)

    @contextlib.contextmanager
    def block():
        runtime, stream = cupy.cuda.runtime, cupy.cuda.Stream(non_blocking=True)
        runtime.streamBeginCapture(stream.ptr, runtime.streamCaptureModeGlobal)
        try:
            yield
        finally:
            if graph := runtime.streamEndCapture(stream.ptr):
                runtime.graphDestroy(graph)

    cupy.get_default_pinned_memory_pool().free_all_blocks()  # so that CUDA itself must allocate
    cupy.get_default_memory_pool().free_all_blocks()
    return block


def test_an_unexcused_thread_does_spoil_it(cupy_gpus, capturing):
    cuda = cupy_gpus.module.cuda

    def allocate():
        with contextlib.suppress(cuda.runtime.CUDARuntimeError):
            cuda.runtime.hostAlloc(WIDTH, 0)

    with pytest.raises(cuda.runtime.CUDARuntimeError, match="CaptureInvalidated"), capturing():
        (thread := threading.Thread(target=allocate)).start()
        thread.join(WAIT)


@pytest.mark.parametrize(
    ("options", "made_on"),
    [
        ({}, "cpu"),
        ({"thread_safe": True}, "cpu"),
        ({"processes": "fork"}, "cpu"),
        ({}, 0),
        ({"device": "cpu"}, 0),
    ],
)
def test_workers_load_during_it(capturing, options, made_on):
    begun = multiprocessing.get_context("fork").Event()

    def load(index):
        assert not index or begun.wait(WAIT)
        return ds.to_device(numpy.full(WIDTH << index, index), made_on)

    running = iter(DeviceLoader(range(5), transform=load, **{"device": 0} | options))
    first = next(running)
    with capturing():
        begun.set()
        for job in running._window:
            job.block(WAIT)
    assert [values(batch) for batch in (first, *running)] == [{n} for n in range(5)]


@pytest.mark.parametrize("processes", [False, "fork"])
def test_epoch_ends_during_it(cupy_gpus, capturing, processes):
    """Ending waits for unfinished copies, and unpins the workers' shared memory."""
    data = numpy.repeat(numpy.arange(9), WIDTH).reshape(9, WIDTH)
    with ds.device(0, stream=cupy_gpus.module.cuda.Stream(non_blocking=True)):
        loader = DeviceLoader(data, batch_size=1, processes=processes)
        running = iter(loader)
        first = next(running)
        with capturing():
            loader.close()
            ds.to_device(first, 0)  # it asks which of the loader's copies have ended
        assert values(first[0]) == {0}
