"""Which sample a thread is loading, and that sample's random generators."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from .._checks import import_numpy

# Separate streams of random numbers, so that no two uses of one seed are correlated.
SHUFFLE, LOAD, READ, COLLATE, SAMPLER, OPEN = range(6)


def generator(seed: int, *key: int) -> Any:
    random = import_numpy().random
    return random.Generator(random.PCG64(random.SeedSequence(seed, spawn_key=key)))


class Cursor:
    """Set while the loader calls the user's code. Moving to the next sample is a single store."""

    seeded: str | None = None  # a library whose global generator the user's code has seeded
    repeat = 0  # how often a sampler has given this sample before, under `isolate_random`
    passes: tuple[object, ...] = ()  # a token for each pass that this one runs inside, then its own
    settings: Any = None  # those of every `per_worker` stand-in, as they were when the pass began

    def __init__(self, seed: int, epoch: int, purpose: int, isolated: bool) -> None:
        self.seed = seed
        self.epoch = epoch
        self.purpose = purpose
        self.isolated = isolated
        self.sample: Any = 0
        # Generators are made at first use. Each is kept with the purpose and sample that it is for.
        self.generators: dict[str, tuple[Any, Any]] = {}

    def sibling(self, purpose: int) -> Cursor:
        """A new cursor in the same pass."""
        new = Cursor(self.seed, self.epoch, purpose, self.isolated)
        new.passes, new.settings = self.passes, self.settings
        return new

    def key(self) -> tuple[int, ...]:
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
    key, found = at.generators.get("sample_rng", (None, None))
    if key != at.key():
        found = generator(at.seed, *at.key())
        at.generators["sample_rng"] = at.key(), found
    return found
