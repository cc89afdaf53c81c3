"""JAX: its arrays, and its default device."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

from .. import _backends
from .._arrays.kind import Kind, working_on
from .._core.device import Device, DummyDevice, from_id
from .._core.thread import local
from .._errors import DeviceUnavailableError
from .._names.specifiers import virtual_devices
from ._setting import Setting, at_every_entry

jax: Any = importlib.import_module("jax")


def _gpus() -> dict[int, Any]:
    """JAX's GPUs, by CUDA's numbers. It starts JAX."""
    if _backends.active.virtual:
        return {gpu: each for each, gpu in virtual_devices.items()}
    return {each.local_hardware_id: each for each in jax.local_devices() if each.platform == "gpu"}


def _device(device: Device) -> Any:
    return _look_up(_backends.active, device.id)


@functools.lru_cache(maxsize=64)
def _look_up(backend: object, id: int) -> Any:
    """The backend is in the key because a number means another device under virtual GPUs."""
    if id < 0:
        return jax.local_devices(backend="cpu")[0]
    KIND.check(from_id(id))
    return _gpus()[id]


def _put(arrays: Any, device: Any, **options: Any) -> Any:
    """XLA may leave the CUDA context of a GPU that it copies from or to current."""
    undo = local.thread.snapshot()
    try:
        return jax.device_put(arrays, device, **options)
    finally:
        local.thread.restore(undo)


class _Arrays(Kind):
    library = "JAX"

    def claims(self, value: object) -> bool:
        return isinstance(value, jax.Array)

    def is_on(self, array: Any, device: Device) -> bool:
        try:
            # Inside `jit` or `grad`, an array does not say where it is.
            return not isinstance(array, jax.core.Tracer) and super().is_on(array, device)
        except DeviceUnavailableError:  # it is spread over several, and `copy` collects it
            return False

    def lacks(self, device: Device) -> str | None:
        if device is DummyDevice or device.id in _gpus():
            return None
        if _backends.active.virtual:
            fix = 'Pass libraries=["jax"] to virtual_gpus, or --virtual-libraries to pytest.'
        else:
            fix = f"It finds {len(_gpus())} GPUs. Install jax[cuda], and check JAX_PLATFORMS."
        return f"JAX cannot use {_backends.label(device.id)}. {fix}"

    def copy(self, array: Any, target: Device) -> Any:
        # A buffer of its own, because a jitted function that is given it may reuse it.
        return _put(array, _device(target), may_alias=False)

    def cut(self, array: Any, rows: slice, axis: int = 0) -> Any:
        # An array that was never put anywhere would give its slice to the default device.
        with jax.default_device(_device(self.locate(array))):
            return super().cut(array, rows, axis)

    def stack(self, arrays: Sequence[Any], out: Any = None) -> Any:
        if out is not None:
            return super().stack(arrays, out)
        with jax.default_device(_device(self.locate(arrays[0]))):
            return jax.numpy.stack(arrays)

    def concatenate(self, arrays: Sequence[Any], axis: int) -> Any:
        device = _device(self.locate(arrays[0]))
        parts = _put(list(arrays), device)
        if parts[0].dtype != jax.numpy.bfloat16:
            return jax.numpy.concatenate(parts, axis)
        # XLA would pass these through float32, which changes the bits of a NaN.
        bits = [each.view("int16") for each in parts]
        return jax.numpy.concatenate(bits, axis).view(jax.numpy.bfloat16)

    def conform(self, array: Any) -> Any:
        """Unless `jax_enable_x64` is set, JAX halves 64-bit types, and wraps large integers."""
        array = super().conform(array)
        narrow = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
        if narrow is not array and array.dtype.kind in "iu" and (narrow != array).any():
            raise OverflowError(
                f"JAX would store these {array.dtype} values as {narrow.dtype}, which cannot hold"
                " them. Call jax.config.update('jax_enable_x64', True) first."
            )
        return narrow

    def adopt(self, array: Any, dtype: str | None = None) -> Any:
        device = self.locate(array)
        target = _device(device)
        if device is DummyDevice:
            # JAX may go on reading a host array after the call, so it gets one of its own.
            result = jax.device_put(self.conform(array).copy(), target)
        else:
            # CuPy would reuse the block as soon as it is dropped, and cannot wait for JAX's
            # streams. So JAX copies it, and the host waits for that.
            with working_on(device) as memory:
                shared = jax.dlpack.from_dlpack(memory.pack(array, in_rows=True))
                result = jax.device_put(shared, target, may_alias=False).block_until_ready()
        return result if dtype is None else result.view(getattr(jax.numpy, dtype))

    def finish(self, array: Any) -> None:
        array.block_until_ready()


KIND = _Arrays()


_default_device = Setting()


@at_every_entry
def _follow(device: Device | None, stream: Any) -> None:
    """JAX keeps streams of its own, so only the device is steered."""
    wanted = None if device is None else _device(device)
    _default_device.follow(device, wanted, jax.default_device.swap_local)


def followers(factories: bool) -> list[Callable[[Device | None, Any], None]]:
    return [_follow]
