"""Draw a program, run it with and without `stream="new"`, and compare every byte that it reads.

A program is correct as it stands: code hands arrays only to what it starts, and gets them back only
by waiting for that. Tasks, jobs and bound calls may be started in a scope and waited for outside.
The reverse is a documented limit, so no program does it. Two scopes that are open at once may pass
an array through a queue, once its writer has waited for it.
"""

import asyncio
import concurrent.futures
import contextlib
import functools
import itertools
import os
import queue
import threading

import numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import devicestack as ds
import support
from devicestack import _backends

SIZE = 4096
ARRIVALS = ["await", "stream", "both"]
CALLS = ["job", "bound", "to_thread", "call"]
index = st.integers(0, 3)
gpu_number = st.sampled_from([1, 1, 1, 2])
simple = st.one_of(
    st.tuples(st.sampled_from(["write", "upload"])),
    st.tuples(st.sampled_from(["copy", "replace", "move", "free", "read", "compute"]), index),
    st.tuples(st.sampled_from(["on_default", "in_map_devices"]), index),
)


def listed(*steps):
    return st.lists(st.one_of(*steps), min_size=1, max_size=4)


def synchronous(body):
    return listed(
        simple,
        st.tuples(st.just("scope"), gpu_number, body),
        st.tuples(st.just("generator"), gpu_number, st.lists(body, min_size=1, max_size=2), body),
    )


def asynchronous(body):
    return listed(
        simple,
        st.tuples(st.sampled_from(["pause", "join"])),
        st.tuples(st.just("async_scope"), gpu_number, body),
        st.tuples(st.just("async_scope"), gpu_number, body),
        st.tuples(st.just("task"), body),
        st.tuples(st.just("requests"), st.sampled_from(ARRIVALS), listed(simple)),
        st.tuples(st.sampled_from(CALLS), plain_code),
        st.tuples(st.just("pipeline"), st.sampled_from(["writer", "reader"]), listed(simple)),
        st.tuples(st.just("together"), plain_code),
    )


plain_code = st.recursive(listed(simple), synchronous, max_leaves=3)
programs = asynchronous(asynchronous(asynchronous(asynchronous(listed(simple)))))


