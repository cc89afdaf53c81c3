"""Sparse matrices. One moves as the dense arrays that it is made of, and keeps its format."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from .. import _backends
from .._core.device import Device, DummyDevice
from .._errors import type_name
from .dense import GPU, HOST
from .kind import Kind, working_on
from .modules import find, run

_CLASS_NAME = re.compile(r"(bsr|coo|csc|csr|dia|dok|lil)_(array|matrix)")
# The formats that CuPy has, and the attributes that hold their arrays.
_PARTS = {
    "coo": ("data", "row", "col"),
    "csc": ("data", "indices", "indptr"),
    "csr": ("data", "indices", "indptr"),
    "dia": ("data", "offsets"),
}
_GPU_DTYPES = "?fdFD"
_LARGEST_INT32 = 2**31 - 1


class Sparse(Kind):
    """SciPy's and CuPy's. Another library's sparse array is located, but not copied."""

    def obstacle(self, array: Any, target: Device) -> str | None:
        if (name := _class_name(array)) is None:
            return super().obstacle(array, target)
        if target is DummyDevice or self.locate(array) is not DummyDevice:
            return None
        what = f"it is a {type_name(array)}"
        if array.format not in _PARTS:
            return f"{what}, and CuPy lacks that format. Convert it with .tocsr() first."
        if array.dtype.char not in _GPU_DTYPES:
            return (
                f"{what} of {array.dtype}, and CuPy's sparse matrices hold only bool, float32,"
                " float64, complex64 and complex128. Convert it with .astype() first."
            )
        if array.ndim != 2:
            return f"{what} of shape {array.shape}. Give it two axes with .reshape() first."
        module = find(target, "scipy.sparse")
        if not hasattr(module, name):
            return (
                f"{what}, a class that this CuPy lacks. Upgrade CuPy, or convert it with"
                f" scipy.sparse.{array.format}_matrix first, whose * is the matrix product."
            )
        # A CuPy without this function would wrap larger indices round.
        has_int64 = _backends.active.virtual or hasattr(module, "get_index_dtype")
        if max(*array.shape, array.nnz) > _LARGEST_INT32 and not has_int64:
            return f"{what} that needs 64-bit indices, which this CuPy lacks. Upgrade CuPy."
        return None

    def _fix(self, array: Any) -> str:
        return "Convert it to one of SciPy's sparse matrices, or to a dense array, first."

    def copy(self, array: Any, target: Device) -> Any:
        on_host = self.locate(array) is DummyDevice
        if on_host and target is DummyDevice:
            return array.copy()
        parts = (HOST if on_host else GPU).copy_all(self.parts(array), target)
        return self.assemble(array, parts, target)

    def parts(self, array: Any) -> list[Any]:
        """The dense arrays of a matrix whose format CuPy has."""
        is_vector = array.format == "coo" and len(array.shape) == 1
        names = ("data", "col") if is_vector else _PARTS[array.format]
        return [getattr(array, name) for name in names]

    def assemble(self, model: Any, parts: Sequence[Any], target: Device) -> Any:
        """A matrix like `model` around copies of its `parts`, which are on `target`."""
        contents = (parts[0], tuple(parts[1:])) if model.format == "coo" else tuple(parts)
        path = f"scipy.sparse.{_class_name(model)}"
        return run(target, path, (contents,), {"shape": model.shape})

    def cut(self, array: Any, rows: slice, axis: int = 0) -> Any:
        if _class_name(array) is None:
            return super().cut(array, rows, axis)
        with working_on(self.locate(array)):
            sliceable = array if array.format == "csc" else array.tocsr()
            return super().cut(sliceable, rows, axis).asformat(_format_of_pieces(array))

    def concatenate(self, arrays: Sequence[Any], axis: int) -> Any:
        path = "scipy.sparse.hstack" if axis else "scipy.sparse.vstack"
        options = {"format": _format_of_pieces(arrays[0])}
        return run(self.locate(arrays[0]), path, (list(arrays),), options)

    def finish(self, array: Any) -> None:
        if _class_name(array) is not None and self.locate(array) is not DummyDevice:
            GPU.finish(array.data)

    def nbytes(self, array: Any) -> int:
        return sum(int(part.nbytes) for part in self.parts(array))


def _class_name(array: Any) -> str | None:
    """The name that SciPy and CuPy share for its class. None for another library's."""
    names = (cls.__name__ for cls in type(array).__mro__)
    return next(filter(_CLASS_NAME.fullmatch, names), None)


def _format_of_pieces(array: Any) -> str:
    """CuPy converts nothing to the diagonal format, so such a matrix is cut and joined as CSR."""
    return "csr" if array.format == "dia" else str(array.format)


SPARSE = Sparse()
