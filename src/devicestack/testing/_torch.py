"""PyTorch on virtual GPUs.

A tensor's data stays on the host, and its storage is tagged with a GPU. Views and parameters share
a storage, and so the tag. A function mode sees every call, answers questions about devices from
the tags, refuses what hardware would, and tags the results.
"""

from __future__ import annotations

import contextlib
import importlib
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

from .. import _backends
from .._array_libraries.torch import KIND, DeviceContext, put_modes, take_modes, torch
from .._backends.thread_local import ThreadLocal
from .._backends.virtual import array as virtual
from .._backends.virtual.devices import virtual_libraries
from .._steer import steer

_CPU = -1
_TAG = "_virtual_gpu"
# These may take tensors from several devices, and what they return goes with the first.
_FOLLOW_FIRST = frozenset(
    """__set__ __setitem__ _has_compatible_shallow_copy_type backward copy_ expand_as is_same_size
    is_set_to module_load reshape_as resize_as_ set_ view_as""".split()
)
# These take their indices or lengths from the host. The first two return lengths there too.
_PACKING = ("_pack_padded_sequence", "_pad_packed_sequence")
_HOST_INDICES = frozenset(
    (*_PACKING, "__getitem__", "index_put", "index_put_", "tensor_split", "ctc_loss")
) | frozenset(("lstm", "gru", "rnn_relu", "rnn_tanh"))


def _bearer(tensor: Any) -> Any:
    """The object that carries a tensor's tag."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if torch._C._has_storage(tensor) else tensor


def _gpu_of(tensor: Any) -> int:
    return getattr(_bearer(tensor), _TAG, _CPU)


def _tag(bearer: Any, gpu: int) -> None:
    if gpu == _CPU or hasattr(bearer, _TAG):
        return
    if isinstance(bearer, torch.UntypedStorage):
        try:
            virtual.backend().pool.count(gpu, bearer, bearer.nbytes())
        except MemoryError as error:
            raise torch.OutOfMemoryError(str(error)) from None
    setattr(bearer, _TAG, gpu)


def _tensors(values: Any) -> list[Any]:
    if isinstance(values, (list, tuple)):
        return [tensor for value in values for tensor in _tensors(value)]
    return [values] if isinstance(values, torch.Tensor) else []


def _read(device: Any) -> int | None:
    """The GPU that a `device` argument names, or the CPU. None for others, such as "meta"."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        return _CPU if device.type == "cpu" else None
    gpu: int = _backends.active.current() if device.index is None else device.index
    _backends.active.check(gpu)
    return gpu


def _put(tensor: Any, gpu: int) -> Any:
    if _gpu_of(tensor) != gpu:
        tensor = tensor.to(copy=True)
        _tag(_bearer(tensor), gpu)
    return tensor


def _to(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """`Tensor.to` takes a device, a dtype or a tensor to be like, by position or by name."""
    if "device" in kwargs or "other" in kwargs:
        args = (kwargs.pop("device" if "device" in kwargs else "other"), *args)
    gpu: int | None = _gpu_of(tensor)
    if args and isinstance(args[0], torch.Tensor):
        gpu = None if args[0].is_meta else _gpu_of(args[0])
    elif args and isinstance(args[0], (str, int, torch.device)):
        gpu = _read(args[0])
        args = args if gpu is None else ("cpu", *args[1:])
    result = tensor.to(*args, **kwargs)
    if gpu is None:
        return result
    if result is tensor:
        return _put(tensor, gpu)
    _tag(_bearer(result), gpu)
    return result


def _as_tensor(function: Any, data: Any, *args: Any, device: Any = None, **kwargs: Any) -> Any:
    """`as_tensor` and its like share their argument's memory, unless the device differs."""
    data = _from_virtual(data) if isinstance(data, virtual.ndarray) else data
    kwargs.pop("pin_memory", None)
    tensor = function(data, *args, **kwargs)
    if isinstance(data, torch.Tensor):
        _tag(_bearer(tensor), _gpu_of(data))
    if device is None:
        return tensor
    tensor = _to(tensor, device)
    return tensor.detach().requires_grad_() if kwargs.get("requires_grad") else tensor


def _refuse_numpy(tensor: Any, *args: Any, force: bool = False, **kwargs: Any) -> Any:
    if force:
        return tensor.numpy(force=True).copy()
    raise TypeError(
        f"can't convert a {_backends.label(_gpu_of(tensor))} tensor to numpy."
        " Use Tensor.cpu() to copy the tensor to host memory first."
    )


def _describe(tensor: Any, **options: Any) -> str:
    text = torch.Tensor.__repr__(tensor, **options)
    return f"{text[:-1]}, device='{_backends.label(_gpu_of(tensor))}')"


def _to_virtual(tensor: Any, **options: Any) -> Any:
    if tensor.requires_grad:
        raise BufferError("Can't export tensors that require gradient, use tensor.detach()")
    data, dtype = KIND.host_view(tensor)
    if dtype is not None:
        data = data.view(getattr(importlib.import_module("ml_dtypes"), dtype))
    return virtual.on(_gpu_of(tensor), data)


def _from_virtual(array: Any) -> Any:
    tensor = KIND.adopt(array._data)
    setattr(_bearer(tensor), _TAG, array.device.id)  # the pool has counted this memory
    return tensor


# What a method or an attribute gives for any tensor,
_MOVES: dict[str, Callable[..., Any]] = {
    "to": _to,
    "cuda": lambda t, device=None, *_, **__: _to(t, "cuda" if device is None else device),
    "cpu": lambda t, **_: _to(t, "cpu"),
    "type_as": _to,
    "pin_memory": lambda t: t.clone(),
}
# and for one that is on a GPU.
_ANSWERS: dict[str, Callable[..., Any]] = {
    "device": lambda t: torch.device("cuda", _gpu_of(t)),
    "is_cuda": lambda t: True,
    "is_cpu": lambda t: False,
    "get_device": _gpu_of,
    "numpy": _refuse_numpy,
    "__array__": _refuse_numpy,
    "__dlpack__": _to_virtual,
    "__dlpack_device__": lambda t: (2, _gpu_of(t)),
    "__repr__": _describe,
}


def _shared_gpu(name: str, inputs: list[Any]) -> int:
    """Where an operation runs. As on hardware, a host tensor with no axis goes with any device."""
    if name in _FOLLOW_FIRST:
        inputs = inputs[:1]
    elif name in _HOST_INDICES:
        others = [each for each in inputs[1:] if each.is_floating_point() or _gpu_of(each) >= 0]
        inputs = [inputs[0], *others]
    with torch._C.DisableTorchFunction():  # a lazy module's parameter would refuse `dim`
        devices = dict.fromkeys(_gpu_of(t) for t in inputs if _gpu_of(t) != _CPU or t.dim())
    if len(devices) > 1:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {name} found"
            f" {' and '.join(map(_backends.label, devices))}. Move them with to_device()."
        )
    return next(iter(devices), _CPU)


