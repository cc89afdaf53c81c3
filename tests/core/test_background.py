"""The library's own threads."""

import threading

import devicestack as ds
from devicestack._core import background
from support import WAIT, python


def test_thread_is_reused_and_has_no_scope_of_its_starter(virtual):
    seen, ended = [], threading.Semaphore(0)

    def work():
        seen.append((threading.current_thread(), ds.device_stack()))

    with ds.patch_threads(), ds.device(1):
        for _ in range(2):
            background.run("test", work, then=ended.release, idle_seconds=WAIT)
            assert ended.acquire(timeout=WAIT)
    assert seen == [(seen[0][0], ())] * 2


def test_exit_waits_for_work_that_is_running():
    script = """
        import time
        from devicestack._core import background
        def work():
            background.exiting.wait()
            time.sleep(0.05)
            print("finished")
        background.run("test", work)
    """
    assert python(script) == "finished"


def test_thread_does_not_get_its_starters_stream(cupy_gpus):
    cuda, seen, ended = cupy_gpus.module.cuda, [], threading.Semaphore(0)
    with ds.patch_threads(), cuda.Stream():
        background.run("new", lambda: seen.append(cuda.get_current_stream()), then=ended.release)
        assert ended.acquire(timeout=WAIT)
    assert seen == [cuda.Stream.null]
