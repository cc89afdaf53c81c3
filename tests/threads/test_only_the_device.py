"""A patch changes nothing but the device."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import multiprocessing.pool
import threading

import pytest

import devicestack as ds
from support import installed, need, python


class Settings:
    """A callable whose attributes are a dictionary's items."""

    def __call__(self):
        return 7

    def __getattr__(self, name):
        raise KeyError(name)


@pytest.fixture(params=["no set-up", "a default", "patch_threads"])
def set_up(request, virtual):
    if request.param == "a default":
        ds.set_default_device(2)
    with ds.patch_threads() if request.param == "patch_threads" else contextlib.nullcontext():
        yield


@pytest.mark.parametrize("job", [Settings(), functools.partial(Settings())], ids=["own", "partial"])
def test_no_attribute_of_a_job_is_read(set_up, job):
    async def main():
        results = [await asyncio.get_running_loop().run_in_executor(None, job)]
        return [*results, await asyncio.to_thread(job), await need("anyio.to_thread").run_sync(job)]

    with ds.device(1):
        for pool in (concurrent.futures.ThreadPoolExecutor(), ds.ThreadPoolExecutor()):
            with pool:
                assert pool.submit(job).result() == 7
        with multiprocessing.pool.ThreadPool(1) as pool:
            assert pool.apply(job) == 7
        for cls in (threading.Thread, ds.Thread):
            (thread := cls(target=job, name="named, so Python reads none either")).start()
            thread.join()
        assert asyncio.run(main()) == [7] * 3


@contextlib.contextmanager
def standard_pool(kind, initializer):
    if kind == "ThreadPool":
        with multiprocessing.pool.ThreadPool(1, initializer) as pool:
            yield pool.apply
    else:
        with concurrent.futures.ThreadPoolExecutor(1, initializer=initializer) as pool:
            yield lambda *job: pool.submit(*job).result()


@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize("kind", ["executor", "ThreadPool"])
def test_gpu_that_an_initializer_chose_beats_the_default(gpus, kind, patched):
    gpus.need(4)
    ds.set_default_device(0)
    with ds.patch_threads() if patched else contextlib.nullcontext():
        with standard_pool(kind, lambda: gpus.set_raw(2)) as run:
            in_a_context = functools.partial(contextvars.copy_context().run, gpus.both)
            assert [run(gpus.both), run(in_a_context)] == [(2, 2)] * 2
            with ds.device(1):
                assert run(ds.bind(gpus.both)) == (1, 1)
                assert run(gpus.both) == ((1, 1) if patched else (2, 2))
            ds.set_default_device(3)
            assert run(gpus.both) == (2, 2)
            ds.set_default_device(None)
            assert run(gpus.both) == (-1, 2)


def test_executor_that_is_older_than_the_default(gpus):
    gpus.need(3)
    with standard_pool("executor", lambda: gpus.set_raw(2)) as run:
        ds.set_default_device(0)
        assert run(gpus.both) == (2, 2)


@pytest.mark.parametrize("does", ["allocate", "set the default"])
@pytest.mark.parametrize("kind", ["executor", "ThreadPool"])
def test_initializer_that_has_chosen_no_gpu_of_its_own(gpus, kind, does):
    with ds.device(0):  # from here on, pools are patched
        initializer = gpus.landed if does == "allocate" else lambda: ds.set_default_device(gpus[1])
    with standard_pool(kind, initializer) as run:
        run(gpus.landed)
        ds.set_default_device(gpus[2])
        assert run(gpus.both) == (gpus[2], gpus[2])


def test_thread_that_fails_to_start_is_left_as_it_was(virtual, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    thread = ds.Thread(target=int)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    with ds.DevicePool("cpu").lease(), pytest.raises(RuntimeError, match="can't start"):
        thread.start()
    assert "run" not in vars(thread)


def test_library_that_another_thread_is_still_importing():
    installed("trio")
    script = """
    import sys, threading, warnings, devicestack as ds, devicestack._threads.patch
    warnings.simplefilter("error")
    inside, chosen = threading.Event(), threading.Event()
    def pause(frame, event, arg):
        if frame.f_globals.get("__name__") == "trio._core._thread_cache" and not inside.is_set():
            inside.set(), chosen.wait(0.3)
    importer = threading.Thread(target=lambda: (sys.setprofile(pause), __import__("trio")))
    with ds.testing.virtual_gpus(2):
        importer.start(), inside.wait()
        with ds.device(1):
            chosen.set(), importer.join()
            import trio
            print(trio.run(trio.to_thread.run_sync, ds.current_gpu))
    """
    assert python(script) == "cuda:1"


HOOKS = {
    "no find_spec": """
        def find_module(self, name, path=None): return None
    """,
    "no find_spec, and it finds the module": """
        def find_module(self, name, path=None):
            if name == "trio._core._thread_cache":
                return importlib.machinery.PathFinder.find_spec(name, path).loader
    """,
    "it asks all the others": """
        def find_spec(self, name, path=None, target=None):
            specs = (each.find_spec(name, path) for each in sys.meta_path if each is not self)
            return next(filter(None, specs), None)
    """,
}


@pytest.mark.parametrize("hook", HOOKS)
def test_import_beside_another_hook(hook):
    installed("trio")
    script = f"""
    import importlib.machinery, sys, devicestack as ds
    class Hook:{HOOKS[hook]}
    sys.meta_path.insert(0, Hook())
    with ds.testing.virtual_gpus(2), ds.device(1):
        import trio
        print(trio.run(trio.to_thread.run_sync, ds.current_gpu))
        print(type(trio._core._thread_cache.__loader__).__name__)
    """
    assert python(script) == "cuda:1\nSourceFileLoader"
