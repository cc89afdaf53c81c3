"""The loader's side of its worker processes.

Two threads stand between them and the consumer, which therefore never blocks on a child. One sends
the jobs, and reads an iterable for them. The other receives the batches, and cleans up at the end.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import pickle
import selectors
import signal
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any

from .... import _backends
from ...._checks import import_numpy
from ...._core.background import without_scopes
from ...._core.thread import on_gpu
from ...._errors import DeviceUnavailableError
from ...._transport import pickling
from ...._transport.reader import BlockReader
from ...batch import split
from ...batch.failures import add_note, named
from ...batch.job import BatchJob
from ...delivery.pinning import PinnedArrays
from ...sources.source import library_of
from .. import forks
from ..inline import Inline
from ..pipeline import Consumer, Pipeline
from ..threads import JobQueue, WorkerPool, running, wait_for_threads
from . import child, messages
from .pickling import CodeMessage

_FIXES = {
    "SIGKILL": "The system sends that when memory runs out: lower workers, prefetch or batch_size.",
    "SIGSEGV": "A library has crashed. Pass workers=0 to debug it, or try processes='spawn'.",
}
_EXITED = (
    "Its output may say why. Unless workers are forked, a script must start its work under"
    " `if __name__ == '__main__':`."
)


class _Child:
    def __init__(self, process: Any, to_child: socket.socket) -> None:
        self.process, self.channel = process, to_child
        self.jobs: deque[BatchJob] = deque()  # sent, and not yet answered
        self.has_died = False


class Processes:
    """Jobs go to the children in turn, so a child's copy of a dataset sees the same in each run."""

    def __init__(self, pipeline: Pipeline, consumer: Consumer) -> None:
        plan = pipeline.plan
        self.ahead = plan.workers * plan.prefetch
        self._context: Any = multiprocessing.get_context(plan.start_method)
        self._pipeline, self._consumer = pipeline, consumer
        self._process = os.getpid()
        self._children: list[_Child] = []
        self._submitted: JobQueue = SimpleQueue()
        self._sender = WorkerPool(pipeline, consumer)
        self._receiver: threading.Thread | None = None
        self._sending = threading.Lock()  # held while the sender uses a socket
        pin = functools.partial(_pin, plan.gpus[0].id) if plan.only_gpus else None
        self._blocks: BlockReader | None = BlockReader(self.ahead, pin, private=True)
        self._backend = _backends.active
        # Only the consumer's thread may seed the global generators for an iterable.
        reads_inline = pipeline.reader is not None and plan.isolate_random
        self._inline = Inline(pipeline, consumer) if reads_inline else None

    def start(self) -> None:
        pipeline, plan = self._pipeline, self._pipeline.plan
        running.add(self)
        libraries = [name for name in ("numpy", "torch") if sys.modules.get(name) is not None]
        setup = child.Setup(
            pipeline.cursor.seed,
            pipeline.cursor.epoch,
            plan.only_gpus,
            libraries,
            self._consumer.no_grad,
        )
        # Another loader's thread may be in the dataset, which must not be copied half changed.
        pipeline.in_turn(self._start_children, setup)
        last = None if self._inline else pipeline.close_reader
        self._sender.add("reader-0", self._submitted, self._send, last)
        receiver = threading.Thread(None, self._receive, "devicestack-receiver", daemon=True)
        with _ctrl_c_deferred():
            without_scopes(receiver.start)
            self._receiver = receiver

    def submit(self, job: BatchJob) -> None:
        try:
            has_ended = self._inline and not self._pipeline.in_turn(self._inline.read, job)
        except Exception as error:
            job.fail(error)
        else:
            job.set() if has_ended else self._submitted.put(job)

    def stop(self) -> None:
        if self._process != os.getpid() or sys.is_finalizing():
            return
        self._pipeline.stopped.set()
        for each in self._children:
            messages.end(each.channel)
        self._sender.stop()
        if self._inline is not None:
            self._inline.stop()
        if self._receiver is None:
            self._clean_up()
        else:
            wait_for_threads([self._receiver], 5 * child.GRACE)

    def _start_children(self, setup: child.Setup) -> None:
        plan = self._pipeline.plan
        with forks.paused() if plan.start_method == "fork" else contextlib.nullcontext():
            for _ in range(plan.workers):
                self._start_child(setup)

    def _start_child(self, setup: child.Setup) -> None:
        plan, recipe = self._pipeline.plan, self._pipeline.recipe
        if plan.start_method == "fork" and library_of(type(recipe.data)) in ("jax", "jaxlib"):
            # JAX hangs in a forked process, so its array is read here.
            recipe = recipe._replace(data=import_numpy().asarray(recipe.data))
        code = CodeMessage(recipe)
        with _ctrl_c_deferred(), contextlib.ExitStack() as stack:
            to_child, to_parent = socket.socketpair()
            stack.callback(to_parent.close)
            stack.callback(code.close)
            to_child.setblocking(True)
            args = to_parent, code, setup, plan.context if plan.start_method == "fork" else None
            name = f"devicestack-loader-{len(self._children)}"
            process = self._context.Process(target=child.main, name=name, args=args, daemon=True)
            self._children.append(_Child(process, to_child))
            process.start()

    # The sender's thread

    def _send(self, job: BatchJob) -> None:
        pipeline = self._pipeline
        if (
            pipeline.reader is not None
            and not self._inline
            and not pipeline.in_turn(pipeline.read, job)
        ):
            job.set()
            return
        try:
            request = pickling.dumps((job.samples, job.items))
        except Exception as cause:
            error = TypeError(
                f"An item goes to its worker process as a pickle, and this one cannot be pickled"
                f" ({cause}). Yield arrays and plain values, or leave processes= out."
            )
            add_note(error, "reading", job.samples, pipeline.cursor.epoch)
            raise error from cause
        pipeline.drop_items(job)
        with self._sending:
            if not self._children:  # the epoch has ended
                return
            each = self._children[job.number % len(self._children)]
            each.jobs.append(job)
            with contextlib.suppress(ConnectionError):  # the receiver reports a death
                messages.send(each.channel, request)
        if each.has_died:
            self._report_death(each)

    # The receiver's thread

    def _receive(self) -> None:
        try:
            self._consumer.lend_to(self._receive_until_stopped)
        except BaseException as error:  # the thread cannot have its GPU, say
            while not self._pipeline.stopped.finished:
                for job in (job for each in self._children for job in _unanswered(each)):
                    job.fail(error)
                self._pipeline.stopped.block(0.1)
        finally:
            self._clean_up()

    def _receive_until_stopped(self) -> None:
        stopped = self._pipeline.stopped
        with selectors.PollSelector() as selector:
            for each in self._children:
                selector.register(each.channel, selectors.EVENT_READ, each)
                selector.register(each.process.sentinel, selectors.EVENT_READ, each)
            while selector.get_map() and not stopped.finished:
                for key, _ in selector.select():
                    each = key.data
                    if key.fd != each.channel.fileno():
                        # It has died. What it sent can still be read, and then the channel's end.
                        selector.unregister(key.fileobj)
                        messages.end(each.channel)
                    elif message := messages.receive(each.channel):
                        self._finish(each, message)
                    elif not stopped.finished:
                        selector.unregister(key.fileobj)
                        each.process.join(child.GRACE)
                        each.has_died = True
                        self._report_death(each)
        stopped.block(None)

    def _finish(self, each: _Child, message: messages.Message) -> None:
        assert self._blocks is not None
        job = each.jobs.popleft()
        try:
            payload, layout = pickle.loads(message.payload)
            opened = self._blocks.open(layout, message.descriptor)
            reply: child.Reply = pickle.loads(payload, buffers=opened.buffers)
            if reply.error is not None:
                job.fail(reply.error.unpack())
                return
            job.failures = tuple((row, at, sent.unpack()) for row, at, sent in reply.failures)
            reading, job.transforming, job.collating, job.cpu = reply.seconds
            job.reading += reading
            pinned = PinnedArrays(opened.pinned)
            self._pipeline.pin(job, list(map(split.leaves_of, reply.shares)), pinned)
        except Exception as error:
            job.fail(error)
        else:
            del opened, reply, pinned  # the block must come back as soon as the batch is dropped
            job.set()

    def _report_death(self, each: _Child) -> None:
        status = each.process.exitcode
        if status is None or status >= 0:
            end, fix = f"exited with status {status}", _EXITED
        else:
            name = {int(each): each.name for each in signal.Signals}.get(-status, str(-status))
            end, fix = f"was killed by {name}", _FIXES.get(name, "Pass workers=0 to debug it.")
        for job in _unanswered(each):
            doing = f"while it had {named(job.samples)} of epoch {self._pipeline.cursor.epoch}"
            job.fail(RuntimeError(f"A worker process of DeviceLoader {end} {doing}. {fix}"))

    def _clean_up(self) -> None:
        """Every channel has been ended, which tells the children to leave."""
        deadline = time.monotonic() + child.GRACE
        for process in [each.process for each in self._children if each.process.pid is not None]:
            process.join(max(0, deadline - time.monotonic()))
            process.kill()  # it does nothing to one that has ended
            process.join()
        with self._sending:
            children, self._children = self._children, []
        for each in children:
            each.channel.close()
            each.jobs.clear()
            each.process = None  # which closes its pipes
        if self._blocks is not None and self._backend is _backends.active:
            for gpu in self._pipeline.plan.gpus if self._blocks.is_lending else ():
                with on_gpu(gpu.id) as memory:
                    memory.release(wait=True)  # an unfinished copy would keep its block
        self._blocks = None


def _pin(gpu: int, address: int, size: int) -> Callable[[], None] | None:
    backend = _backends.active

    def unpin() -> None:
        if backend is _backends.active:
            with contextlib.suppress(DeviceUnavailableError), on_gpu(gpu) as memory:
                memory.unregister(address)

    with on_gpu(gpu) as memory:
        return unpin if memory.register(address, size) else None


def _unanswered(each: _Child) -> Iterator[BatchJob]:
    """Takes them off the child's list. The sender and the receiver may both be doing so."""
    with contextlib.suppress(IndexError):
        while True:
            yield each.jobs.popleft()


@contextlib.contextmanager
def _ctrl_c_deferred() -> Iterator[None]:
    """Ctrl-C inside a fork would lose the child's number, or be swallowed by a fork hook."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    caught: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught.pop())
