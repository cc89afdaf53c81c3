"""What kind of source a loader has. Only its type is asked, and never what its code does."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from os import PathLike
from typing import Any

from ..._arrays.find_kind import SPARSE, kind_of
from ..._arrays.rows import shape_of
from ..._errors import quote, type_name
from ..per_worker import own
from . import tables

# Any number of threads may read these libraries' own arrays and tables. A subclass is code.
_PLAIN_LIBRARIES = frozenset(
    "cupy cupyx devicestack jax jaxlib numpy pandas polars pyarrow scipy torch".split()
)
PLAIN_CONTAINERS = (list, tuple, range, dict)


class Source:
    """The loader's source. If `data` is a proxy, `own(data)` is the calling thread's object."""

    def __init__(self, given: Any, sampled: bool) -> None:
        self.data, data = given, own(given)
        cls = type(data)
        # PyTorch's IterableDataset inherits a __getitem__ that only raises.
        keyed = hasattr(cls, "__getitem__") or hasattr(cls, "__getitems__")
        keyed = keyed and not _inherits(data, "IterableDataset")
        sparse = kind_of(data) is SPARSE
        # A sparse matrix refuses `len`, and Zarr's arrays have neither that nor `__iter__`.
        has_only_getitem = keyed and not (
            sampled or hasattr(cls, "__len__") or hasattr(cls, "__iter__")
        )
        self._shape_gives_length = sparse or (has_only_getitem and bool(shape_of(data)))
        has_rows = keyed and (sampled or hasattr(cls, "__len__"))
        self.indexable = self._shape_gives_length or has_rows
        # A batch from other processes is in memory that nothing will refill, and may be pinned.
        self.fresh = _inherits(data, "DataLoader") and getattr(data, "num_workers", 0) > 0
        # Such a loader draws its order from PyTorch's generator, whatever the epoch.
        batcher = getattr(data, "_index_sampler", None) if _inherits(data, "DataLoader") else None
        sampler = getattr(batcher, "sampler", batcher)
        self.reshuffles = type(sampler).__name__.endswith("RandomSampler")
        # What earlier epochs have done to an iterable.
        self.gave_items = self.unfinished = False
        self.reader: threading.Thread | None = None
        if isinstance(data, (str, bytes, PathLike)):
            raise TypeError(f"source must hold the items, not name them: got {quote(data)}")
        if not (self.indexable or hasattr(cls, "__iter__")) or getattr(data, "shape", None) == ():
            hint = " Call it, and pass the result." if callable(data) else ""
            raise TypeError(
                "source must be iterable, or indexable with a length,"
                f" not {type_name(data)} {quote(data)}.{hint}"
            )
        if sampled and not self.indexable:
            raise TypeError(
                f"A sampler needs a source that has source[i], not a {type_name(data)}."
            )
        if isinstance(data, Mapping) and not (sampled or sparse) and data and 0 not in data:
            raise TypeError(
                "source is a mapping, whose keys would have to be 0, 1, 2 and so on."
                " Pass a list of samples, such as list(zip(x, y)), or a data frame."
            )
        self.is_table = tables.is_table(data)
        if self.is_table:
            tables.column_names(data)  # raises for columns that share a name

    def length(self) -> int | None:
        data = own(self.data)
        if self._shape_gives_length:
            return int(data.shape[0])
        try:
            return len(data)
        except (TypeError, AttributeError):  # Ray Data's has a __len__ that only raises
            if self.indexable and hasattr(type(data), "__len__"):
                raise
            return None


def code_in(data: Any) -> Iterator[Any]:
    """The parts of a source that are the user's code. A *plain* source has none."""
    wrapper = pytorch_class(data)
    if wrapper == "Subset":
        yield from code_in(data.dataset)
    elif wrapper in ("ConcatDataset", "TensorDataset"):
        for part in data.datasets if wrapper == "ConcatDataset" else data.tensors:
            yield from code_in(part)
    elif type(data) not in PLAIN_CONTAINERS:
        is_trusted = library_of(type(data)) in _PLAIN_LIBRARIES
        if not is_trusted or not _is_array_or_table(data):
            yield data


def _is_array_or_table(data: Any) -> bool:
    # The class is asked for a shape, because a proxy would open its object to answer.
    return tables.is_table(data) or (hasattr(type(data), "shape") and kind_of(data) is not None)


def library_of(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def pytorch_class(data: Any) -> str | None:
    """The name of its class, if that is one of PyTorch's datasets, and not a subclass."""
    cls = type(data)
    return cls.__name__ if cls.__module__ == "torch.utils.data.dataset" else None


def _inherits(value: Any, name: str) -> bool:
    """`isinstance` for a class of PyTorch's, which this must not import."""
    return any(base.__name__ == name for base in type(value).__mro__)
