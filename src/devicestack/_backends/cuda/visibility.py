"""Apply CUDA's rules for `CUDA_VISIBLE_DEVICES` to NVML's list of GPUs."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from . import nvml

VARIABLE = "CUDA_VISIBLE_DEVICES"
_ORDINAL = re.compile(r"\s*([+-]?[0-9]{1,18})")  # as strtol reads: "1gpu" is 1


def count_without_cuda() -> int | None:
    """How many GPUs CUDA would find if it started now. None where only CUDA can tell."""
    uuids = _certain_uuids()
    shown = None if uuids is None else _visible(uuids)
    return None if shown is None else len(shown)


def addresses_without_cuda() -> list[str] | None:
    """The PCI addresses of those GPUs, in CUDA's order. None where only CUDA can tell."""
    if (uuids := _certain_uuids()) is None or (cards := nvml.cards(uuids)) is None:
        return None
    # CUDA numbers the fastest GPU first, unless it is told otherwise, and equal ones by address.
    by_address = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    by_address = by_address or len({card.model for card in cards}) == 1
    if not by_address and not os.environ.get(VARIABLE, "").startswith("GPU-"):
        return None
    shown = _visible([card.uuid for card in cards])
    return None if shown is None else [cards[index].address for index in shown]


def _certain_uuids() -> Sequence[str] | None:
    """NVML's GPUs, or None if CUDA may start from another list."""
    # A client of the multi-process service sees only the GPUs that its daemon was given.
    if "CUDA_MPS_PIPE_DIRECTORY" in os.environ or os.path.exists("/tmp/nvidia-mps/control"):
        return None
    found = nvml.inventory()
    return found.uuids if found is not None and found.certain else None


def any_shown() -> bool:
    found = nvml.inventory()
    return found is not None and bool(found.uuids) and _visible(found.uuids) != []


def _visible(uuids: Sequence[str]) -> list[int] | None:
    """Positions in `uuids`. The first invalid entry ends the list, and a repeat empties it."""
    if (setting := os.environ.get(VARIABLE)) is None:
        return list(range(len(uuids)))
    if "MIG-" in setting:
        return None
    entries = setting.split(",")
    by_uuid = entries[0].startswith("GPU-")
    seen: list[int] = []
    for entry in entries:
        index = _by_uuid(entry, uuids) if by_uuid else _by_ordinal(entry, len(uuids))
        if index is None:
            # NVIDIA does not say what a list of both ordinals and UUIDs means.
            mixed = _ORDINAL.match(entry) if by_uuid else entry.strip().startswith("GPU-")
            return None if mixed else seen
        if index in seen:
            return []
        seen.append(index)
    return seen


def _by_ordinal(entry: str, count: int) -> int | None:
    match = _ORDINAL.match(entry)
    return int(match[1]) if match and 0 <= int(match[1]) < count else None


def _by_uuid(entry: str, uuids: Sequence[str]) -> int | None:
    if not entry.startswith("GPU-") or entry == "GPU-":
        return None
    matches = [index for index, uuid in enumerate(uuids) if uuid.startswith(entry)]
    return matches[0] if len(matches) == 1 else None
