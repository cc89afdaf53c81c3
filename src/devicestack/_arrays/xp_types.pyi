# What a type checker takes `xp` for: NumPy, with our own `device=`, `scipy` and `asnumpy`.
# The first definition of a name wins, so these come before NumPy's.

from collections.abc import Sequence
from typing import Any, Protocol, SupportsIndex, TypeAlias, TypeVar, overload

import numpy
from numpy.typing import ArrayLike, DTypeLike, NDArray

from .._argument_types import DeviceLike

_Shape: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
_Scalar = TypeVar("_Scalar", bound=numpy.generic)

class _FromShape(Protocol):
    @overload
    def __call__(
        self, shape: _Shape, dtype: None = None, order: str = "C", *, device: DeviceLike = None
    ) -> NDArray[numpy.float64]: ...
    @overload
    def __call__(
        self, shape: _Shape, dtype: type[_Scalar], order: str = "C", *, device: DeviceLike = None
    ) -> NDArray[_Scalar]: ...
    @overload
    def __call__(
        self, shape: _Shape, dtype: DTypeLike, order: str = "C", *, device: DeviceLike = None
    ) -> NDArray[Any]: ...

class _Creates(Protocol):
    @overload
    def __call__(
        self, *args: Any, dtype: type[_Scalar], device: DeviceLike = None, **options: Any
    ) -> NDArray[_Scalar]: ...
    @overload
    def __call__(
        self, *args: Any, dtype: DTypeLike | None = None, device: DeviceLike = None, **options: Any
    ) -> NDArray[Any]: ...

arange: _Creates
array: _Creates
asanyarray: _Creates
asarray: _Creates
ascontiguousarray: _Creates
asfortranarray: _Creates
astype: _Creates
empty: _FromShape
empty_like: _Creates
eye: _Creates
from_dlpack: _Creates
full: _Creates
full_like: _Creates
identity: _Creates
ones: _FromShape
ones_like: _Creates
zeros: _FromShape
zeros_like: _Creates
linspace: Any  # it returns a pair if it is given retstep=True
scipy: Any

def asnumpy(a: ArrayLike, stream: Any = None, order: str = "C") -> NDArray[Any]: ...

from numpy import *  # type: ignore[assignment]  # noqa: E402, F403
