"""Read a device specifier, text or object, into the five fields of a name."""

from __future__ import annotations

from .._checks import as_integer
from .._errors import DeviceUnavailableError, InvalidDeviceError, quote, type_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# job, replica, task, type, index
Fields = tuple[str | None, int | None, int | None, str | None, int | None]

MAX_LENGTH = 1024
VALID_FORMS = "0, 'cuda:0', 'gpu:0', '/device:GPU:0', 'cuda', 'cpu', -1 and 'auto'"
_SUPPORTED = {"cpu": "CPU", "cuda": "GPU", "gpu": "GPU"}
_WITHOUT_BACKEND = frozenset(
    ("cnml", "hip", "hpu", "ipu", "meta", "metal", "mlu", "mps", "mtia", "npu", "opencl", "rocm")
) | frozenset(("sycl", "tpu", "vulkan", "xla", "xla_cpu", "xla_gpu", "xpu"))


def is_auto(specifier: object) -> bool:
    return isinstance(specifier, str) and specifier.strip().lower() == "auto"


def device_type(word: str) -> str | None:
    """TensorFlow's name for a known kind of device."""
    word = word.lower()
    return word.upper() if word in _WITHOUT_BACKEND else _SUPPORTED.get(word)


def is_job_name(word: str) -> bool:
    return word.isascii() and word.replace("-", "_").isidentifier()


def no_backend(what: str) -> DeviceUnavailableError:
    return DeviceUnavailableError(
        f"devicestack has no backend for {what}. It supports the CPU and CUDA GPUs:"
        " use 'cpu' or 'cuda:0'."
    )


def check_local(
    job: str | None, replica: int | None, task: int | None, kind: str | None, name: str
) -> None:
    """Refuse a name that no scope in this process could enter."""
    if (job or "localhost").lower() != "localhost" or replica or task:
        raise DeviceUnavailableError(
            f"{quote(name)} belongs to another process. A scope takes only job 'localhost',"
            " replica 0 and task 0: leave those fields out."
        )
    if kind not in (None, "CPU", "GPU"):
        raise no_backend(f"{kind} devices, such as {quote(name)}")


def read(specifier: object) -> Fields:
    if isinstance(specifier, str):
        return _read_text(specifier)
    number = as_integer(specifier)
    fields = read_object(specifier) if number is None else _numbered(number)
    if fields is None:
        raise TypeError(
            f"{type_name(specifier)} {quote(specifier)} is not a device."
            f" Valid forms include {VALID_FORMS}.{_type_hint(specifier)}"
        )
    return fields


# The host devices of JAX that play virtual GPUs, and the number of each.
virtual_devices: dict[object, int] = {}


def read_object(value: Any) -> Fields | None:
    """The fields of a device object of ours, CuPy's, PyTorch's or JAX's; None for other things."""
    if isinstance(value, type):
        return None
    kind = getattr(value, "type", None)
    if isinstance(kind, str):
        if hasattr(value, "index") and not callable(value.index):
            return _of_library(kind, value.index)
        if as_integer(getattr(value, "id", None)) is not None:
            return _of_library(kind, value.id)
    if as_integer(getattr(value, "id", None)) is None:
        return None
    if isinstance(getattr(value, "platform", None), str):
        if virtual_devices and value in virtual_devices:
            return _numbered(virtual_devices[value])
        # JAX's `id` counts the devices of every process; CUDA's ordinal is the local one.
        index = getattr(value, "local_hardware_id", value.id)
        if index is None and device_type(value.platform) == "GPU":
            raise DeviceUnavailableError(
                f"{quote(value)} belongs to another process. Use one of jax.local_devices()."
            )
        return _of_library(value.platform, index)
    cls = type(value)
    from_cupy = str(cls.__module__).startswith("cupy") and "Device" in cls.__name__
    return _numbered(int(value.id)) if from_cupy or hasattr(cls, "compute_capability") else None


def _of_library(kind: str, index: object) -> Fields:
    name = device_type(kind)
    if name is None:
        raise no_backend(f"devices of type {quote(kind)}")
    number = as_integer(index)
    return None, None, None, name, None if number is None or number < 0 else number


def _numbered(number: int) -> Fields:
    return (None, None, None, "CPU", None) if number < 0 else (None, None, None, "GPU", number)


def _type_hint(value: object) -> str:
    if isinstance(value, bool):
        return " For a flag, write device(0 if gpu else -1)."
    if callable(value):
        return " As a decorator, it needs an argument: @device('cuda:0')."
    if hasattr(value, "shape"):
        return " For an array's device, call get_device_from_array(array)."
    return ""


def _read_text(text: str) -> Fields:
    try:
        return _parse(text)
    except ValueError:
        pass
    too_long = f" It is over {MAX_LENGTH:,} characters long." if len(text) > MAX_LENGTH else ""
    raise InvalidDeviceError(
        f"{quote(text)} is not a device.{too_long or _suggestion(text)}"
        f" Valid forms include {VALID_FORMS}."
    )


def _parse(text: str) -> Fields:
    """Raises a bare ValueError for anything outside the grammar."""
    if len(text) > MAX_LENGTH or not text.strip().isascii():
        raise ValueError
    text = ":".join(part.strip() for part in text.split(":"))
    word = text.lower()
    if word == "auto":
        return None, None, None, None, None
    if word.isdigit():
        return _numbered(int(word))
    if word == "@numpy" or (word.startswith("-") and _index(word[1:])):
        return _numbered(-1)
    if word.partition(":")[0] == "@cupy":
        text = word.replace("@cupy", "cuda", 1)

    found: dict[str, Any] = {}
    for part in text.removeprefix("/").split("/"):
        key, value = _parse_part(part)
        if key in found:
            raise ValueError
        found[key] = value
    kind, index = found.get("device", (None, None))
    return found.get("job"), found.get("replica"), found.get("task"), kind, index


def _parse_part(part: str) -> tuple[str, object]:
    words = part.split(":")
    key = words[0].lower()
    if key in ("job", "replica", "task"):
        _, value = words
        if key != "job" or value == "*":
            return key, _index(value)
        if not is_job_name(value):
            raise ValueError
        return key, value
    word, *rest = words[1:] if key == "device" else words
    kind = device_type(word)
    if len(rest) > 1 or (kind is None and (key, word) != ("device", "*")):
        raise ValueError
    return "device", (kind, _index(rest[0]) if rest else None)


def _index(word: str) -> int | None:
    if word == "*":
        return None
    if not word.isdigit():  # int() would also take "1_0", "+1" and " 1"
        raise ValueError
    return int(word)


def _suggestion(text: str) -> str:
    import difflib
    import re

    words = re.findall(r"[a-z]+", text.lower())
    numbers = re.findall(r"[0-9]+", text)
    for word in words:
        for match in difflib.get_close_matches(word, ("cuda", "gpu", "cpu", "auto"), 1):
            if match in ("cpu", "auto") or not numbers:
                return f" Did you mean {match!r}?"
            several = " A scope takes one device." if len(numbers) > 1 else ""
            return f"{several} Did you mean '{match}:{numbers[0]}'?"
    return ""
