"""Copy tensors to a GPU on a side stream, with PyTorch alone.

The side stream allocates each copy, so a copy never waits for the training step that is running.
At delivery the consumer's stream waits for the copy, and `record_stream` keeps the allocator from
reusing the tensor's memory before that stream has finished with it.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import os
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .. import _backends
from .._arrays import log
from .._backends.cuda.capture import relaxed
from .._core.device import Device

torch: Any = importlib.import_module("torch")
_FOR_EVERY_GPU = 1  # cudaHostRegisterPortable


def pin(gpu: int, address: int, size: int) -> Callable[[], None] | None:
    """A `shared_memory.Pin`. The memory is pinned for every GPU, by way of this one."""
    if _backends.active.virtual:
        return None
    with torch.cuda.device(gpu), relaxed():
        if int(torch.cuda.cudart().cudaHostRegister(address, size, _FOR_EVERY_GPU)) == 0:
            return functools.partial(_unpin, gpu, address)
        # CUDA would report the refusal again after this thread's next kernel. This is that kernel.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=torch.device("cuda", gpu))
    return None


def _unpin(gpu: int, address: int) -> None:
    with torch.cuda.device(gpu), relaxed():
        torch.cuda.cudart().cudaHostUnregister(address)


@functools.cache
def _side_stream(gpu: int) -> Any:
    """All loaders share it, because PyTorch's allocator keeps a cache for each stream."""
    return torch.cuda.Stream(gpu)


def _after_fork_in_child() -> None:
    """Freeing a batch records an event, which aborts a forked child. Garbage may hold a batch."""
    if _side_stream.cache_info().currsize:
        gc.freeze()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)


class Copies(NamedTuple):
    tensors: list[Any]
    done: Any  # an event. It is None on a virtual GPU, where a copy has ended when it returns


class TensorCopier:
    """Copies one epoch's batches to one GPU."""

    def __init__(self, device: Device, most_waiting: int) -> None:
        """At most `most_waiting` delivered batches wait for the consumer's stream to reach them."""
        self._device, self._most_waiting = device, most_waiting
        self._target = torch.device("cuda", device.id)
        self._sources: deque[tuple[Any, object]] = deque()  # each after the event of its copy
        self._waiting: deque[Any] = deque()  # an event on the consumer's stream for each delivery
        weakref.finalize(self, _finish, self._sources, os.getpid()).atexit = False

    def start(self, sources: Sequence[Any], non_blocking: bool = True) -> Copies:
        """With `non_blocking`, nobody may write to a pinned source while it is referred to."""
        log.copying(sources, self._device)
        if _backends.active.virtual:
            return Copies([each.to(self._target) for each in sources], None)
        # Without the outer block, leaving the stream would create a context on the current GPU.
        with torch.cuda.device(self._target), torch.cuda.stream(_side_stream(self._device.id)):
            self._catch_up()
            side = torch.cuda.current_stream()
            try:
                with torch.inference_mode(False):  # a batch that is copied ahead may be trained on
                    copies = [each.to(self._target, non_blocking=non_blocking) for each in sources]
                self._sources.append((done := side.record_event(), sources))
            except BaseException:
                side.synchronize()  # nothing holds the sources of the copies that have started
                raise
        return Copies(copies, done)

    def deliver(self, copies: Copies, others: Sequence[Any] = ()) -> list[Any]:
        """The copies, which are now safe on PyTorch's current stream.

        So are `others`, which are tensors that another thread has finished making on this GPU.
        """
        if copies.done is not None:
            with torch.cuda.device(self._target):
                stream = torch.cuda.current_stream()
                _wait_for_copy(stream, copies.done)
                for tensor in (*copies.tensors, *filter(_has_own_storage, others)):
                    _keep_for(stream, tensor)
                self._waiting.append(stream.record_event())
        return copies.tensors

    def finish(self) -> None:
        """Wait for the copies that have started, and let go of their sources."""
        _finish(self._sources, os.getpid())

    def _catch_up(self) -> None:
        """A host that ran far ahead of its GPU would fill that GPU with batches."""
        with relaxed():
            while len(self._waiting) > self._most_waiting:
                self._waiting.popleft().synchronize()
            with contextlib.suppress(IndexError):  # another thread may be in `finish`
                while self._sources[0][0].query():
                    self._sources.popleft()


def _wait_for_copy(stream: Any, done: Any) -> None:
    stream.wait_event(done)


def _keep_for(stream: Any, tensor: Any) -> None:
    tensor.record_stream(stream)


def _has_own_storage(tensor: Any) -> bool:
    """`record_stream` takes no other tensor."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_special = is_wrapper or tensor.is_nested or tensor.is_quantized
    return tensor.is_cuda and tensor.layout == torch.strided and not is_special


def _finish(sources: deque[tuple[Any, object]], process: int) -> None:
    if sources and process == os.getpid():
        with relaxed(), contextlib.suppress(IndexError):
            sources[-1][0].synchronize()
        sources.clear()
