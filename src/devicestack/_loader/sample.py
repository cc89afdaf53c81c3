"""Which sample a thread is loading, and that sample's random generator."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from .._checks import import_numpy

# Separate streams of random numbers, so that no two uses of one seed are correlated.
SHUFFLE, LOAD, READ, COLLATE = range(4)


def generator(seed: int, *key: int) -> Any:
    random = import_numpy().random
    return random.Generator(random.PCG64(random.SeedSequence(seed, spawn_key=key)))


class Cursor:
    """Set once for a batch. Moving on to the next sample is then a single store."""

    __slots__ = ("_generator", "_key", "epoch", "purpose", "sample", "seed")

    def __init__(self, seed: int, epoch: int, purpose: int) -> None:
        self.seed = seed
        self.epoch = epoch
        self.purpose = purpose
        self.sample: Any = 0
        self._key: tuple[int, Any] | None = None
        self._generator: Any = None

    def generator(self) -> Any:
        key = self.purpose, self.sample
        if key != self._key:
            self._key = key
            # A sampler may give any key that its source takes.
            counts = type(self.sample) is int and self.sample >= 0
            number = self.sample if counts else int.from_bytes(repr(self.sample).encode())
            self._generator = generator(self.seed, self.purpose, self.epoch, number)
        return self._generator


cursor: ContextVar[Cursor | None] = ContextVar("devicestack sample", default=None)


def sample_rng() -> Any:
    """The random generator of the sample being loaded. Call it in a source or a transform.

    Returns
    -------
    numpy.random.Generator
        Keyed by the seed, the epoch and the sample, so its numbers never depend on the workers.
        Calls for one sample continue one generator.

    Raises
    ------
    RuntimeError
        Outside a loader.
    """
    found = cursor.get()
    if found is None:
        raise RuntimeError(
            "sample_rng() works only while a DeviceLoader runs its source, transform or collate."
            " Elsewhere, use numpy.random.default_rng(seed)."
        )
    return found.generator()
