"""Run the same five programs under each installed library's scope, and print who gets them right.

Each judges by where a new array lands. devicestack and CuPy run on simulated GPUs; PyTorch uses
its `cpu` and `meta` devices, and JAX two CPU devices.
"""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import devicestack as ds
import support

from .harness import optional


class Library(NamedTuple):
    scope: Callable  # of 0, where arrays land by default, or of 1
    landed: Callable


def libraries():
    if support.why_no_simulator() is None:
        support.simulate()
        import cupy

        yield "devicestack", Library(ds.device, lambda: cupy.empty(1).device.id)
        yield "CuPy", Library(cupy.cuda.Device, lambda: cupy.empty(1).device.id)
    else:
        print(f"devicestack and CuPy were not run: {support.why_no_simulator()}")
    if torch := optional("torch"):
        names = ["cpu", "meta"]
        yield (
            "PyTorch",
            Library(lambda n: torch.device(names[n]), lambda: int(torch.empty(1).is_meta)),
        )
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
    if jax := optional("jax"):
        cpus = jax.devices()
        yield (
            "JAX",
            Library(lambda n: jax.default_device(cpus[n]), lambda: jax.numpy.ones(1).device.id),
        )


def tasks(library):
    """Tasks in different scopes take turns"""

    async def work(n):
        with library.scope(n):
            await asyncio.sleep(0)
            return library.landed()

    async def main():
        return await asyncio.gather(work(0), work(1))

    return asyncio.run(main()) == [0, 1]


def threads(library):
    """Threads in different scopes run at once"""
    together = threading.Barrier(2, timeout=30)

    def work(n):
        with library.scope(n):
            together.wait()
            found = library.landed()
            together.wait()
        return found

    return on_two_threads(work) == [0, 1]


def reentry(library):
    """One scope object is entered twice"""
    scope = library.scope(1)
    with scope:
        with scope:
            pass
        inside = library.landed()
    return (inside, library.landed()) == (1, 0)


def shared_object(library):
    """Two threads share one scope object"""
    scope, entered = library.scope(1), [threading.Event(), threading.Event()]
    left = threading.Event()

    def work(n):  # thread 0 enters first and leaves first
        try:
            with library.scope(n):
                if n:
                    entered[0].wait(30)
                with scope:
                    entered[n].set()
                    (left if n else entered[1]).wait(30)
                return library.landed()
        finally:
            entered[n].set()
            left.set()

    return on_two_threads(work) == [0, 1]


def generators(library):
    """A scope decorates a generator"""

    @library.scope(1)
    def body():
        yield library.landed()

    running = body()
    return (next(running), library.landed()) == (1, 0)


def on_two_threads(work):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(work, (0, 1)))


def verdict(program, library):
    try:
        return "right" if support.in_thread(program, library) else "**wrong device**"
    except Exception as error:
        return f"`{type(error).__name__}`"


def main():
    found = dict(libraries())
    print(f"\n| | {' | '.join(found)} |\n|{'---|' * (len(found) + 1)}")
    for program in (tasks, threads, reentry, shared_object, generators):
        print(f"| {program.__doc__} | {' | '.join(verdict(program, x) for x in found.values())} |")


if __name__ == "__main__":
    main()
