"""Which sample a thread is loading, and that sample's own random generator."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from .._checks import import_numpy

# Separate streams of random numbers, so that no two uses of one seed are correlated.
SHUFFLE, LOAD, READ, COLLATE, SAMPLER, OPEN = range(6)
Key = tuple[int, ...]


def generator(seed: int, *key: int) -> Any:
    random = import_numpy().random
    return random.Generator(random.PCG64(random.SeedSequence(seed, spawn_key=key)))


class Cursor:
    """Set while the loader calls the user's code. Moving to the next sample is a single store."""

    sample: Any = 0
    repeat = 0  # how often a sampler has given this sample before
    epoch_calls: Any = None  # each `per_worker` proxy's `set_epoch`, as the epoch found it
    rng: tuple[Key, Any] | None = None  # the latest `sample_rng()`, after the key that it is for

    # These three are for `randomness`, which seeds the global generators of an `isolated` cursor.
    seeded_for: Key | None = None
    states: dict[str, Any] | None = None  # as the previous call under this cursor left them
    self_seeded: frozenset[str] = frozenset()  # the generators that an iterable seeds by itself

    def __init__(self, seed: int, epoch: int, purpose: int, isolated: bool) -> None:
        self.seed = seed
        self.epoch = epoch
        self.purpose = purpose
        self.isolated = isolated

    def sibling(self, purpose: int) -> Cursor:
        """A new cursor in the same iteration."""
        new = Cursor(self.seed, self.epoch, purpose, self.isolated)
        new.epoch_calls = self.epoch_calls
        return new

    def key(self) -> Key:
        sample = self.sample
        if type(sample) is not int or sample < 0:  # a sampler may give any key of its source's
            sample = int.from_bytes(repr(sample).encode())
        key = self.purpose, self.epoch, sample
        return (*key, self.repeat) if self.repeat else key


cursor: ContextVar[Cursor | None] = ContextVar("devicestack sample", default=None)


def sample_rng() -> Any:
    """The random generator of the sample being loaded. Call it in a source or a transform.

    Returns
    -------
    numpy.random.Generator
        Keyed by the seed, the epoch and the sample, so its numbers never depend on the workers.
        Calls for one sample continue one generator. Outside a loader it is unseeded.
    """
    at = cursor.get()
    if at is None:
        return import_numpy().random.default_rng()
    key = at.key()
    if at.rng is None or at.rng[0] != key:
        at.rng = key, generator(at.seed, *key)
    return at.rng[1]
