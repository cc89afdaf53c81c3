"""Read a list of devices as people type it, in a flag or a configuration file."""

from __future__ import annotations

import re

from .._errors import InvalidDeviceError, quote
from .spelling import MAX_LENGTH

ALL = "all"
VALID_FORMS = "'0,1', '0-3', 'cuda:0 cuda:1', '[0, 1]', 'all' and 'cpu'"
_RANGE = re.compile(r"(?:(?:cuda|gpu):)?([0-9]{1,9})-(?:(?:cuda|gpu):)?([0-9]{1,9})", re.IGNORECASE)
_MAX_RANGE = 4096


def split(text: str) -> list[str]:
    """One spelling for each device, or `ALL` in lower case."""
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
            found.append(ALL if word.lower() == ALL else word)
        elif 0 <= int(ends[2]) - int(ends[1]) < _MAX_RANGE:
            found += map(str, range(int(ends[1]), int(ends[2]) + 1))
        else:
            raise _refusal(text, f"The range {word} must rise, by less than {_MAX_RANGE:,}.")
    return found


def _refusal(text: str, reason: str) -> InvalidDeviceError:
    return InvalidDeviceError(
        f"{quote(text)} is not a list of devices. {reason} Valid forms include {VALID_FORMS}."
    )
