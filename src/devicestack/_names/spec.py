"""`DeviceSpec`: a partial device name."""

from __future__ import annotations

from .._checks import as_integer
from .._errors import InvalidDeviceError, quote, type_name
from . import specifiers


class Immutable:
    __slots__ = ()

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable")

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable")


class DeviceSpec(Immutable):
    """A device name in TensorFlow's grammar, in which any field may be `None`.

    It is an immutable value and never starts CUDA. `type` is upper case, and `"cuda"` is stored
    as `"GPU"`.

    >>> str(DeviceSpec.parse("/job:ps/gpu:1").merge(DeviceSpec(type="cpu")))
    '/job:ps/device:CPU:*'
    """

    __module__ = "devicestack"
    __slots__ = ("index", "job", "replica", "task", "type")

    job: str | None
    replica: int | None
    task: int | None
    type: str | None
    index: int | None

    def __init__(
        self,
        job: str | None = None,
        replica: int | None = None,
        task: int | None = None,
        type: str | None = None,
        index: int | None = None,
    ) -> None:
        if _text("job", job) is not None and not specifiers.is_job_name(str(job)):
            raise InvalidDeviceError(
                f"job must be a name of letters, digits, '_' and '-', not {quote(job)}"
            )
        kind = None if _text("type", type) is None else specifiers.device_type(str(type))
        if type is not None and kind is None:
            raise InvalidDeviceError(f"type must be 'CPU', 'GPU' or None, not {quote(type)}")
        object.__setattr__(self, "job", job)
        object.__setattr__(self, "type", kind)
        for name, value in (("replica", replica), ("task", task), ("index", index)):
            object.__setattr__(self, name, _count(name, value))

    @classmethod
    def parse(cls, text: object) -> DeviceSpec:
        """Read any device specifier. `""`, `None` and `"auto"` leave every field unset."""
        if isinstance(text, DeviceSpec):
            return text
        if text is None or (isinstance(text, str) and not text):
            return cls()
        return cls(*specifiers.read(text))

    def merge(self, inner: object) -> DeviceSpec:
        """Take each field from `inner` where it is set. An index never crosses device types."""
        new = DeviceSpec.parse(inner)
        same_type = new.type is None or self.type in (None, new.type)
        return DeviceSpec(
            new.job or self.job,
            self.replica if new.replica is None else new.replica,
            self.task if new.task is None else new.task,
            new.type or self.type,
            self.index if new.index is None and same_type else new.index,
        )

    def canonicalize(self, default: object = None) -> DeviceSpec:
        """Fill every field: from `default`, then from this process's first CPU."""
        full = DeviceSpec("localhost", 0, 0, "CPU").merge(DeviceSpec.parse(default).merge(self))
        return DeviceSpec(full.job, full.replica, full.task, full.type, full.index or 0)

    def _fields(self) -> specifiers.Fields:
        return self.job, self.replica, self.task, self.type, self.index

    def __str__(self) -> str:
        places = (("job", self.job), ("replica", self.replica), ("task", self.task))
        text = "".join(f"/{name}:{value}" for name, value in places if value is not None)
        if self.type is None and self.index is None:
            return text
        return f"{text}/device:{self.type or '*'}:{'*' if self.index is None else self.index}"

    def __repr__(self) -> str:
        return f"DeviceSpec.parse({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, DeviceSpec):
            return NotImplemented
        return self._fields() == other._fields()

    def __hash__(self) -> int:
        return hash(self._fields())

    def __reduce__(self) -> tuple[object, specifiers.Fields]:
        return DeviceSpec, self._fields()


def _text(name: str, value: object) -> object:
    if value is not None and not isinstance(value, str):
        raise TypeError(f"{name} must be a string or None, not {type_name(value)} {quote(value)}")
    return value


def _count(name: str, value: object) -> int | None:
    number = as_integer(value)
    if number is None and value is not None:
        raise TypeError(f"{name} must be an integer or None, not {type_name(value)} {quote(value)}")
    if number is not None and number < 0:
        raise InvalidDeviceError(f"{name} must be 0 or more, or None, not {number}")
    return number
