"""A worker process: it makes each batch that it is sent, and ends with its parent."""

from __future__ import annotations

import contextvars
import functools
import gc
import importlib
import multiprocessing
import os
import pickle
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from .... import _backends
from ...._arrays.find_kind import is_host_array
from ...._backends.cpu_only import WithheldGpus
from ...._transport import pickling
from ...._transport.writer import BlockWriter
from ...._trees import tree as trees
from ... import sample
from ...batch import split
from ...batch.collate import has_numbers
from ...batch.failures import add_note
from ...batch.job import BatchJob
from ...batch.making import BatchMaker, StoppedError
from ...latch import Latch
from ...per_worker import closing_opened
from . import messages
from .cpu_scope import enter_cpu_scope
from .pickling import CodeMessage, SentError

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
    only_gpus: bool  # whether every array of numbers is bound for a GPU
    libraries: list[str]  # those with a global generator that the parent has imported
    no_grad: bool


class Reply(NamedTuple):
    shares: list[Any]  # a tree for each device
    error: SentError | None = None
    failures: tuple[tuple[int, Any, SentError], ...] = ()
    seconds: tuple[float, ...] = (0, 0, 0, 0)  # reading, transforming, collating and the CPU's


def main(
    to_parent: socket.socket, code: CodeMessage, setup: Setup, context: contextvars.Context | None
) -> None:
    """`context` holds the user's context variables, which only a fork can inherit."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then ends this
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # an inherited handler might save a checkpoint
    signal.set_wakeup_fd(-1)
    gc.freeze()  # collecting inherited objects would copy their pages, and call into CUDA
    to_parent.setblocking(True)
    (context or contextvars.Context()).copy().run(_run_on_cpu, to_parent, code, setup)


def _run_on_cpu(to_parent: socket.socket, code: CodeMessage, setup: Setup) -> None:
    _backends.active = WithheldGpus(_NO_GPU)
    enter_cpu_scope()
    stopped = Latch()
    threading.Thread(target=_end_with_parent, args=(to_parent, stopped), daemon=True).start()
    with closing_opened():
        try:
            make = _prepare(code, setup, stopped)
        except Exception as error:
            make = functools.partial(_refuse, SentError.of(error))
        _answer_requests(to_parent, make)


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


Make = Callable[[bytearray, BlockWriter], bytes]


def _prepare(code: CodeMessage, setup: Setup, stopped: Latch) -> Make:
    for name in setup.libraries:  # or the first sample, which may import one, could not be seeded
        library = importlib.import_module(name)
        if name == "torch":
            library.set_num_threads(1)
            library.set_grad_enabled(not setup.no_grad)
    if (dask := sys.modules.get("dask")) is not None:  # a fork has lost the threads of Dask's pool
        dask.config.set(scheduler="synchronous")
    cursor = sample.Cursor(setup.seed, setup.epoch, sample.LOAD, isolated=True)
    return functools.partial(_make, BatchMaker(code.open(), cursor, stopped), setup)


def _answer_requests(to_parent: socket.socket, make: Make) -> None:
    writer = BlockWriter()
    while (message := messages.receive(to_parent)) is not None:
        writer.begin()
        try:
            reply = make(message.payload, writer)
        except StoppedError:
            return
        except BaseException as error:
            writer.begin()
            reply = _refuse(SentError.of(error))
        layout, descriptor = writer.finish()
        try:
            messages.send(to_parent, pickle.dumps((reply, layout)), descriptor)
        except ConnectionError:
            return


def _make(maker: BatchMaker, setup: Setup, request: bytearray, writer: BlockWriter) -> bytes:
    cpu, job = time.process_time(), BatchJob(-1)
    job.samples, job.items = pickle.loads(request)
    made = maker.make(job, functools.partial(pickling.empty_array, writer), None)
    shares = [trees.rebuild(shape, leaves) for leaves, shape in made]
    if setup.only_gpus:
        shares = [_for_gpu(share, writer) for share in shares]
    failures = tuple((row, index, SentError.of(error)) for row, index, error in job.failures)
    seconds = job.reading, job.transforming, job.collating, time.process_time() - cpu
    try:
        return pickling.dumps(Reply(shares, None, failures, seconds), writer)
    except Exception as cause:
        error = TypeError(
            f"A batch leaves its worker process as a pickle, and this one cannot be pickled"
            f" ({cause}). Return arrays, plain values, and classes from a module's top level."
        )
        add_note(error, "collating", job.samples, setup.epoch)
        raise error from cause


def _for_gpu(share: Any, writer: BlockWriter) -> Any:
    """The parent finds the same leaves, and copies the arrays of numbers among them to a GPU."""
    leaves, shape = split.leaves_of(share)
    for at, leaf in enumerate(leaves):
        if not is_host_array(leaf) or has_numbers(leaf.dtype):
            leaves[at] = pickling.for_gpu(writer, leaf)
    return trees.rebuild(shape, leaves)


def _refuse(error: SentError, *_: object) -> bytes:
    return pickling.dumps(Reply([], error))
