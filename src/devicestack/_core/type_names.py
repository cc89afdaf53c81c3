"""The types of the core's public arguments, without the cost of importing `typing`.

Type checkers see the real ones. `typing.get_type_hints` sees `object`.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import SupportsIndex

    from .._argument_types import DeviceLike, StreamLike
else:
    DeviceLike = StreamLike = SupportsIndex = object

__all__ = ["DeviceLike", "StreamLike", "SupportsIndex"]
