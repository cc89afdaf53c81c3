"""Random programs whose scopes close in any order, held against a plain list of the open ones."""

import asyncio
import contextlib
import contextvars
import dataclasses
import random

import pytest

import devicestack as ds
from support import in_thread, runner

BLOCKS = ["with", "exit stack", "call", "none", "bound"]
ACTIONS = [*BLOCKS, "await", "leak", "leak", "close", "close", "use", "default", "write", "write"]
ACTIONS += ["start", "resume", "resume", "collect"]


@dataclasses.dataclass(eq=False)
class Entry:
    id: int
    stream: tuple = ()  # the GPU and the pointer of a stream of its own


class Program:
    def __init__(self, gpus, seed):
        self.gpus, self.random = gpus, random.Random(seed)
        self.open, self.leaks, self.generators, self.written = [], [], [], []
        self.decorated = {id: ds.device(id)(lambda steps: list(steps)) for id in range(-1, 4)}
        self.used = self.default = None
        self.in_order = True
        self.dropped_a_gpu = False  # a CPU default in its place leaves CUDA where it is

    def check(self):
        ids = [each.id for each in self.open]
        chosen = [id for id in (self.default, self.used, *ids) if id is not None]
        assert [each.id for each in ds.device_stack()] == ids
        assert ds.get_device().id == [-1, *chosen][-1]
        if (gpus := [id for id in chosen if id >= 0]) or not self.dropped_a_gpu:
            assert self.gpus.landed() == [0, *gpus][-1]
        self.in_order |= not self.open
        if self.in_order:  # a stream that closes under a newer scope lasts as long as that does
            own = dict(each.stream for each in self.open if each.stream)
            assert self.gpus.streams() == tuple(own.get(id, 0) for id in range(4))
        while self.written and max(ids, default=-1) < 0:
            array, expected = self.written.pop()
            assert set(ds.to_cpu(array).tolist()) == expected

    def scope(self):
        id = self.random.randrange(-1, 4)
        make = self.random.choice([ds.device, ds.as_device, None])
        if make is None:
            return ds.device(id, "new"), Entry(id, id >= 0)
        return make(id), Entry(id)

    def opened(self, entry):
        if entry.stream is True:
            entry.stream = entry.id, self.gpus.streams()[entry.id]
        self.open.append(entry)

    def closed(self, entry):
        self.in_order &= self.open[-1] is entry
        self.open.remove(entry)

    def inside(self, entry, depth):
        self.opened(entry)
        yield from self.play(depth + 1)
        self.closed(entry)

    def play(self, depth=0):
        """Yields wherever a task would await."""
        self.check()
        for _ in range(self.random.randrange(5 - depth)):
            action, (scope, entry) = self.random.choice(ACTIONS), self.scope()
            if action == "with":
                with scope:
                    yield from self.inside(entry, depth)
            elif action == "exit stack":
                with contextlib.ExitStack() as exits:
                    exits.enter_context(scope)
                    yield from self.inside(entry, depth)
            elif action == "call":
                self.decorated[entry.id](self.inside(Entry(entry.id), depth))
            elif action == "none":
                with ds.device(None):
                    yield from self.play(depth + 1)
            elif action == "bound":
                ds.bind(self.apart)(depth)
            elif action == "await":
                yield
            elif action == "leak":
                self.leak(scope, entry)
            elif action == "close" and self.leaks:
                self.close_a_leak()
            elif action == "use" and entry.id >= 0:
                self.use(entry.id)
            elif action == "default":
                ds.set_default_device(entry.id)
                self.default = entry.id
                self.dropped_a_gpu |= entry.id < 0
            elif action == "start":
                self.start(entry.id)
            elif action == "resume" and self.generators:
                next(self.random.choice(self.generators)[0])
            elif action == "collect" and self.generators:
                for each in self.random.sample(self.generators.pop(), 2):
                    contextvars.copy_context().run(each.close)
            elif action == "write":
                self.written.append(self.gpus.late_write())
            self.check()

    def apart(self, depth):
        """What a bound call does to its scopes is its own."""
        outer = self.open, self.leaks, self.used
        self.open, self.leaks = [*map(dataclasses.replace, self.open)], []
        list(self.play(depth + 1))
        while self.leaks:
            self.close_a_leak()
        self.open, self.leaks, self.used = outer

    def use(self, id):
        ds.gpu(id).use()
        if self.open:
            self.open[-1].id = id
        else:
            self.used = id

    def leak(self, scope, entry):
        def leaky():
            with scope:
                self.written.append(self.gpus.late_write())
                yield

        next(running := leaky())
        self.leaks.append((running, entry))
        self.opened(entry)

    def close_a_leak(self):
        running, entry = self.leaks.pop(self.random.randrange(len(self.leaks)))
        running.close() if self.random.random() < 0.5 else next(running, None)
        self.closed(entry)

    def start(self, id):
        body = self.generator(Entry(id))
        self.generators.append((ds.device(id)(lambda: body)(), body))

    def generator(self, base):
        """Its scopes are in force only while it runs."""
        while True:
            scope, inner = self.scope()
            with scope:
                for _ in range(2):
                    self.opened(base), self.opened(inner)
                    self.check()
                    if self.random.random() < 0.3:
                        self.use(self.random.randrange(4))
                    del self.open[-2:]
                    yield

    def whole(self):
        for _ in range(3):
            yield from self.play()
        while self.leaks:
            self.close_a_leak()
            self.check()
        for pair in self.generators:
            for each in pair:
                each.close()
        self.check()
        assert self.gpus.streams() == (0, 0, 0, 0)


@pytest.mark.filterwarnings("ignore::devicestack.ScopeWarning")
@pytest.mark.parametrize("where", ["thread", "asyncio", "uvloop"])
def test_cuda_follows_the_newest_open_scope(simulated, where):
    async def in_task(steps):
        for _ in steps:
            await asyncio.sleep(0)

    run = list if where == "thread" else lambda steps: runner(where)(in_task(steps))
    entries = [ds.gpu(id)._entries.copy() for id in range(4)]
    for seed in range(300):
        try:
            in_thread(run, Program(simulated, seed).whole())
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
        ds.set_default_device(None)
    assert [ds.gpu(id)._entries for id in range(4)] == entries
