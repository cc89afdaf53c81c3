"""CuPy's libraries, Numba and graph capture, beside new streams. They need a real GPU's kernels."""

import asyncio

import numpy
import pytest

import devicestack as ds
from support import python, values

pytestmark = pytest.mark.gpu


@pytest.fixture
def cupy(real):
    real.need_kernels()
    return real.module


def requests(gpus, work, stream):
    """The results of four tasks of one thread, whose GPU work starts at one moment."""

    async def request(number):
        with ds.device(0, stream=stream) as device:
            result = work(number)
            await device.wait()
            return result

    async def main():
        gpus.stall()  # on the default stream, which every new stream follows
        return await asyncio.gather(*map(request, range(4)))

    return asyncio.run(main())


def assert_as_on_one_stream(gpus, work):
    expected = [work(number).get() for number in range(4)]
    for _ in range(3):
        found = requests(gpus, lambda number: [work(number) for _ in range(10)], "new")
        for want, results in zip(expected, found, strict=True):
            assert max(abs(each.get() - want).max() for each in results) <= 1e-3 * abs(want).max()


def four(cupy, *shape, add=0, dtype="f4"):
    rng = numpy.random.default_rng(0)
    return [cupy.asarray((rng.normal(size=shape) + add).astype(dtype)) for _ in range(4)]


@pytest.mark.parametrize("shape", [(100003,), (2**18,), (509, 509)])
def test_ffts_of_one_shape_share_no_work_area(real, cupy, shape):
    signals = four(cupy, *shape, dtype="c8")
    assert_as_on_one_stream(real, lambda number: cupy.fft.fftn(signals[number]))


def test_blas_solver_and_sparse_calls(real, cupy):
    sparse = pytest.importorskip("cupyx.scipy.sparse")
    wide, vectors = four(cupy, 32, 1 << 16), four(cupy, 256)
    square = four(cupy, 256, 256, add=40 * numpy.eye(256))
    matrices = [sparse.csr_matrix(each) for each in square]
    assert_as_on_one_stream(real, lambda n: wide[n] @ wide[n].T)
    assert_as_on_one_stream(real, lambda n: cupy.linalg.solve(square[n], vectors[n]))
    assert_as_on_one_stream(real, lambda n: matrices[n] @ vectors[n])


@pytest.mark.parametrize("warm", [False, True])
def test_random_numbers_are_those_of_one_stream(real, cupy, warm):
    def draw(number):
        if number == 0:
            real.stall()
        return cupy.random.random(1 << 20)

    def draws(stream):
        ds.seed_all(0)
        if warm:  # otherwise the generator's state is set up on the first, late, stream
            draw(1)
        return [each.get() for each in requests(real, draw, stream)]

    draws("new")  # this loads the kernels and fills each stream's pool
    assert numpy.array_equal(draws("new"), draws(None))


def test_numba_kernel_on_a_cupy_array(real, cupy):
    real.need_hardware("Numba's kernels")
    pytest.importorskip("numba")
    script = """
        import cupy, warnings, devicestack as ds
        from numba import cuda
        from support.gpus import spin
        warnings.simplefilter("ignore")
        @cuda.jit
        def double(array):
            array[cuda.threadIdx.x] *= 2
        for _ in range(2):
            with ds.device(0, stream="new"):
                array = cupy.zeros(32)
                view = cuda.as_cuda_array(array, sync=False)
                spin(cupy)
                array += 1
                double[1, 32](view)
                print(set(array.tolist()), end="")
    """
    assert python(script) == "{2.0}{2.0}"


def capture(cupy, body):
    stream = cupy.cuda.get_current_stream()
    stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
    try:
        result = body()
    finally:
        graph = stream.end_capture()
    graph.launch(stream)
    return result


@pytest.mark.parametrize("around", ["the default stream", "a given stream"])
def test_capture_in_a_new_stream_that_allocates_and_frees(real, cupy, around):
    real.need_hardware("CUDA graphs")
    given = None if around == "the default stream" else cupy.cuda.Stream(non_blocking=True)
    with ds.device(0, stream=given):
        box = [cupy.ones(1024) + 1]
        with ds.device(0, stream="new"):
            earlier = [cupy.ones(1024) + 1 for _ in range(3)]
        with ds.device(0, stream="new"):
            earlier.clear()
            spare = [cupy.empty(1024) for _ in range(4)]
            del spare  # CUDA cannot allocate during a capture, so the pool must have blocks
            assert values(capture(cupy, lambda: box.pop() * 2 + 1)) == {5}


def test_new_stream_joins_a_capture_around_it(real, cupy):
    real.need_hardware("CUDA graphs")
    array = cupy.zeros(8) + 1
    array += 1
    cupy.cuda.Device().synchronize()

    def body():
        for _ in range(2):
            with ds.device(0, stream="new"):
                cupy.add(array, 1, out=array)

    with ds.device(0, stream=cupy.cuda.Stream(non_blocking=True)):
        capture(cupy, body)
        assert values(array) == {4}
    with ds.device(0, stream="new"):
        assert values(array + 1) == {5}


@pytest.mark.parametrize("waiters", [2, 64])
def test_waits_never_spoil_a_capture(real, cupy, waiters):
    """With more than 32 busy streams, one of the library's threads polls."""
    real.need_hardware("CUDA graphs")
    array = cupy.zeros(8)
    array += 1

    async def request():
        with ds.device(0, stream="new") as device:
            real.stall(cycles=20_000_000)
            await device.wait()

    async def main():
        tasks = [asyncio.create_task(request()) for _ in range(waiters)]
        await asyncio.sleep(0)
        stream = cupy.cuda.Stream(non_blocking=True)
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        with stream:
            cupy.add(array, 1, out=array)
        await asyncio.gather(*tasks)
        stream.end_capture().launch(stream)
        stream.synchronize()

    asyncio.run(main())
    assert values(array) == {2}
