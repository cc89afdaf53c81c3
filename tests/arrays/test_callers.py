"""What a library that is built on devicestack does to a caller who uses only CuPy."""

import textwrap

import pytest

from support import python

LIBRARY = """
    import asyncio, concurrent.futures, threading, cupy, numpy, devicestack as ds

    @ds.cache_per_device
    def window(size):
        return ds.xp.zeros(size)

    def operator(x):
        with ds.check_same_device(x=x):
            return window(2), ds.get_device().stream

    def where():
        return cupy.empty(1).device.id
"""


def as_caller(script, **variables):
    return python(textwrap.dedent(LIBRARY) + textwrap.dedent(script), gpus=4, **variables)


@pytest.mark.parametrize("hooks", ["0", "1"])
def test_operator_in_a_raw_block(hooks):
    script = """
        with cupy.cuda.Device(2):
            other = cupy.empty(1)
        with cupy.cuda.Device(1), cupy.cuda.Stream() as stream:
            result, used = operator(cupy.empty(1))
            print(result.device.id, used is stream, operator(other)[0].device.id, where())
            print(type(window(2)).__module__, ds.as_device("auto"), threading.active_count())
    """
    assert as_caller(script, DEVICESTACK_HOOKS=hooks) == "1 True 2 1\nnumpy cuda:1 1"


def test_threads_are_wrapped_only_for_a_gpu_scope_and_keep_their_raw_gpu():
    script = """
        start, x = threading.Thread.start, cupy.empty(1)
        operator(numpy.ones(1)), ds.to_gpu(ds.to_cpu(x), 1), ds.get_device_from_array(x)
        print(threading.Thread.start is start)
        operator(x)
        print(threading.Thread.start is start)
        choose = lambda: cupy.cuda.Device(3).use()
        with concurrent.futures.ThreadPoolExecutor(1, initializer=choose) as pool, ds.device(2):
            pool.submit(operator, x).result()
            print(pool.submit(where).result(), pool.submit(ds.get_device).result())
    """
    assert as_caller(script) == "True\nFalse\n3 cpu"


def test_loop_keeps_its_factory_its_handler_and_its_raw_gpu():
    script = """
        seen, x = [], cupy.empty(1)

        def factory(loop, coroutine, **options):
            seen.append("task")
            return asyncio.Task(coroutine, loop=loop, **options)

        async def main():
            loop = asyncio.get_running_loop()
            loop.set_task_factory(factory)
            loop.set_exception_handler(lambda loop, context: seen.append("error"))
            cupy.cuda.Device(3).use()
            operator(x)
            loop.call_soon(lambda: 1 / 0)
            await asyncio.create_task(asyncio.sleep(0))
            print(seen, where())
            with cupy.cuda.Stream() as stream:
                print(await asyncio.to_thread(cupy.cuda.get_current_stream) is stream)

        asyncio.run(main())
    """
    assert as_caller(script) == "['task', 'error'] 3\nTrue"
