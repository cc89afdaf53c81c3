"""New streams beside an allocator that the program has chosen."""

import asyncio

import pytest

import devicestack as ds


@pytest.mark.parametrize("nested", [False, True])
def test_each_task_keeps_its_allocator_across_await(cupy_gpus, run, nested):
    cupy, scope = cupy_gpus.module, ds.device(cupy_gpus[1], stream="new")

    async def request(count):
        pool = cupy.cuda.MemoryPool()
        with scope:
            with cupy.cuda.using_allocator(pool.malloc), scope if nested else ds.device(None):
                arrays = []
                for _ in range(count):
                    await asyncio.sleep(0)
                    arrays.append(cupy.empty(512, "u1"))
            await asyncio.sleep(0)
            arrays.append(cupy.empty(512, "u1"))  # from the default pool again
            return pool.used_bytes() // 512

    async def main():
        return await asyncio.gather(request(2), request(0), request(3))

    before = cupy.cuda.get_allocator()
    assert run(main()) == [2, 0, 3]
    assert cupy.cuda.get_allocator() == before


def test_allocator_of_another_library_is_refused(cupy_gpus):
    """RMM's gives CuPy its memory in this way."""
    cuda = cupy_gpus.module.cuda

    def allocate(size):
        owner = cuda.Memory(size)
        return cuda.MemoryPointer(cuda.UnownedMemory(owner.ptr, size, owner, owner.device_id), 0)

    with cuda.using_allocator(allocate):
        with pytest.raises(ds.DeviceUnavailableError, match=r"stream='new'.*RMM.*MemoryPool"):
            ds.device(cupy_gpus[1], stream="new").__enter__()
        assert (ds.device_stack(), cuda.get_allocator()) == ((), allocate)

    def changing(size):
        return allocate(size) if size > 512 else cuda.MemoryPointer(cuda.Memory(size), 0)

    with cuda.using_allocator(changing), ds.device(cupy_gpus[1], stream="new"):
        with pytest.raises(ds.DeviceUnavailableError, match="RMM"):
            cupy_gpus.module.empty(4096, "u1")


@pytest.mark.gpu
def test_stream_ordered_pool_is_refused(real):
    real.need_hardware("cudaMallocAsync")
    with real.module.cuda.using_allocator(real.module.cuda.MemoryAsyncPool().malloc):
        with pytest.raises(ds.DeviceUnavailableError, match="MemoryAsyncPool"):
            ds.device(0, stream="new").__enter__()


@pytest.mark.parametrize("kind", ["a function over a pool", "no pool"])
def test_allocators_whose_frees_are_safe_are_accepted(cupy_gpus, kind):
    cuda = cupy_gpus.module.cuda
    pool = cuda.MemoryPool()

    def allocate(size):
        return cuda.MemoryPointer(cuda.Memory(size), 0) if kind == "no pool" else pool.malloc(size)

    with cuda.using_allocator(allocate), ds.device(cupy_gpus[1], stream="new"):
        array, expected = cupy_gpus.late_write()
        assert set(ds.to_cpu(array).tolist()) == expected
    del array
    ds.empty_cache(cupy_gpus[1])  # simulated GPUs cannot free memory as the interpreter exits
