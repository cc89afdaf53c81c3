"""`stream=` takes other libraries' streams."""

import gc
import weakref

import pytest

import devicestack as ds
from support import in_thread


class Protocol:
    def __init__(self, stream):
        self.stream = stream

    def __cuda_stream__(self):
        return 0, self.stream.ptr


class LikeOlderPyTorch:
    def __init__(self, stream):
        self.stream, self.cuda_stream, self.device_index = stream, stream.ptr, stream.device_id


def external(stream):
    cuda = pytest.importorskip("cupy").cuda
    if not hasattr(cuda.Stream, "from_external"):
        return cuda.ExternalStream(stream.ptr)
    return cuda.Stream.from_external(Protocol(stream))


def stream_on(gpus, gpu):
    with ds.device(gpu):
        return gpus.module.cuda.Stream(non_blocking=True)


@pytest.mark.parametrize("wrap", [Protocol, LikeOlderPyTorch, external])
def test_it_becomes_the_current_stream(cupy_gpus, wrap):
    gpu = cupy_gpus[1]
    stream = stream_on(cupy_gpus, gpu)
    with ds.device(gpu, stream=wrap(stream)):
        assert cupy_gpus.streams()[gpu] == in_thread(ds.bind(cupy_gpus.streams))[gpu] == stream.ptr
        array, expected = cupy_gpus.late_write()
        assert set(ds.to_cpu(array).tolist()) == expected
    assert cupy_gpus.streams() == (0, 0, 0, 0)


@pytest.mark.parametrize("wrap", [Protocol, LikeOlderPyTorch, external])
def test_another_gpus_is_refused(cupy_gpus, wrap):
    cupy_gpus.need(2)
    stream = stream_on(cupy_gpus, 0)
    with pytest.raises(ds.DeviceMismatchError, match="cuda:1"), ds.device(1, stream=wrap(stream)):
        pass
    assert (cupy_gpus.both(), cupy_gpus.streams()) == ((-1, 0), (0, 0, 0, 0))


def test_it_lives_for_as_long_as_the_scope_can_be_used(cupy_gpus):
    foreign = Protocol(stream_on(cupy_gpus, 0))
    alive = weakref.ref(foreign)
    with ds.device(0, stream=foreign):
        write = ds.bind(cupy_gpus.late_write)
    del foreign
    gc.collect()
    assert alive() is not None and write()
    del write
    gc.collect()
    gc.collect()
    assert alive() is None


def test_protocol_that_gives_something_else(simulated):
    class Wrong:
        def __cuda_stream__(self):
            return 7

    with pytest.raises(TypeError, match="must give"), ds.device(0, stream=Wrong()):
        pass