def _run(function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    inputs = _tensors([args, list(kwargs.values())])
    if "pin_memory" in kwargs:
        kwargs["pin_memory"] = False
    if name == "grad" and function is torch.autograd.grad:
        return _each_like(function(*args, **kwargs), _tensors(args[1]))
    if name.startswith("_foreach_"):
        return _each_like(function(*args, **kwargs), _tensors(args[0]))
    if kwargs.get("device") is None:
        gpu = _shared_gpu(name, inputs)
    elif (named := _read(kwargs["device"])) is None:
        return function(*args, **kwargs)
    else:
        gpu, kwargs["device"] = named, "cpu"
    with _autocast_of(gpu):
        result = function(*args, **kwargs)
    if gpu != _CPU:
        given = [_bearer(each) for each in inputs]
        for bearer in map(_bearer, _tensors(result[0] if name in _PACKING else result)):
            if not any(bearer is each for each in given):  # a view stays with its base
                _tag(bearer, gpu)
    return result


def _autocast_of(gpu: int) -> Any:
    """The CPU's kernels do a virtual GPU's work, so CUDA's autocast must become the CPU's."""
    enabled = torch.is_autocast_enabled("cuda")
    if gpu == _CPU or not (enabled or torch.is_autocast_enabled("cpu")):
        return contextlib.nullcontext()
    return torch.autocast("cpu", torch.get_autocast_dtype("cuda"), enabled, cache_enabled=False)


def _each_like(results: Any, models: list[Any]) -> Any:
    for result, model in zip(results or (), models, strict=False):
        if result is not None:
            _tag(_bearer(result), _gpu_of(model))
    return results


class _Mode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        if "torch" not in virtual_libraries():  # another thread's mode outlives the block
            return function(*args, **kwargs)
        if function in (torch.device, torch._C._nn._parse_to):  # a CPU build refuses a bare number
            args = (f"cuda:{args[0]}", *args[1:]) if args and type(args[0]) is int else args
            return function(*args, **kwargs)
        if name == "__get__":
            name = getattr(function.__self__, "__name__", "")
        if args and isinstance(args[0], torch.Tensor):
            if name in _MOVES:
                return _MOVES[name](*args, **kwargs)
            if name in _ANSWERS and _gpu_of(args[0]) != _CPU:
                return _ANSWERS[name](*args, **kwargs)
        if function in torch.utils._device._device_constructors() and kwargs.get("device") is None:
            # A default device's mode lies under this one, where it would act too late.
            below = torch.overrides._get_current_function_mode_stack()[:1]
            kwargs["device"] = (
                below[0].device if below and type(below[0]) is DeviceContext else None
            )
        with torch._C.DisableTorchFunction() if "device" in kwargs else contextlib.nullcontext():
            if args and function in (torch.as_tensor, torch.asarray, torch.tensor):
                return _as_tensor(function, *args, **kwargs)
            return _run(function, name, args, kwargs)


class _Thread(ThreadLocal):
    mode: _Mode | None = None


_thread = _Thread()


def _set_mode(wanted: bool) -> None:
    """PyTorch keeps modes by thread. Ours goes under the user's, who will pop theirs first."""
    if wanted == (_thread.mode is not None):
        return
    modes = take_modes()
    if wanted:
        _thread.mode = _Mode()
        modes.insert(int(bool(modes) and type(modes[0]) is DeviceContext), _thread.mode)
    elif _thread.mode in modes:
        modes.remove(_thread.mode)
        _thread.mode = None
    put_modes(modes)


def _set_mode_in_scope(device: object, stream: object) -> None:
    """A thread that is older than the block, as a pool's may be, gets the mode in a scope."""
    if device is not None and "torch" in virtual_libraries():
        _set_mode(True)


def _with_mode(bootstrap: Callable[[threading.Thread], None]) -> Callable[[threading.Thread], None]:
    def run(thread: threading.Thread) -> None:
        _set_mode(True)
        try:
            bootstrap(thread)
        finally:
            _set_mode(False)

    return run


def _switch(gpu: int) -> int:
    if gpu < 0:
        return gpu
    previous = _backends.active.current()
    virtual.backend().device(gpu).use()
    return previous


def _nothing(*args: Any, **kwargs: Any) -> None:
    """Virtual work ends before its call returns, and leaves nothing cached."""


def _properties(device: Any = None) -> SimpleNamespace:
    name, (major, minor), _ = _backends.active.info(_index(device))
    return SimpleNamespace(name=name, major=major, minor=minor, total_memory=_memory(device)[1])


def _memory(device: Any = None) -> tuple[int, int]:
    return _backends.active.free_memory([_index(device)])[0]


def _index(device: Any) -> int:
    return _read("cuda" if device is None else device) or 0


_STREAM = SimpleNamespace(cuda_stream=0, synchronize=_nothing, is_capturing=lambda: False)
# As on hardware, PyTorch's current GPU is the thread's.
_CUDA: dict[str, Any] = {
    "is_available": lambda: _backends.active.count() > 0,
    "device_count": lambda: _backends.active.count(),
    "current_device": lambda: _backends.active.current(),
    "set_device": lambda device: _switch(torch.cuda._get_device_index(device)),
    "_exchange_device": _switch,
    "_maybe_exchange_device": _switch,
    "current_stream": lambda device=None: _STREAM,
    "get_device_properties": _properties,
    "mem_get_info": _memory,
    "is_bf16_supported": lambda *_, **__: True,
    "is_current_stream_capturing": lambda: False,
    **dict.fromkeys(("synchronize", "empty_cache", "get_rng_state", "set_rng_state"), _nothing),
    **dict.fromkeys(("init", "reset_peak_memory_stats"), _nothing),
}
# What `torch.accelerator` calls in `torch._C`. Optimizers and trainers ask it, not `torch.cuda`.
_ACCELERATOR: dict[str, Any] = {
    "_accelerator_getAccelerator": lambda: torch.device("cuda"),
    "_accelerator_getDeviceIndex": _CUDA["current_device"],
    "_accelerator_getStream": _CUDA["current_stream"],
    "_accelerator_setDeviceIndex": _switch,
    "_accelerator_exchangeDevice": _switch,
    "_accelerator_maybeExchangeDevice": _switch,
    "_accelerator_synchronizeDevice": _nothing,
}


def _saved_place(storage: Any) -> str | None:
    on_gpu = "torch" in virtual_libraries() and hasattr(storage, _TAG)
    return f"cuda:{getattr(storage, _TAG)}" if on_gpu else None


def _load_to(storage: Any, location: str) -> Any:
    if "torch" not in virtual_libraries() or not location.startswith("cuda"):
        return None
    _tag(storage, _read(location) or 0)
    return storage


torch.serialization.register_package(1, _saved_place, _load_to)  # ahead of the CPU's, which is 10


@contextlib.contextmanager
def on_virtual_gpus(count: int) -> Iterator[None]:
    """Put PyTorch on the virtual GPUs for the block."""
    from_capsule = torch._C._from_dlpack

    def from_dlpack(capsule: Any) -> Any:
        is_virtual = isinstance(capsule, virtual.ndarray)
        return _from_virtual(capsule) if is_virtual else from_capsule(capsule)

    start_thread = _with_mode(threading.Thread._bootstrap_inner)  # type: ignore[attr-defined]
    with contextlib.ExitStack() as stack:
        # A compiled function would not pass through the mode.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(mock.patch.multiple(torch.cuda, **_CUDA))
        stack.enter_context(mock.patch.multiple(torch._C, create=True, **_ACCELERATOR))
        stack.enter_context(mock.patch("torch.backends.cudnn.is_acceptable", lambda tensor: False))
        stack.enter_context(mock.patch.object(torch._C, "_from_dlpack", from_dlpack))
        stack.enter_context(mock.patch.object(threading.Thread, "_bootstrap_inner", start_thread))
        stack.callback(_set_mode, _thread.mode is not None)
        _set_mode(True)
        stack.enter_context(steer(_set_mode_in_scope))
        yield
