"""The cost of a task step through real CuPy on a free runtime, against a loop that has no hooks."""

import asyncio
import contextlib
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


def main():
    scopes = {
        "unhooked": contextlib.nullcontext,
        "no GPU chosen (a CPU scope)": lambda number: ds.device("cpu"),
        "in a GPU scope": lambda number: ds.device(1 + number % 3),
    }
    free_runtime()
    for module in filter(None, (asyncio, optional("uvloop"))):
        for tasks in (1, 100):
            contestants = {n: steps(module.new_event_loop, s, tasks) for n, s in scopes.items()}
            report(f"sleep(0) under {module.__name__}, {tasks} tasks", race(contestants, 41))


if __name__ == "__main__":
    main()
