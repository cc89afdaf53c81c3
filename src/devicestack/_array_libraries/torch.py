"""PyTorch: its tensors, and its current device and stream."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from .. import _backends
from .._arrays.find_kind import is_host_array
from .._arrays.kind import Kind, as_bits, native, working_on
from .._backends.thread_local import ThreadLocal, per_thread
from .._backends.virtual.devices import virtual_libraries
from .._core.device import Device, DummyDevice, from_id
from .._core.streams import NewStream, ScopeStream
from .._core.thread import local
from ._setting import Setting, at_every_entry

torch: Any = importlib.import_module("torch")
DeviceContext: Any = importlib.import_module("torch.utils._device").DeviceContext

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_NUMPY_HAS = frozenset(
    getattr(torch, name, None)
    for name in """bool float16 float32 float64 complex64 complex128
        int8 int16 int32 int64 uint8 uint16 uint32 uint64""".split()
)


class _Tensors(Kind):
    library = "PyTorch"

    def claims(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def locate(self, array: Any) -> Device:
        return DummyDevice if getattr(array, "is_cpu", False) else super().locate(array)

    def lacks(self, device: Device) -> str | None:
        if device is DummyDevice or "torch" in virtual_libraries():
            return None
        if _backends.active.virtual:
            fix = 'Pass libraries=["torch"] to virtual_gpus, or --virtual-libraries to pytest.'
        elif device.id >= (count := torch.cuda.device_count()):
            advice = "Choose one of those" if count else "Check its build and the driver"
            fix = f"Version {torch.__version__} finds {count} GPUs. {advice}."
        else:
            return None
        return f"PyTorch cannot use {_backends.label(device.id)}. {fix}"

    def copy(self, array: Any, target: Device) -> Any:
        with working_on(self.locate(array) if target is DummyDevice else target):
            return array.to(str(target), copy=True)

    def cut(self, array: Any, rows: slice, axis: int = 0) -> Any:
        if array.layout not in (torch.strided, torch.jagged):
            raise TypeError(
                f"PyTorch cannot slice a {array.layout} tensor. Call .to_dense() first."
            )
        return super().cut(array, rows, axis)

    def stack(self, arrays: Sequence[Any], out: Any = None) -> Any:
        if out is None:
            return torch.stack(tuple(arrays))
        with torch.no_grad():
            batch = torch.stack(tuple(arrays), out=torch.from_numpy(out).view(arrays[0].dtype))
        return out if type(batch) is torch.Tensor else batch  # a subclass may know more than `out`

    def concatenate(self, arrays: Sequence[Any], axis: int) -> Any:
        return torch.cat(tuple(arrays), axis)

    def host_view(self, array: Any) -> tuple[Any, str | None]:
        if array.dtype in _NUMPY_HAS:
            return array.numpy(force=True), None
        bits = array.detach().view(_INTEGERS[array.element_size()])
        return bits.numpy(), str(array.dtype).removeprefix("torch.")

    def adopt(self, array: Any, dtype: str | None = None) -> Any:
        if dtype is None:
            array, dtype = as_bits(array)
        if is_host_array(array):
            tensor = _from_host(array)
        else:
            tensor = self._from_gpu(array)
        return tensor if dtype is None else tensor.view(getattr(torch, dtype))

    def _from_gpu(self, array: Any) -> Any:
        self.check(device := self.locate(array))
        with working_on(device):
            # This makes PyTorch's current stream wait for CuPy's.
            tensor = torch.from_dlpack(array.copy() if min(array.strides, default=0) < 0 else array)
            if not _backends.active.virtual:
                # CuPy would reuse the block as soon as it is dropped, whatever stream reads it.
                self.finish(tensor := tensor.clone())
        return tensor

    def finish(self, array: Any) -> None:
        if array.is_cuda and not _backends.active.virtual:
            torch.cuda.current_stream(array.device).synchronize()

    def nbytes(self, array: Any) -> int:
        if array.layout == torch.strided:
            return 0 if torch.nn.parameter.is_lazy(array) else int(array.nbytes)
        return int((array._values() if array.is_sparse else array.values()).nbytes)

    def usage(self, gpu: Device) -> tuple[int, int]:
        if _backends.active.virtual or not torch.cuda.is_initialized():
            return 0, 0  # a virtual GPU counts tensors with its own arrays
        used = torch.cuda.memory_allocated(gpu.id)
        return used, torch.cuda.memory_reserved(gpu.id) - used

    def empty_cache(self, gpu: Device) -> None:
        torch.cuda.empty_cache()  # of every GPU, because PyTorch has no call for one


KIND = _Tensors()


def _from_host(array: Any) -> Any:
    # A tensor can always be written to, and has neither a byte order nor negative strides.
    plain = array.flags.behaved and array.dtype.isnative  # "behaved": aligned and writeable
    for step in array.strides:
        plain = plain and step >= 0 and step % array.itemsize == 0
    if not plain:
        array = array.astype(native(array.dtype), "C")
    return torch.from_numpy(array)


# PyTorch's allocator may record on any stream that it has seen, whenever it frees a tensor. So
# each is kept alive here, beside PyTorch's object for it.
_seen: dict[tuple[int, int], tuple[Any, Any]] = {}


def _as_torch_stream(stream: Any, gpu: int) -> Any:
    if stream.ptr <= 1:  # both handles mean the default stream
        return torch.cuda.default_stream(gpu)
    if (gpu, stream.ptr) not in _seen:
        # The class is all that PyTorch has before version 2.7.
        adopt = getattr(torch.cuda, "get_stream_from_external", torch.cuda.ExternalStream)
        _seen[gpu, stream.ptr] = stream, adopt(stream.ptr, gpu)
    return _seen[gpu, stream.ptr][1]


class _Entered(NamedTuple):
    """A scope's stream that has been made PyTorch's current one."""

    source: ScopeStream
    stream: Any
    displaced: Any
    ordered_here: bool


class _Thread(ThreadLocal):
    entered: list[_Entered] = per_thread(list)


_thread = _Thread()


def _follow_streams(device: Device | None, stream: Any) -> None:
    """PyTorch's current device needs no follower: every move of a thread includes it."""
    if _backends.active.virtual or _backends.active.forked:  # there is nothing of CUDA's to set
        return
    # All of the thread's streams count, because a copy reads its source on another GPU's.
    wanted = [] if device is None else [each for each in local.thread.streams if not each.raw]
    if (wanted or _thread.entered) and torch.cuda.device_count():
        before = local.thread.snapshot()
        try:
            _set_streams(wanted)
        finally:
            local.thread.restore_gpu(before)  # `set_stream` goes to its stream's GPU


