"""Threads and loops for tests."""

import asyncio
import contextvars
import sysconfig
import threading
import time

from .gpus import need

WAIT = 30  # seconds after which a barrier or an event counts as hung
# There an object is freed by the thread that made it, when that next runs, or by the collector.
FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))


def in_thread(function, *args):
    """Run it on a new plain thread, in an empty context, and give its result."""
    outcome = []

    def work():
        try:
            outcome.append((contextvars.Context().run(function, *args), None))
        except BaseException as error:
            outcome.append((None, error))

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    result, error = outcome.pop()
    if error is not None:
        raise error
    return result


def eventually(condition):
    """Wait for what another thread will bring about, and does not announce."""
    deadline = time.monotonic() + WAIT
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.001)


def eager_factory(loop, coro, **options):
    """On Python 3.13, asyncio's own refuses the `eager_start` that uvloop passes it."""
    return asyncio.Task(coro, loop=loop, **{**options, "eager_start": True})


def runner(kind):
    factory = need("uvloop").new_event_loop if kind == "uvloop" else asyncio.new_event_loop

    def run(coroutine, debug=None):
        with asyncio.Runner(loop_factory=factory, debug=debug) as active:
            return active.run(coroutine)

    run.kind, run.new_loop = kind, factory
    return run
