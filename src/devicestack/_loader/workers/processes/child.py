"""A worker process: it makes each batch that it is sent, and ends with its parent."""

from __future__ import annotations

import contextvars
import functools
import gc
import importlib
import multiprocessing
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from .... import _backends
from ...._backends.cpu_only import WithheldGpus
from ...._core.scope import device
from ...._core.stack import EMPTY, process, variable
from ...._trees import tree as trees
from ... import sample
from ...batch import split
from ...batch.failures import add_note
from ...batch.job import BatchJob
from ...batch.making import BatchMaker, StoppedError
from ...latch import Latch
from ...per_worker import closing_opened
from . import messages, pickling
from .blocks import SPARE, Arena
from .pickling import Parcel, SentError

GRACE = 1.0  # the seconds that a child gets to leave the user's code and close what it has opened
_RECHECK_MS = 500
_NO_GPU = (
    "this is a worker process of a DeviceLoader, and those run on the CPU. Return host arrays,"
    " which the loader copies to the GPU, and do GPU work in your loop. Or leave processes= out."
)


class Setup(NamedTuple):
    """What a child needs beside the user's code."""

    seed: int
    epoch: int
    prefetch: int
    libraries: list[str]  # those with a global generator that the parent has imported
    no_grad: bool


class Reply(NamedTuple):
    shares: list[Any]  # a tree for each device
    error: SentError | None = None
    failures: tuple[tuple[int, Any, SentError], ...] = ()
    seconds: tuple[float, ...] = (0, 0, 0, 0)  # reading, transforming, collating and the CPU's


def main(
    to_parent: socket.socket, parcel: Parcel, setup: Setup, context: contextvars.Context | None
) -> None:
    """`context` holds the user's context variables, which only a fork can inherit."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then ends this
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # an inherited handler might save a checkpoint
    signal.set_wakeup_fd(-1)
    gc.freeze()  # collecting inherited objects would copy their pages, and call into CUDA
    to_parent.setblocking(True)
    (context or contextvars.Context()).copy().run(_run_on_cpu, to_parent, parcel, setup)


def _run_on_cpu(to_parent: socket.socket, parcel: Parcel, setup: Setup) -> None:
    _backends.active = WithheldGpus(_NO_GPU)
    process.set(-1)
    variable.set(EMPTY)
    stopped = Latch()
    threading.Thread(target=_end_with_parent, args=(to_parent, stopped), daemon=True).start()
    with device("cpu"), closing_opened():
        try:
            make = _prepare(parcel, setup, stopped)
        except Exception as error:
            make = functools.partial(_refuse, SentError.of(error))
        _answer_requests(to_parent, make, setup.prefetch + SPARE)


def _end_with_parent(to_parent: socket.socket, stopped: Latch) -> None:
    parent: Any = multiprocessing.parent_process()
    watched, first_parent = select.poll(), os.getppid()
    watched.register(to_parent, select.POLLHUP)
    watched.register(parent.sentinel, select.POLLIN)
    # Processes that the parent forked later keep both of those open, so its number is asked too.
    while not watched.poll(_RECHECK_MS) and os.getppid() == first_parent:
        pass
    stopped.set()
    messages.end(to_parent)
    time.sleep(GRACE)
    os._exit(1)


Make = Callable[[bytearray, Arena], bytes]


def _prepare(parcel: Parcel, setup: Setup, stopped: Latch) -> Make:
    for name in setup.libraries:  # or the first sample, which may import one, could not be seeded
        library = importlib.import_module(name)
        if name == "torch":
            library.set_num_threads(1)
            library.set_grad_enabled(not setup.no_grad)
    cursor = sample.Cursor(setup.seed, setup.epoch, sample.LOAD, isolated=True)
    cursor.passes = (object(),)
    return functools.partial(_make, BatchMaker(parcel.open(), cursor, stopped), setup.epoch)


def _answer_requests(to_parent: socket.socket, make: Make, most_blocks: int) -> None:
    arena_of = functools.lru_cache(most_blocks)(lambda block_number: Arena())
    while (message := messages.receive(to_parent)) is not None:
        assert message.descriptor is not None
        arena = arena_of(message.number)
        arena.begin(message.descriptor)
        try:
            reply = make(message.payload, arena)
        except StoppedError:
            return
        except BaseException as error:
            reply = _refuse(SentError.of(error))
        os.close(message.descriptor)
        try:
            messages.send(to_parent, reply, arena.used)
        except ConnectionError:
            return


def _make(maker: BatchMaker, epoch: int, request: bytearray, arena: Arena) -> bytes:
    cpu, job = time.process_time(), BatchJob(-1)
    job.samples, job.items = pickling.loads(request)
    shares = [
        trees.rebuild(shape, leaves) for leaves, shape in maker.make(job, arena.allocate, None)
    ]
    failures = tuple((row, index, SentError.of(error)) for row, index, error in job.failures)
    seconds = job.reading, job.transforming, job.collating, time.process_time() - cpu
    # The parent finds the same leaves, and sends on to a GPU just those.
    leaves = [leaf for share in shares for leaf in split.leaves_of(share)[0]]
    try:
        return pickling.dumps(Reply(shares, None, failures, seconds), arena, leaves)
    except Exception as cause:
        error = TypeError(
            f"A batch leaves its worker process as a pickle, and this one cannot be pickled"
            f" ({cause}). Return arrays, plain values, and classes from a module's top level."
        )
        add_note(error, "collating", job.samples, epoch)
        raise error from cause


def _refuse(error: SentError, *_: object) -> bytes:
    return pickling.dumps(Reply([], error))
