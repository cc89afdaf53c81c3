"""The cost of a task step on virtual GPUs, against a loop that has no hooks."""

import asyncio
import contextlib
import time

import devicestack as ds

from .harness import optional, race, report, size

STEPS = size(20_000, 200)


def steps(factory, scope, tasks):
    async def work(number):
        with scope(number):
            for _ in range(STEPS // tasks):
                await asyncio.sleep(0)

    async def main():
        began = time.perf_counter()
        await asyncio.gather(*map(work, range(tasks)))
        return (time.perf_counter() - began) / STEPS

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
    with ds.testing.virtual_gpus(4):
        for module in filter(None, (asyncio, optional("uvloop"))):
            for tasks in (1, 100):
                contestants = {n: steps(module.new_event_loop, s, tasks) for n, s in scopes.items()}
                report(f"sleep(0) under {module.__name__}, {tasks} tasks", race(contestants, 21))


if __name__ == "__main__":
    main()