class Code:
    """One task, job or generator of a program. Each step of a program names a method."""

    def __init__(self, gpus, stream, pool, numbers, arrays=()):
        self.gpus, self.stream, self.pool, self.numbers = gpus, stream, pool, numbers
        self.arrays = list(arrays)
        self.started = []  # for each child, a function that gives something to await
        self.log = []

    def child(self):
        numbers = itertools.count(next(self.numbers) * 7)
        return Code(self.gpus, self.stream, self.pool, numbers, self.arrays)

    def adopt(self, child):
        self.arrays += [each for each in child.arrays if not any(each is a for a in self.arrays)]
        self.log += child.log
        child.arrays = []

    def run(self, steps):
        for name, *arguments in steps:
            getattr(self, name)(*arguments)
        return self

    async def run_async(self, steps):
        for name, *arguments in steps:
            if (waited := getattr(self, name)(*arguments)) is not None:
                await waited

    async def run_to_the_end(self, steps):
        await self.run_async(steps)
        await self.join()
        return self

    # Arrays

    def write(self):
        array = self.gpus.module.empty(SIZE, "u1")
        self.gpus.stall(cycles=1_000_000)
        array.data.memset_async(next(self.numbers) % 160, SIZE)
        self.arrays.append(array)

    def upload(self):
        self.arrays.append(ds.to_gpu(numpy.full(SIZE, next(self.numbers) % 160, "u1")))

    def copy(self, at):
        if self.arrays:
            source = ds.to_gpu(self.arrays[at % len(self.arrays)])
            self.arrays.append(self.gpus.late_copy(source, cycles=1_000_000))

    def compute(self, at):
        """`x = f(x)`, by kernels that need temporaries. Without kernels it is a copy."""
        if self.gpus.kind == "simulated" and not support.can_simulate_torch():
            self.replace(at)
        elif self.arrays:
            x = ds.to_gpu(self.arrays.pop(at % len(self.arrays)))
            self.gpus.stall(cycles=1_000_000)
            self.arrays.append((x + x) + (x + x + x))

    def replace(self, at):
        """`x = f(x)`"""
        if self.arrays:
            at %= len(self.arrays)
            self.copy(at)
            self.free(at)

    def move(self, at):
        if self.arrays:
            at %= len(self.arrays)
            self.arrays[at] = ds.to_device(self.arrays[at], self.gpus[3])

    def free(self, at):
        if self.arrays:
            del self.arrays[at % len(self.arrays)]

    def read(self, at):
        if self.arrays:
            self.log.append(set(ds.to_cpu(self.arrays[at % len(self.arrays)]).tolist()))

    def on_default(self, at):
        """`x = f(x)`, where `f` launches on the default stream, as Numba does."""
        if self.arrays:
            source = ds.to_gpu(self.arrays.pop(at % len(self.arrays)))
            result = self.gpus.module.empty_like(source)
            with self.gpus.module.cuda.Stream.null:
                self.gpus.stall(cycles=1_000_000)
                result.data.copy_from_device_async(source.data, SIZE)
            self.arrays.append(result)

    def in_map_devices(self, at):
        ds.map_devices(self.scope, [self.gpus[1]], [1], [[("replace", at)]])

    # Scopes

    def scope(self, gpu, steps):
        with ds.device(self.gpus[gpu], self.stream):
            self.run(steps)

    async def async_scope(self, gpu, steps):
        earlier, self.started = self.started, []
        with ds.device(self.gpus[gpu], self.stream):
            await self.run_async(steps)
        self.started += earlier

    def generator(self, gpu, turns, between):
        @ds.device(self.gpus[gpu])
        def take_turns():
            with ds.device(self.gpus[gpu], self.stream):
                for steps in turns:
                    self.run(steps)
                    yield

        for _ in take_turns():
            self.run(between)

    # Other tasks and threads

    def pause(self):
        return asyncio.sleep(0)

    def call(self, steps):
        self.run(steps)

    async def to_thread(self, steps):
        await asyncio.to_thread(self.run, steps)

    def task(self, steps):
        task = asyncio.create_task(self.child().run_to_the_end(steps))
        self.started.append(lambda: task)

    async def requests(self, arrival, steps):
        """Three tasks. Each gets an array, by an `await` or from a new stream, and replaces it."""

        def load(code):
            with ds.device(self.gpus[1], None if arrival == "await" else self.stream):
                code.write()
            return code.arrays.pop()

        async def request(code):
            for _ in range(2):
                arrives = load(code) if arrival == "stream" else await asyncio.to_thread(load, code)
                code.arrays.append(arrives)
                del arrives
                await code.async_scope(1, [("replace", -1), ("pause",), ("write",), ("read", -1)])
            return await code.run_to_the_end(steps)

        for child in await asyncio.gather(*(request(self.child()) for _ in range(3))):
            self.adopt(child)

    def side_by_side(self, *works):
        """Start a thread for each, in a scope of its own. All enter, and then all go on."""
        start = threading.Barrier(len(works), timeout=support.WAIT)

        def run(work, code):
            start.wait()
            with ds.device(self.gpus[1], self.stream):
                start.wait()
                work(code)
                start.wait()
            return code

        with ds.ThreadPoolExecutor(len(works)) as pool:
            futures = [pool.submit(run, work, self.child()) for work in works]
        for future in futures:
            self.adopt(future.result())

    def together(self, steps):
        self.side_by_side(*[lambda code: code.run([("write",), *steps])] * 3)

    def pipeline(self, drops_last, steps):
        """One open scope passes arrays to another, and either may be the last to drop them."""
        arrays, taken = queue.SimpleQueue(), threading.Semaphore(0)

        def write(code):
            for _ in range(3):
                code.write()
                ds.get_device().stream.synchronize()
                arrays.put(code.arrays[-1] if drops_last == "writer" else code.arrays.pop())
                taken.acquire(timeout=support.WAIT)
                if drops_last == "writer":
                    code.arrays.pop()
            code.run(steps)

        def read(code):
            for _ in range(3):
                code.arrays.append(arrays.get(timeout=support.WAIT))
                code.replace(-1)
                taken.release()

        self.side_by_side(write, read)

    def job(self, steps):
        future = self.pool.submit(self.child().run, steps)
        self.started.append(functools.partial(asyncio.wrap_future, future))

    def bound(self, steps):
        call = ds.bind(self.child().run)
        self.started.append(functools.partial(asyncio.to_thread, call, steps))

    async def join(self):
        while self.started:
            self.adopt(await self.started.pop()())


def outcome(gpus, steps, stream):
    with ds.ThreadPoolExecutor(1) as pool:
        code = Code(gpus, stream, pool, itertools.count(1))
        asyncio.run(ds.device(gpus[1])(code.run_to_the_end)(steps))
    for at in range(len(code.arrays)):
        code.read(at)
    return code.log


def test_programs_within_the_rule_read_the_same_bytes(cupy_gpus):
    @settings(max_examples=int(os.environ.get("TESTS_PROGRAMS", 100)))
    @given(programs)
    def check(steps):
        assert outcome(cupy_gpus, steps, "new") == outcome(cupy_gpus, steps, None)

    check()


def test_threads_that_open_the_very_first_new_streams(simulated, monkeypatch):
    """Each program starts with no stream made, and its threads all begin to make them at once."""
    cls = type(_backends.active.streams())

    def slow_init(self, *args, init=cls.__init__):
        with contextlib.suppress(threading.BrokenBarrierError):  # a lock may keep the others out
            all_here.wait(0.05)
        init(self, *args)

    @settings(max_examples=5)
    @given(plain_code)
    def check(steps):
        nonlocal all_here
        all_here, logs = threading.Barrier(3), []
        for stream in ("new", None):
            monkeypatch.setattr(_backends.cuda, "_streams", None)
            codes = [Code(simulated, stream, None, itertools.count(n * 40)) for n in range(3)]
            with concurrent.futures.ThreadPoolExecutor(3) as plain:
                list(plain.map(lambda code: code.scope(1, [*steps, ("write",)]), codes))
            for code in codes:
                code.scope(1, [("read", -1)])
            logs.append([code.log for code in codes])
        assert logs[0] == logs[1]

    all_here = None
    monkeypatch.setattr(cls, "__init__", slow_init)
    check()
