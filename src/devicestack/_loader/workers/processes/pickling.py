"""How the user's code, batches and errors cross between processes.

PyTorch teaches `multiprocessing` to send tensors through `/dev/shm`, which may be tiny. So tensors
go as NumPy's arrays here, and only those that the user has shared stay shared.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import pickle
import sys
import traceback
from collections.abc import Iterable
from multiprocessing import reduction
from typing import IO, Any, NamedTuple

from ...._arrays.find_kind import of_library
from ...._checks import import_numpy
from ...._errors import type_name
from ...batch.collate import has_numbers
from .blocks import SMALL, Arena, new_file

_PROTOCOL = 5


def _tensor_parts(value: Any) -> tuple[Any, str | None] | None:
    """An ordinary tensor's `host_view`. None for any other value."""
    torch = sys.modules.get("torch")
    if torch is None or type(value) is not torch.Tensor or value.requires_grad or vars(value):
        return None
    is_dense = value.layout == torch.strided and not (value.is_quantized or value.is_nested)
    return of_library("torch").host_view(value) if is_dense and value.is_cpu else None


def _tensor_from_parts(array: Any, dtype: str | None) -> Any:
    return of_library("torch").adopt(array, dtype)


class _BatchPickler(pickle.Pickler):
    """Leaves the large arrays among `leaves` in the arena's block, and pickles where they lie."""

    def __init__(self, file: IO[bytes], arena: Arena | None, leaves: Iterable[Any]) -> None:
        # The block is the one buffer that travels beside the pickle. This stands for it.
        self._block = block = pickle.PickleBuffer(bytearray(1))
        super().__init__(file, _PROTOCOL, buffer_callback=lambda buffer: buffer is not block)
        self._arena, self._leaves = arena, {id(leaf): leaf for leaf in leaves}

    def reducer_override(self, value: Any) -> Any:
        is_leaf = id(value) in self._leaves
        if (parts := _tensor_parts(value)) is not None:
            if is_leaf:
                self._leaves[id(parts[0])] = parts[0]
            return _tensor_from_parts, parts
        numpy, arena = sys.modules.get("numpy"), self._arena
        if not is_leaf or arena is None or numpy is None or type(value) is not numpy.ndarray:
            return NotImplemented
        if value.nbytes < SMALL or not has_numbers(value.dtype):
            return NotImplemented
        if arena.offset_of(value) is None:
            value, original = arena.allocate(value.shape, value.dtype), value
            value[...] = original
        return _in_block, (self._block, arena.offset_of(value), value.shape, value.dtype)


def _in_block(block: Any, offset: int, shape: tuple[int, ...], dtype: Any) -> Any:
    return import_numpy().ndarray(shape, dtype, block, offset)


def dumps(value: Any, arena: Arena | None = None, leaves: Iterable[Any] = ()) -> bytes:
    _BatchPickler(file := io.BytesIO(), arena, leaves).dump(value)
    return file.getvalue()


def loads(payload: bytearray, block: Any = None) -> Any:
    return pickle.loads(payload, buffers=itertools.repeat(block))


class _CodePickler(pickle.Pickler):
    """Pickles as `multiprocessing` does, so a dataset may hold its locks and shared values."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, _PROTOCOL)
        self.dispatch_table = reduction.ForkingPickler(io.BytesIO()).dispatch_table

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is None or not (torch.is_tensor(value) or torch.is_storage(value)):
            return NotImplemented
        if getattr(value, "layout", torch.strided) == torch.strided and value.is_shared():
            return NotImplemented
        parts = _tensor_parts(value)
        return value.__reduce_ex__(_PROTOCOL) if parts is None else (_tensor_from_parts, parts)


class Parcel:
    """Takes the user's code to one child. A fork inherits it, and otherwise it is pickled.

    The pickle goes in a file of its own. The parent then need not wait for each child's imports in
    turn, and a child that cannot unpickle the code can still say why.
    """

    def __init__(self, contents: Any, file: Any = None) -> None:
        self._contents, self._file = contents, file

    def __reduce__(self) -> tuple[Any, ...]:
        self._file = new_file()
        try:
            _CodePickler(self._file).dump(self._contents)
        except Exception as error:
            raise TypeError(
                f"Worker processes that are not forked get a pickle of the source, transform and"
                f" collate, and one of those cannot be pickled ({error}). Define functions and"
                " classes at the top level of a module, and open files with devicestack.per_worker"
                "(functools.partial(open, path)). Or pass processes='fork', which pickles nothing."
            ) from error
        self._file.seek(0)
        return Parcel, (None, reduction.DupFd(self._file.fileno()))

    def close(self) -> None:
        """The parent calls it once the child has started."""
        if self._file is not None:
            self._file.close()

    def open(self) -> Any:
        if self._file is None:
            return self._contents
        with os.fdopen(self._file.detach(), "rb") as file:
            try:
                return pickle.load(file)
            except Exception as error:
                raise TypeError(
                    f"A worker process could not unpickle the source, transform or collate"
                    f" ({error}). Define them in a module that it can import, and not in a notebook"
                    " or under `if __name__ == '__main__':`. Or pass processes='fork'."
                ) from error


class WorkerTraceback(Exception):
    """The cause of an error that comes from a worker process. It shows where that was raised."""


class SentError(NamedTuple):
    """An exception on its way to the parent, where it is raised as itself if that is possible."""

    pickled: bytes
    notes: list[str]
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> SentError:
        text = "".join(traceback.format_exception(error)).rstrip()
        return cls(_pickled_error(error), getattr(error, "__notes__", []), text)

    def unpack(self) -> BaseException:
        error: BaseException = pickle.loads(self.pickled)
        error.__notes__ = self.notes
        error.__cause__ = WorkerTraceback(f"\n{self.traceback}")
        return error


def _pickled_error(error: BaseException) -> bytes:
    """Many exceptions cannot be built from their own `args`, or hold what cannot be pickled."""
    kind, message = type(error), str(error)
    for attempt in (error, _Rebuilt(kind, error.args, vars(error)), _Rebuilt(kind, (message,), {})):
        with contextlib.suppress(Exception):
            if str(pickle.loads(pickled := pickle.dumps(attempt))) == message:
                return pickled
    # The class may be a local one. A handler for the built-in class above it still catches this.
    base = next(each for each in kind.__mro__ if each.__module__ == "builtins")
    return pickle.dumps(_Rebuilt(base, (f"{type_name(error)}: {message}",), {}))


class _Rebuilt(NamedTuple):
    """Unpickles as an exception, without calling its class."""

    kind: type
    args: tuple[Any, ...]
    attributes: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild_error, tuple(self)


def _rebuild_error(kind: Any, args: tuple[Any, ...], attributes: dict[str, Any]) -> Any:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error
