import pytest

from support import python

POOL = """
    import concurrent.futures, multiprocessing, cupy, devicestack as ds
    from support import children, in_thread
    def pool(method, **options):
        context = multiprocessing.get_context(method)
        return concurrent.futures.ProcessPoolExecutor(1, context, **options)
    {}
    with pool("fork") as workers:
        print(workers.submit(children.after_fork).result())
"""
STARTS = [
    "ds.device(0)(ds.get_device)()",
    "ds.set_default_device(0)",
    "ds.device(0).__enter__()",
    "cupy.zeros(1)",
    "in_thread(cupy.zeros, 1)",
    "cupy.cuda.runtime.getDeviceCount()",
]


def check_refused(printed):
    assert printed.startswith("(False, ")
    assert "fork" in printed
    assert "spawn" in printed


def test_counting_does_not_spoil_a_fork(with_nvml):
    assert (
        with_nvml(POOL.format("assert ds.is_available() and ds.try_gpu().id == 0"))
        == "(True, (0, 0))"
    )


@pytest.mark.parametrize("start", STARTS)
def test_fork_after_cuda_started(with_nvml, start):
    check_refused(with_nvml(POOL.format(start)))


def test_fork_after_cuda_started_without_nvml():
    check_refused(python(POOL.format("cupy.zeros(1)"), gpus=1))


@pytest.mark.gpu
def test_real_fork_after_counting(real):
    real.need_hardware("NVML")
    real.need_cupy()
    assert python(POOL.format("assert ds.is_available()")) == "(True, (0, 0))"


@pytest.mark.gpu
@pytest.mark.parametrize("start", STARTS)
def test_real_fork_after_cuda_started(real, start):
    real.need_cupy()
    check_refused(real.python(POOL.format(start)))


def test_child_can_leave_an_inherited_scope_and_finds_no_lock_held():
    script = """
        import os, threading, devicestack as ds
        from devicestack._core import stack
        from devicestack._core.loops import suspension
        held, done = threading.Event(), threading.Event()
        def hold():
            with stack.process._lock, suspension._lock:
                held.set()
                done.wait()
        with ds.device(1):
            threading.Thread(target=hold).start()
            held.wait()
            child = os.fork()
        if child == 0:
            ds.set_default_device("cpu")
            os._exit(0 if suspension._lock.acquire(False) and not ds.device_stack() else 1)
        done.set()
        print(os.waitpid(child, 0)[1])
    """
    assert python(script, gpus=2) == "0"


@pytest.mark.parametrize("method", ["spawn", "forkserver", "fork"])
def test_bind_across_processes(method):
    script = f"""
        import concurrent.futures, multiprocessing, devicestack as ds
        from support import children
        context = multiprocessing.get_context({method!r})
        with concurrent.futures.ProcessPoolExecutor(1, context, children.simulate) as pool:
            pool.submit(int).result()  # starts the worker before CUDA starts here
            with ds.device(2):
                print(pool.submit(ds.bind(children.placement)).result())
            print(pool.submit(children.placement).result())
    """
    assert python(script, gpus=4).splitlines() == ["(2, 2)", "(-1, 0)"]


def test_fork_while_cupy_is_being_imported():
    """Under gevent, CuPy 14.2's search for its libraries does this."""
    script = """
        import os, sys, devicestack as ds
        class Forker:
            def find_spec(name, path, target):
                if name == "cupy._environment":
                    os.waitpid(os.fork() or os._exit(0), 0)
                    print("forked")
        sys.meta_path.insert(0, Forker)
        import cupy
        print(ds.num_gpus())
    """
    assert python(script, gpus=2) == "forked\n2"


def test_child_forked_from_a_task_hooks_its_own_loop():
    script = """
        import asyncio, multiprocessing, devicestack as ds
        async def look(id):
            with ds.device(id):
                await asyncio.sleep(0)
                return ds.current_gpu().id
        async def both():
            print(await asyncio.gather(look(1), look(2)))
        async def main():
            await look(1)
            with ds.device(1):
                child = multiprocessing.get_context("fork").Process(None, asyncio.run, args=[work])
                child.start()
            child.join()
        with ds.testing.virtual_gpus(3):
            work = both()
            asyncio.run(main())
        work.close()
    """
    assert python(script) == "[1, 2]"
