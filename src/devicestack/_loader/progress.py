"""How far a pass has come, and the saved form of that."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .._checks import check_integer
from .._errors import quote, type_name

VERSION = 1


@dataclass(slots=True)
class Progress:
    epoch: int
    batch: int  # the next one to be delivered
    checksum: int | None = None  # of the indices that a sampler gave for the batches before it
    complete: bool = False  # every batch has been delivered
    ended: bool = False  # and the consumer has been told so


def save(progress: Progress, seed: int, settings: dict[str, Any]) -> dict[str, Any]:
    at = Progress(progress.epoch + 1, 0) if progress.ended else progress
    place = {"epoch": at.epoch, "batch": at.batch, "checksum": at.checksum}
    return {"version": VERSION, "seed": seed, **place, **settings}


def load(state: Mapping[str, Any], settings: dict[str, Any]) -> tuple[Progress, int]:
    """The position and the seed. `settings` are those that decide what a batch number means."""
    if not isinstance(state, Mapping):
        raise TypeError(
            f"state must come from state_dict(), not be {type_name(state)} {quote(state)}"
        )
    if state.get("version", VERSION) != VERSION:
        raise ValueError(
            f"This state has version {quote(state['version'])}, and this devicestack reads version"
            f" {VERSION}. Upgrade devicestack."
        )
    if missing := [k for k in ("version", "seed", "epoch", "batch", *settings) if k not in state]:
        raise ValueError(f"state lacks {', '.join(missing)}. Pass all that state_dict() gave.")
    for name, value in settings.items():
        if (saved := list(state[name]) if isinstance(state[name], tuple) else state[name]) != value:
            raise ValueError(
                f"This state comes from a loader with {name}={quote(saved)}, but this one has"
                f" {name}={value!r}. Build the loader as it was, or start an epoch with set_epoch."
            )
    try:
        seed, epoch, batch = (check_integer(k, state[k], 0) for k in ("seed", "epoch", "batch"))
    except (TypeError, ValueError) as error:
        raise ValueError(f"This state is damaged: {error}.") from None
    return Progress(epoch, batch, state.get("checksum")), seed
