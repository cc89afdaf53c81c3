"""GPU scopes through real CuPy on a free runtime, which leaves only the Python to be timed.

Targets, in times the floor, as a limit and an aim: `with device(1)` 4.5 and 3; `with dev` 4 and 3;
a decorated call 5.5 and 3.5; `bind` 6 and 3.5; a generator's step 7 and 3.5. With no GPU chosen, a
pool's job must cost what it does without us.
"""

import asyncio
import concurrent.futures
import contextlib
import functools
import itertools
import timeit
import warnings
from contextvars import ContextVar

import devicestack as ds

from .harness import call, free_runtime, race, report, size, statement

cupy = free_runtime()
get_device, set_device = cupy.cuda.runtime.getDevice, cupy.cuda.runtime.setDevice
variable = ContextVar("floor", default=None)
NUMBER = 10_000
SUBMIT = concurrent.futures.ThreadPoolExecutor.submit


class Floor:
    """The least that a scope can do which sets both the GPU and a `ContextVar`."""

    __slots__ = ("gpu", "previous", "token")

    def __init__(self, gpu):
        self.gpu = gpu

    def __enter__(self):
        self.previous = get_device()
        set_device(self.gpu)
        self.token = variable.set(self.gpu)

    def __exit__(self, kind, error, traceback):
        variable.reset(self.token)
        set_device(self.previous)


def nothing():
    pass


def endless():
    while True:
        yield


def in_task(code, names):
    timer, number = timeit.Timer(code, globals=names), size(NUMBER)

    async def measure():
        with ds.device(1):
            await asyncio.sleep(0)  # the loop is hooked from here on
        return timer.timeit(number) / number

    return lambda: asyncio.run(measure())


def both_ways(title, codes, names):
    for where, make in (("thread", lambda c, n: statement(c, n, NUMBER)), ("task", in_task)):
        contestants = {name: make(code, names) for name, code in codes.items()}
        report(f"{title}, in a {where}", race(contestants, 41))


def scopes():
    with ds.device(1):
        bound = ds.bind(nothing)
    names = {
        "Floor": Floor,
        "Device": cupy.cuda.Device,
        "device": ds.device,
        "dev": ds.gpu(1),
        "decorated": ds.device(1)(nothing),
        "bound": bound,
        "running": ds.device(1)(endless)(),
    }
    codes = {
        "floor": "with Floor(1): pass",
        "cupy.cuda.Device": "with Device(1): pass",
        "with device(1)": "with device(1): pass",
        "with dev": "with dev: pass",
        "a decorated call": "decorated()",
        "a call through bind": "bound()",
        "a step of a decorated generator": "next(running)",
    }
    both_ways("A GPU scope", codes, names)


def streams():
    with warnings.catch_warnings(action="ignore"):  # newer CuPy prefers a call that 13.6 lacks
        stream = cupy.cuda.ExternalStream(99, 1)
    codes = {
        "with device(1), stream": "with device(1), stream: pass",
        "with device(1, stream=stream)": "with device(1, stream=stream): pass",
    }
    both_ways("A scope with a stream", codes, {"device": ds.device, "stream": stream})


@contextlib.contextmanager
def without_us():
    kind = concurrent.futures.ThreadPoolExecutor
    ours, kind.submit = kind.submit, SUBMIT
    yield
    kind.submit = ours


@contextlib.contextmanager
def default_gpu():
    ds.set_default_device(1)
    yield
    ds.set_default_device(None)


@contextlib.contextmanager
def patched():
    with ds.patch_threads(), ds.device(1):
        yield


def pools(settings):
    jobs = size(500)

    def one_by_one(pool):
        for _ in range(jobs):
            pool.submit(nothing).result()

    def all_at_once(pool):
        list(pool.map(lambda _: None, itertools.repeat(None, jobs)))

    def measure(program, setting):
        with concurrent.futures.ThreadPoolExecutor(2) as pool, setting():
            return call(lambda: program(pool))() / jobs

    for program in (one_by_one, all_at_once):
        contestants = {
            name: functools.partial(measure, program, setting)
            for name, setting in {"without us": without_us, **settings}.items()
        }
        title = f"An empty job in the standard pool, {program.__name__.replace('_', ' ')}"
        report(title, race(contestants, 101), "us")


if __name__ == "__main__":
    pools({"no GPU chosen": contextlib.nullcontext})  # first, because a choice patches for good
    scopes()
    streams()
    pools({"a GPU scope": lambda: ds.device(1), "a default GPU": default_gpu, "patched": patched})
