"""What the library needs to know about one kind of array."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from .. import _backends
from .._checks import import_numpy
from .._core.device import Device, DummyDevice
from .._core.resolve import device_of
from .._core.thread import on_gpu
from .._errors import DeviceUnavailableError, type_name


class Mover:
    """Moves one sort of leaf: the arrays of one library, or objects that have a method for it."""

    def is_on(self, leaf: Any, device: Device, /) -> bool:
        raise NotImplementedError

    def obstacle(self, leaf: Any, target: Device, /) -> str | None:
        """Why this leaf cannot be copied to `target`, and the fix. None if it can."""
        raise NotImplementedError

    def copy(self, leaf: Any, target: Device, /) -> Any:
        """The leaf on `target`. An array gives a new one of the same library."""
        raise NotImplementedError

    def copy_all(self, leaves: Sequence[Any], target: Device, /) -> list[Any]:
        """Call it through `move_leaf.move_all`, which logs the copies."""
        return [self.copy(leaf, target) for leaf in leaves]


class Kind(Mover):
    """One library's arrays. This base class serves an unknown library, and cannot copy.

    Every method leaves the thread's CUDA device as it found it.
    """

    library: str | None = None  # arrays can be joined only with those of the same library

    def claims(self, value: object) -> bool:
        """Whether `value` is of this kind. The answer is kept for its class."""
        return False

    def locate(self, array: Any) -> Device:
        return device_of(array) or DummyDevice

    def is_on(self, array: Any, device: Device) -> bool:
        return self.locate(array) == device

    def lacks(self, device: Device) -> str | None:
        """Why the library cannot use a device that CuPy can, and the fix. None if it can."""
        return None

    def check(self, device: Device) -> None:
        if (reason := self.lacks(device)) is not None:
            raise DeviceUnavailableError(reason)

    def obstacle(self, array: Any, target: Device) -> str | None:
        if self.library is None:
            where = _backends.label(self.locate(array).id)
            what = f"it is a {type_name(array)} on {where}, which devicestack does not copy."
            return f"{what} {self._fix(array)}"
        if (reason := self.lacks(target)) is None:
            return None
        return f"it is a {type_name(array)}, and {reason} Or convert it with numpy.asarray first."

    def _fix(self, array: Any) -> str:
        if not hasattr(array, "shape"):  # a generator of random numbers, say
            return "Keep it out of the tree."
        if hasattr(array, "numblocks"):  # Dask's
            return "Call .compute() first, or move its chunks with .map_blocks(to_device, ...)."
        if self.locate(array) is DummyDevice:
            return "Convert it with numpy.asarray first."
        if type(array).__module__.startswith(("cupy", "devicestack")):
            return "Move it with its own methods, such as .get()."
        return "Convert it with cupy.from_dlpack first."

    def cut(self, array: Any, rows: slice, axis: int = 0) -> Any:
        """Some rows, on the same device. `axis` is not negative."""
        return array[(*[slice(None)] * axis, rows)] if axis else array[rows]

    def add_axis(self, array: Any) -> Any:
        """The array with a new first axis, of length 1."""
        return array[None]

    def stack(self, arrays: Sequence[Any], out: Any = None) -> Any:
        """Join arrays of one shape, dtype and device along a new first axis.

        Host arrays can go into `out`, a NumPy array with the dtype of their `host_view`, which is
        then the result.
        """
        return import_numpy().stack([self.host_view(each)[0] for each in arrays], out=out)

    def concatenate(self, arrays: Sequence[Any], axis: int) -> Any:
        """Join arrays of one dtype and device along an axis that they have."""
        raise NotImplementedError

    def host_view(self, array: Any) -> tuple[Any, str | None]:
        """A host array as NumPy's, with no copy where its library allows. See `as_bits`."""
        return as_bits(import_numpy().asarray(array))

    def conform(self, array: Any) -> Any:
        """A NumPy array in the dtype that this library would give it."""
        return array.astype(native(array.dtype), copy=False)

    def adopt(self, array: Any, dtype: str | None = None) -> Any:
        """A NumPy, CuPy or virtual array as this library's, on the same device.

        It is safe to use on the library's current stream, and may share the array's memory.
        `dtype` names the type whose bits the array holds as integers.
        """
        raise NotImplementedError

    def finish(self, array: Any) -> None:
        """Block until the work that this thread has queued for the array has ended."""

    def nbytes(self, array: Any) -> int:
        return int(array.nbytes)

    def usage(self, gpu: Device) -> tuple[int, int]:
        """The used and the cached bytes of the library's allocator. It creates no context."""
        return 0, 0

    def empty_cache(self, gpu: Device) -> None:
        """Free those cached bytes. `gpu` is current."""


def as_bits(array: Any) -> tuple[Any, str | None]:
    """The array and None, or an integer view and the dtype's name where NumPy itself lacks it.

    bfloat16 is such a type. Libraries share no object for it, but they all call it the same.
    """
    if array.dtype.type.__module__ != "ml_dtypes":
        return array, None
    return array.view(f"i{array.itemsize}"), array.dtype.name


def native(dtype: Any) -> Any:
    """The dtype in this machine's byte order. Only NumPy's can have another."""
    return dtype if getattr(dtype, "isnative", True) else dtype.newbyteorder("=")


def working_on(device: Device) -> contextlib.AbstractContextManager[Any]:
    """Bind a GPU for another library's call, which would otherwise visit the current one too.

    JAX may have GPUs where neither CuPy nor PyTorch has any, and then nothing is bound.
    """
    usable = 0 <= device.id and device.id < _backends.active.count()
    return on_gpu(device.id) if usable else contextlib.nullcontext()