def _set_streams(wanted: list[ScopeStream]) -> None:
    entered = _thread.entered
    while [each.source for each in entered] != wanted[: len(entered)]:
        last = entered.pop()
        torch.cuda.set_stream(last.displaced)
        if last.ordered_here:
            last.displaced.wait_stream(last.stream)
    for source in wanted[len(entered) :]:
        is_pytorchs = isinstance(source.given, torch.Stream)
        stream = source.given if is_pytorchs else _as_torch_stream(source.stream, source.gpu)
        displaced = torch.cuda.current_stream(source.gpu)
        # A new stream is in order with the default one, and with CuPy's stream around it.
        # PyTorch's may be neither.
        apart = isinstance(source, NewStream) and displaced.cuda_stream not in (
            0,
            source.loan.enclosing.ptr,
        )
        torch.cuda.set_stream(stream)
        if apart:
            stream.wait_stream(displaced)
        entered.append(_Entered(source, stream, displaced, apart))


_Modes = tuple[tuple[int, Any], ...]  # device modes, each after its place among the thread's modes
_default_device = Setting()


@at_every_entry
def _follow_factories(device: Device | None, stream: Any) -> None:
    # On the CPU a mode would slow every operation, and change nothing.
    modes = () if device is None or device.id < 0 else _modes_for(_backends.active, device.id)
    _default_device.follow(device, modes, _swap_device_modes)


@functools.lru_cache(maxsize=64)
def _modes_for(backend: object, gpu: int) -> _Modes:
    """The mode of `with torch.device(...)`, which `torch.compile` knows, under any others."""
    KIND.check(from_id(gpu))  # once for each backend
    return ((0, DeviceContext(f"cuda:{gpu}")),)


def _swap_device_modes(new: _Modes) -> _Modes:
    """A user's `with torch.device(...)` pops the top mode, so each must come back to its place."""
    old, modes = [], []
    for at, mode in enumerate(take_modes()):
        if isinstance(mode, DeviceContext):
            old.append((at, mode))
        else:
            modes.append(mode)
    for at, mode in new:
        modes.insert(at, mode)
    put_modes(modes)
    return tuple(old)


def followers(factories: bool) -> list[Callable[[Device | None, Any], None]]:
    return [_follow_streams, _follow_factories] if factories else [_follow_streams]


def thread_state() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """The calling thread's modes. The result puts them in force for a block on another thread."""
    gradients, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    caches_casts = torch.is_autocast_cache_enabled()
    casts = {
        kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
        for kind in ("cpu", "cuda")
    }

    @contextlib.contextmanager
    def in_force() -> Iterator[None]:
        # Every mode is set, on or off, so none is left from an earlier call on this thread.
        torch.set_autocast_cache_enabled(caches_casts)
        for kind, (enabled, dtype) in casts.items():
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)
        torch.autocast_increment_nesting()  # or the end of an inner block would empty the cache
        try:
            with torch.inference_mode(inference), torch.set_grad_enabled(gradients):
                yield
        finally:
            torch.autocast_decrement_nesting()
            torch.clear_autocast_cache()  # it holds copies of weights, which may be about to change

    return in_force


def forget_thread_state() -> None:
    """Undo `set_default_device` and `set_stream` on this thread, which is in no `with` block."""
    torch.set_default_device(None)
    if torch.cuda.is_initialized() and (gpu := _backends.cuda.peek()) is not None:
        torch.cuda.set_stream(torch.cuda.default_stream(gpu))


def take_modes() -> list[Any]:
    """Take all of this thread's function modes off. The oldest is first."""
    modes: list[Any] = []
    while torch._C._len_torch_function_stack():
        modes.insert(0, torch._C._pop_torch_function_stack())
    return modes


def put_modes(modes: list[Any]) -> None:
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)
