"""The private names that the pickles of release 0.1.0 look for. Later ones use public names.

This file provides those that nothing else needs. Other names are still in use where they were, and
`tests/released` fails if one moves: the public functions of `_core` and `_arrays`, `sample_rng`,
the three choosing functions of `_core/choice.py`, and `Namespace` and `_Ufunc`.
"""

from __future__ import annotations

import sys

from . import _threads
from ._core import choice, scope

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def provide_names() -> None:
    for gone in ("_core.hardware", "_parallel"):  # these modules held only public functions
        sys.modules[f"{__package__}.{gone}"] = sys.modules[__package__]
    vars(scope)["_from_choice"] = _from_choice
    vars(_threads)["__getattr__"] = _name_in_threads


def _from_choice(chosen: Any) -> scope.Scope:
    return scope.device(choice.specifier_of(chosen))


def _name_in_threads(name: str) -> Any:
    """`bind` loads on first use, so these two names are looked up only when a pickle asks."""
    if name == "bind":
        return sys.modules[__package__].bind
    if name == "_bound_to":
        return _bound_to
    raise AttributeError(f"module {_threads.__name__!r} has no attribute {name!r}")


def _bound_to(function: Any, device: Any) -> Any:
    bound = _name_in_threads("bind")(function)
    bound.__setstate__({"device": device})
    return bound
