"""Run the same programs under each installed library's scope, and print who gets them right.

Each judges by where a new array lands. devicestack and CuPy run on simulated GPUs; PyTorch uses
its `cpu` and `meta` devices, and JAX two CPU devices. Under `steer`, those two run on virtual GPUs.
"""

import asyncio
import contextlib
import os
import sys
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
    stream_scope: Callable | None = None  # None where it has no stream without a GPU
    pool: Callable = ThreadPoolExecutor
    setting: Callable = contextlib.nullcontext  # what the programs run in


@contextlib.contextmanager
def patched_pool(workers):
    with ds.patch_threads(), ThreadPoolExecutor(workers) as pool:
        yield pool


def steered(name, landed):
    """The library under our scope. As in its own column, 0 is the CPU, where it starts."""

    @contextlib.contextmanager
    def setting():
        with ds.testing.virtual_gpus(1, libraries=[name]), ds.steer(name, factories=True):
            yield

    return Library(lambda n: ds.device(n - 1), landed, None, patched_pool, setting)


def libraries():
    if support.why_no_simulator() is None:
        support.simulate()
        import cupy

        def landed():
            return cupy.empty(1).device.id

        ours = Library(ds.device, landed, lambda: ds.device(0, stream="new"), patched_pool)
        yield "devicestack", ours
        yield "CuPy", Library(cupy.cuda.Device, landed, lambda: cupy.cuda.Stream(non_blocking=True))
    else:
        print(f"devicestack and CuPy were not run: {support.why_no_simulator()}")
    if torch := optional("torch"):
        names = ["cpu", "meta"]
        yield (
            "PyTorch",
            Library(lambda n: torch.device(names[n]), lambda: int(torch.empty(1).is_meta)),
        )
        yield "PyTorch, steered", steered("torch", lambda: int(torch.empty(1).is_cuda))
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
    if jax := optional("jax"):
        cpus = jax.devices()
        yield (
            "JAX",
            Library(lambda n: jax.default_device(cpus[n]), lambda: jax.numpy.ones(1).device.id),
        )
        yield "JAX, steered", steered("jax", lambda: jax.numpy.ones(1).device.id)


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


def pool_job(library):
    """A standard pool runs a job from a scope"""
    with library.pool(1) as pool, library.scope(1):
        return pool.submit(library.landed).result() == 1


def task_streams(library):
    """Tasks on different streams take turns"""
    current = sys.modules["cupy"].cuda.get_current_stream

    async def work():
        with library.stream_scope():
            mine = current()
            await asyncio.sleep(0)
            return current() is mine

    async def main():
        return await asyncio.gather(work(), work())

    return all(asyncio.run(main()))


def pool_streams(library):
    """A pool's job reads what a stream is writing"""
    with library.pool(1) as pool, library.stream_scope():
        array = sys.modules["cupy"].empty(1, "u1")
        array.data.memset_async(7, 1)
        return pool.submit(array.get).result()[0] == 7


def on_two_threads(work):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(work, (0, 1)))


def verdict(program, library):
    if program in (task_streams, pool_streams) and library.stream_scope is None:
        return "not run"
    wrong = {task_streams: "stream", pool_streams: "bytes"}.get(program, "device")
    try:
        with library.setting():
            return "right" if support.in_thread(program, library) else f"**wrong {wrong}**"
    except Exception as error:
        return f"`{type(error).__name__}`"


def main():
    found = dict(libraries())
    print(f"\n| | {' | '.join(found)} |\n|{'---|' * (len(found) + 1)}")
    programs = tasks, threads, reentry, shared_object, generators
    for program in (*programs, pool_job, task_streams, pool_streams):
        print(f"| {program.__doc__} | {' | '.join(verdict(program, x) for x in found.values())} |")


if __name__ == "__main__":
    main()
