"""The types that annotate arguments. The core never loads this, because `typing` is slow to."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal, Protocol, SupportsIndex, TypeAlias

from ._names.spec import DeviceSpec


class _HasId(Protocol):
    """A `Device` of ours, or CuPy's or JAX's."""

    @property
    def id(self) -> int: ...


class _TorchDevice(Protocol):
    @property
    def type(self) -> str: ...

    @property
    def index(self) -> Any: ...


class _Stream(Protocol):
    @property
    def ptr(self) -> int: ...

    @property
    def device_id(self) -> int: ...


class Array(Protocol):
    """NumPy's or CuPy's, whose class changes as it moves. Other libraries' keep theirs."""

    @property
    def flags(self) -> Any: ...

    @property
    def strides(self) -> Any: ...


DeviceLike: TypeAlias = str | SupportsIndex | DeviceSpec | _HasId | _TorchDevice | None
DevicesLike: TypeAlias = str | Iterable[DeviceLike]
StreamLike: TypeAlias = _Stream | Literal["new"] | None
