"""The cost of a task step through real CuPy on a free runtime, against a loop that has no hooks.

A step in a GPU scope should take at most 1.7 times as long under asyncio, and 2.1 under uvloop.
"""

import asyncio
import contextlib
import contextvars
import time

import devicestack as ds

from .harness import free_runtime, optional, race, report, size

STEPS = size(20_000, 200)


def steps(factory, scope, tasks):
    async def work(number, together, times):
        with scope(number):
            await together.wait()  # entering the scope, and hooking the loop, are not timed
            times.append(time.perf_counter())
            for _ in range(STEPS // tasks):
                await asyncio.sleep(0)
            times.append(time.perf_counter())
            await together.wait()

    async def main():
        together, times = asyncio.Barrier(tasks), []
        await asyncio.gather(*(work(number, together, times) for number in range(tasks)))
        return (times[-1] - times[0]) / STEPS

    def measure():
        with asyncio.Runner(loop_factory=factory) as runner:
            return runner.run(main())

    return measure


def least_hook(runtime):
    """A scope for uvloop whose hook only gets, sets and restores the GPU around each callback."""
    variable = contextvars.ContextVar("gpu", default=0)
    wanted, get_device, set_device = variable.get, runtime.getDevice, runtime.setDevice

    def step(callback, *args):
        home = get_device()
        set_device(wanted())
        try:
            callback(*args)
        finally:
            set_device(home)

    def scope(number):
        loop = asyncio.get_running_loop()
        original = loop.call_soon

        def call_soon(callback, *args, context=None):
            if args:
                return original(step, callback, *args, context=context)
            return original(step, callback, context=context)

        if number == 0:
            loop.call_soon = call_soon
        variable.set(1 + number % 3)
        return contextlib.nullcontext()

    return scope


def main():
    scopes = {
        "unhooked": contextlib.nullcontext,
        "no GPU chosen (a CPU scope)": lambda number: ds.device("cpu"),
        "in a GPU scope": lambda number: ds.device(1 + number % 3),
    }
    runtime = free_runtime().cuda.runtime
    for module in filter(None, (asyncio, optional("uvloop"))):
        if module is not asyncio:
            scopes["the least that a hook can do"] = least_hook(runtime)
        for tasks in (1, 100):
            contestants = {n: steps(module.new_event_loop, s, tasks) for n, s in scopes.items()}
            report(f"sleep(0) under {module.__name__}, {tasks} tasks", race(contestants, 41))


if __name__ == "__main__":
    main()
