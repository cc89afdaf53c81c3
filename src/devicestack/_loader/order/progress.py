"""How far an epoch has come, and the saved form of that."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..._checks import as_integer, check_integer
from ..._errors import quote, type_name

VERSION = 2  # version 1 lacks "source"
_FIX = "Pass what state_dict() gave, stored with json, pickle or torch.save."


class Bookmark(NamedTuple):
    """An iterable's own `state_dict()`, taken when it had given `items` items."""

    state: Any
    items: int
    batch: int  # the one that those items come just before; 0 if an epoch had ended


@dataclass(slots=True)
class Progress:
    epoch: int
    batch: int  # the next one to be delivered
    checksum: int | None = None  # of the indices that a sampler gave for the batches before it
    bookmark: Bookmark | None = None
    length: int | None = None  # the source's, according to a loaded state
    complete: bool = False  # every batch has been delivered
    ended: bool = False  # and the consumer has been told so


def save_state(
    at: Progress, seed: int, settings: dict[str, Any], rank: int | None
) -> dict[str, Any]:
    """`settings` decide what a batch number means. `rank` is that of a sharded sampler."""
    position: dict[str, Any] = {"epoch": at.epoch, "batch": at.batch, "checksum": at.checksum}
    if at.ended:
        position = {"epoch": at.epoch + 1, "batch": 0, "checksum": None}
    if rank is not None:
        position["rank"] = rank
    source = at.bookmark and copy.deepcopy(at.bookmark._asdict())
    return {"version": VERSION, "seed": seed, **position, **settings, "source": source}


def load_state(
    state: Mapping[str, Any], settings: dict[str, Any], rank: int | None
) -> tuple[Progress, int]:
    """The position and the seed. The caller must check that the position's `length` fits."""
    if not isinstance(state, Mapping):
        raise TypeError(
            f"state must come from state_dict(), not be {type_name(state)} {quote(state)}"
        )
    if "version" in state and _saved_count(state, "version") not in (1, VERSION):
        raise ValueError(
            f"This state has version {state['version']}, and this devicestack reads versions 1"
            f" and {VERSION}. Upgrade devicestack."
        )
    if missing := [k for k in ("version", "seed", "epoch", "batch", *settings) if k not in state]:
        raise ValueError(f"state lacks {', '.join(missing)}. {_FIX}")
    for name, value in settings.items():
        saved = list(state[name]) if isinstance(state[name], tuple) else state[name]
        if not isinstance(saved, (int, str, list, type(None))) and as_integer(saved) is None:
            raise _damaged(f"state[{name!r}] must be a plain Python value, not {type_name(saved)}")
        if name != "length" or None in (saved, value):
            check_same(name, saved, value)
    position = Progress(_saved_count(state, "epoch"), _saved_count(state, "batch"))
    if state.get("checksum") is not None and state.get("rank", rank) == rank:
        position.checksum = _saved_count(state, "checksum")
    if state["length"] is not None:
        position.length = _saved_count(state, "length")
    if (source := state.get("source")) is not None:
        if not isinstance(source, Mapping) or source.keys() != set(Bookmark._fields):
            raise _damaged(
                f"state['source'] must have the keys {Bookmark._fields}: {quote(source)}"
            )
        own = copy.deepcopy(source["state"])
        position.bookmark = Bookmark(
            own, _saved_count(source, "items"), _saved_count(source, "batch")
        )
    return position, _saved_count(state, "seed")


def from_any_rank(state: Any, settings: dict[str, Any]) -> Any:
    """The state as this rank would have saved it. Trainers store only the first rank's.

    Ranks go in step, so they share a batch number. An iterable's own position is one rank's alone.
    """
    if not isinstance(state, Mapping) or not isinstance(state.get("shard"), (list, tuple)):
        return state
    source = state.get("source")
    has_own_place = isinstance(source, Mapping) and source.get("batch") != 0
    if has_own_place or list(state["shard"][1:]) != settings["shard"][1:]:
        return state
    return {**state, "shard": settings["shard"]}


def check_same(name: str, saved: Any, value: Any) -> None:
    if saved != value:
        raise ValueError(
            f"This state comes from a loader with {name}={quote(saved)}, but this one has"
            f" {name}={value!r}. Build the loader as it was, or start an epoch with set_epoch."
        )


def _saved_count(state: Mapping[str, Any], key: str) -> int:
    try:
        return check_integer(f"state[{key!r}]", state[key], 0)
    except (TypeError, ValueError) as error:
        raise _damaged(str(error)) from None


def _damaged(problem: str) -> ValueError:
    return ValueError(f"This state is damaged: {problem}. {_FIX}")
