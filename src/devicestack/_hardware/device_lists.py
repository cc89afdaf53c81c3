"""Turn a `devices=` argument into devices."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any

from .. import _backends
from .._argument_types import DevicesLike
from .._checks import as_integer, check_integer
from .._core.choice import as_device, existing
from .._core.device import Device, DummyDevice, from_id
from .._errors import InvalidDeviceError, quote, type_name
from .._names.specifiers import MAX_LENGTH
from .gpus import try_all_gpus

_VALID_FORMS = "'0,1', '0-3', 'cuda:0 cuda:1', '[0, 1]', 'all' and 'cpu'"
_RANGE = re.compile(r"(?:(?:cuda|gpu):)?([0-9]{1,9})-(?:(?:cuda|gpu):)?([0-9]{1,9})", re.IGNORECASE)
_MAX_RANGE = 4096


def resolve_devices(
    devices: DevicesLike | None = None, num_gpus: int | None = None
) -> list[Device]:
    """The devices that a program's `devices=` or `num_gpus=` setting names.

    Parameters
    ----------
    devices : list of DeviceLike, or str, optional
        Text such as `"0,1"`, `"0-3"` or `"all"` will do. `"2"` is GPU 2, and `"auto"` is the
        one device that `device("auto")` would choose.
    num_gpus : int, optional
        The first so many GPUs. 0 means the CPU.

    Returns
    -------
    list of Device
        With neither argument, `try_all_gpus()`, whatever scope is open.

    Raises
    ------
    ValueError
        For both arguments at once, an empty list, a duplicate or a bad device specifier.
    DeviceUnavailableError
        At the first GPU that is missing.

    Examples
    --------
    >>> resolve_devices("cpu")
    [<Device cpu>]
    """
    if devices is not None and num_gpus is not None:
        raise ValueError(
            f"Pass devices or num_gpus, not both: got {quote(devices)} and {num_gpus}."
        )
    if num_gpus is not None:
        if count := check_integer("num_gpus", num_gpus, 0):
            _backends.active.check(count - 1)
        return [from_id(i) for i in range(count)] or [DummyDevice]
    if devices is None:
        return try_all_gpus()
    found: dict[Device, None] = {}
    for device in _each(devices):
        if device in found:
            name = _backends.label(device.id)
            raise ValueError(f"devices names {name} twice. List each device once.")
        found[device] = None
    return list(found)


def device_list(devices: DevicesLike) -> list[Device]:
    """At least one device. Each exists, and may come twice."""
    return list(_each(devices))


def _each(devices: Any) -> Iterator[Device]:
    if isinstance(devices, bytes) or not isinstance(devices, Iterable):
        count = as_integer(devices)
        several = "" if count is None else f", and for the first {count}, range({count})"
        raise TypeError(
            f"devices must be a list of devices, not {type_name(devices)} {quote(devices)}."
            f" For one device, write [{quote(devices)}]{several}."
        )
    device = None
    # An item may be a list in its turn: argparse's nargs="+" makes ["0,1"] of `--devices 0,1`.
    for item in [devices] if isinstance(devices, str) else devices:
        is_text = isinstance(item, str) and (item is devices or item.strip())
        for spec in _split(item) if is_text else [item]:
            for device in _named_by(spec, item):
                yield existing(device)
    if device is None:
        raise ValueError("devices is empty. Name at least one, or use try_all_gpus().")


def _named_by(spec: Any, item: object) -> list[Device]:
    if isinstance(spec, str) and spec.lower() == "all":
        return [from_id(i) for i in range(_backends.count_or_explain())] or [DummyDevice]
    try:
        return [as_device(spec)]
    except InvalidDeviceError as error:
        raise InvalidDeviceError(
            f"In devices={quote(item)}, {error} Lists look like {_VALID_FORMS}."
        ) from None


def _split(text: str) -> list[str]:
    """The device specifiers in a list as people type it, in a flag or a configuration file."""
    if len(text) > MAX_LENGTH:
        raise _refusal(text, f"It is over {MAX_LENGTH:,} characters long.")
    body = text.strip().strip("'\"")
    if body[:1] + body[-1:] in ("[]", "()", "{}"):
        body = body[1:-1]
    body = re.sub(r"\s*:\s*", ":", body.replace("\N{EN DASH}", "-"))
    body = re.sub(r"(?<=[0-9])\s*-\s+|(?<=[0-9])-", "-", body)  # "0 -1" is GPU 0 and the CPU
    if re.search(r"^\s*[,;]|[,;]\s*[,;]", body):
        raise _refusal(text, "It has an empty entry.")
    if apart := re.search(r"\b(cuda|gpu)\s+([0-9]+)", body, re.IGNORECASE):
        raise _refusal(text, f"For one GPU, write '{apart[1]}:{apart[2]}'.")
    found: list[str] = []
    for word in re.findall(r"[^\s,;'\"]+", body):
        if (ends := _RANGE.fullmatch(word)) is None:
            found.append(word)
        elif 0 <= int(ends[2]) - int(ends[1]) < _MAX_RANGE:
            found += map(str, range(int(ends[1]), int(ends[2]) + 1))
        else:
            raise _refusal(text, f"The range {word} must rise, by less than {_MAX_RANGE:,}.")
    return found


def _refusal(text: str, reason: str) -> InvalidDeviceError:
    return InvalidDeviceError(
        f"{quote(text)} is not a list of devices. {reason} Valid forms include {_VALID_FORMS}."
    )
