"""Seed the global generators of `random`, NumPy and PyTorch for each sample.

Nothing of those libraries is replaced. Under an *isolated* cursor the generators are saved, seeded
and then restored. That is sound only where no other thread draws meanwhile, so it is done in a
worker process, or on the consumer's own thread.
"""

from __future__ import annotations

import functools
import hashlib
import pickle
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from . import sample

_WORDS = 624  # in the state of a Mersenne Twister, which is renewed after so many draws
_MOST_RENEWALS = 4096


class _GlobalGenerator(NamedTuple):
    seed: Callable[[int], object]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


def _generators() -> dict[str, _GlobalGenerator]:
    """The global generators of the libraries that the program has imported."""
    return _generators_of(sys.modules.get("numpy"), sys.modules.get("torch"))


@functools.cache
def _generators_of(numpy: Any, torch: Any) -> dict[str, _GlobalGenerator]:
    found = {"random": _GlobalGenerator(random.seed, random.getstate, random.setstate)}
    if numpy is not None:
        found["numpy"] = _GlobalGenerator(
            lambda seed: numpy.random.seed(divmod(seed, 1 << 32)),
            functools.partial(numpy.random.get_state, legacy=False),
            numpy.random.set_state,
        )
    if torch is not None:
        on_cpu = torch.default_generator  # `torch.manual_seed` would seed every GPU too
        found["torch"] = _GlobalGenerator(on_cpu.manual_seed, on_cpu.get_state, on_cpu.set_state)
    return found


def _states() -> dict[str, Any]:
    return {name: each.get_state() for name, each in _generators().items()}


def _restore(states: dict[str, Any]) -> None:
    generators = _generators()
    for name, state in states.items():
        generators[name].set_state(state)


def call_at(cursor: sample.Cursor, work: Callable[..., Any], *args: Any) -> Any:
    """Call the user's code under `cursor`."""
    token = sample.cursor.set(cursor)
    try:
        return _call_isolated(cursor, work, args) if cursor.isolated else work(*args)
    finally:
        sample.cursor.reset(token)


def _call_isolated(cursor: sample.Cursor, work: Callable[..., Any], args: Any) -> Any:
    # A sampler or an iterable goes on drawing from one call to the next. A batch is one call.
    goes_on, programs = cursor.purpose != sample.LOAD, _states()
    try:
        if goes_on:
            _restore(cursor.states or {})
            seed_for(cursor)
        result = work(*args)
        cursor.states = _states() if goes_on else None
        return result
    finally:
        _restore(programs)


def go_to(cursor: sample.Cursor, index: Any, repeat: int = 0) -> None:
    """Go on to another sample."""
    cursor.sample, cursor.repeat = index, repeat
    if cursor.isolated:
        seed_for(cursor)


def seed_for(cursor: sample.Cursor) -> None:
    """Seed the generators for the cursor's sample, unless that sample is drawing already."""
    if (key := cursor.key()) != cursor.seeded_for:
        cursor.seeded_for = key
        rest = f"{cursor.seed}, {key})"
        for name, generator in _generators().items():
            if name not in cursor.self_seeded:
                # Stored runs depend on this text, which is `repr((name, seed, key))`.
                digest = hashlib.blake2b(f"('{name}', {rest}".encode(), digest_size=8).digest()
                generator.seed(int.from_bytes(digest))


def keep_own_seeds(cursor: sample.Cursor) -> None:
    """An iterable that seeds a generator at its start means that for its later items too."""
    if not cursor.isolated:
        return
    now, cursor.seeded_for = _states(), None
    seed_for(cursor)
    cursor.self_seeded |= {
        name for name, given in _states().items() if not _leads_to(name, given, now[name])
    }
    _restore(now)


def _leads_to(library: str, first: Any, later: Any) -> bool:
    """Whether drawing, with no new seed, takes a generator from one state to the other."""
    if library == "torch":
        return bool(first[:8].equal(later[:8]))  # a state begins with its seed
    if library == "random":
        start, end = first[1][:_WORDS], later[1][:_WORDS]
    elif later["bit_generator"] == "MT19937":
        start, end = (tuple(each["state"]["key"].tolist()) for each in (first, later))
    else:
        return False
    twister = random.Random()
    twister.setstate((twister.VERSION, (*start, _WORDS), None))
    for _ in range(_MOST_RENEWALS):
        if twister.getstate()[1][:_WORDS] == end:
            return True
        twister.getrandbits(32 * _WORDS)
    return False


def fingerprints() -> dict[str, object]:
    """The state of each global generator, in a form that can be compared with a later one."""
    states = _states()
    return {n: s.tolist() if n == "torch" else pickle.dumps(s) for n, s in states.items()}


def advice(before: dict[str, object]) -> str | None:
    """What to tell a program that has given a seed, if loading has drawn since `before`."""
    now = fingerprints()
    moved = [name.replace("numpy", "numpy.random") for name in before if before[name] != now[name]]
    if not moved:
        return None
    return (
        "This loader has a seed, but loading its first batch moved the global generator of"
        f" {' and '.join(moved)}, which that seed does not set. So runs will differ. Pass"
        " processes=True or isolate_random=True, or draw from devicestack.sample_rng()."
    )
