"""How the user's code and errors cross between processes. Batches cross through `_transport`."""

from __future__ import annotations

import contextlib
import os
import pickle
import traceback
from multiprocessing import reduction
from typing import Any, NamedTuple

from ...._errors import type_name
from ...._transport.pickling import Pickler
from ...._transport.shared_memory import new_file


class _CodePickler(Pickler):
    """A tensor that the user has put in shared memory stays shared. Any other is copied."""

    def reduce_array(self, value: Any) -> Any:
        return NotImplemented  # a dataset's array stays read-only, and is not copied first

    def reduce_tensor(self, value: Any) -> Any:
        has_storage = getattr(value, "layout", None) in (None, self.tensors.torch.strided)
        return NotImplemented if has_storage and value.is_shared() else super().reduce_tensor(value)


class CodeMessage:
    """Takes the user's code to one child. A fork inherits it, and otherwise it is pickled.

    The pickle goes in a file of its own. The parent then need not wait for each child's imports in
    turn, and a child that cannot unpickle the code can still say why.
    """

    def __init__(self, contents: Any, file: Any = None) -> None:
        self._contents, self._file = contents, file

    def __reduce__(self) -> tuple[Any, ...]:
        self._file = open(new_file(), "r+b")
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
        return CodeMessage, (None, reduction.DupFd(self._file.fileno()))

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
