"""The kinds of NumPy's arrays and the backend's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .. import _backends
from .._checks import import_numpy
from .._core.device import Device, DummyDevice
from .._core.handoff import finish
from .._core.thread import on_gpu
from .._trees.location import order_of
from .kind import Kind, native


class Own(Kind):
    """NumPy's arrays and the backend's, which turn into each other as they move."""

    library = "NumPy"

    def copy(self, array: Any, target: Device, out: Any = None) -> Any:
        """`out` is a C-contiguous array on `target`, of the same shape and dtype, to copy into."""
        raise NotImplementedError


class _Host(Own):
    def locate(self, array: Any) -> Device:
        return DummyDevice

    def is_on(self, array: Any, device: Device) -> bool:
        return device is DummyDevice

    def obstacle(self, array: Any, target: Device) -> str | None:
        if target is DummyDevice or _backends.active.memory().holds(native(array.dtype)):
            return None
        return (
            f"a GPU cannot hold dtype {array.dtype}. Convert it to a numeric dtype, or keep it"
            " out of the tree."
        )

    def copy(self, array: Any, target: Device, out: Any = None) -> Any:
        if target is DummyDevice:
            return array.copy(order="K") if out is None else import_numpy().copyto(out, array)
        with on_gpu(target.id) as memory:
            return memory.upload(_plain(array, order_of(array) if out is None else "C"), out)

    def copy_all(self, arrays: Sequence[Any], target: Device) -> list[Any]:
        if target is DummyDevice:
            return [array.copy(order="K") for array in arrays]
        with on_gpu(target.id) as memory:  # one visit serves them all
            return [memory.upload(_plain(array, order_of(array))) for array in arrays]

    def stack(self, arrays: Sequence[Any], out: Any = None) -> Any:
        first = arrays[0]
        if out is None:
            out = import_numpy().empty((len(arrays), *first.shape), native(first.dtype))
        # The view is for a dtype that `host_view` shows as integers.
        rows = out.view(first.dtype) if first.dtype.type.__module__ == "ml_dtypes" else out
        for row, array in enumerate(arrays):
            rows[row, ...] = array
        return out

    def concatenate(self, arrays: Sequence[Any], axis: int) -> Any:
        return import_numpy().concatenate(arrays, axis)


def _plain(array: Any, order: str) -> Any:
    """A host array as a GPU can take it: contiguous, and in this machine's byte order."""
    return import_numpy().asarray(array, native(array.dtype), order)


class _Masked(_Host):
    def obstacle(self, array: Any, target: Device) -> str | None:
        if target is DummyDevice:
            return None
        return (
            "it is a masked array, or a column with missing values, and a GPU array has no mask."
            " Fill those in, as array.filled() does."
        )

    def stack(self, arrays: Sequence[Any], out: Any = None) -> Any:
        """`out` could not hold the mask, and is not used."""
        return import_numpy().ma.stack(arrays)

    def concatenate(self, arrays: Sequence[Any], axis: int) -> Any:
        return import_numpy().ma.concatenate(arrays, axis)


class _Gpu(Own):
    def copy(self, array: Any, target: Device, out: Any = None) -> Any:
        with on_gpu(array.device.id) as memory:
            packed = memory.pack(array, in_rows=out is not None)
            if target is DummyDevice:
                return memory.download(packed, out)
            ready = memory.record_event()
            with on_gpu(target.id):
                copy, done = memory.fetch(packed, ready, out)
            memory.wait(done)  # later writes to the source must not overtake the copy
            return copy

    def stack(self, arrays: Sequence[Any], out: Any = None) -> Any:
        with on_gpu(arrays[0].device.id) as memory:
            return memory.stack(arrays, arrays[0].dtype)

    def concatenate(self, arrays: Sequence[Any], axis: int) -> Any:
        with on_gpu(arrays[0].device.id) as memory:
            return memory.module.concatenate(arrays, axis)

    def finish(self, array: Any) -> None:
        finish(array.device.id)

    def usage(self, gpu: Device) -> tuple[int, int]:
        return _backends.active.memory().usage(gpu.id)

    def empty_cache(self, gpu: Device) -> None:
        _backends.active.memory().empty_cache(gpu.id)


HOST, MASKED, GPU = _Host(), _Masked(), _Gpu()
