"""`seed_all`."""

from __future__ import annotations

from .. import _backends
from .._checks import check_integer, import_numpy


def seed_all(n: int) -> None:
    """Seed `xp.random` on the CPU and on every GPU, so that a run's draws repeat.

    Each GPU gets a seed of its own, at its next draw, so this creates no context. PyTorch, JAX,
    Python's `random` and the generators from `default_rng` keep their own seeds.

    Threads on one device share its generator, so give each a `default_rng` if its draws must
    repeat. For virtual GPUs, call this inside their block.

    Parameters
    ----------
    n : int
        From 0 to 2**32 - 1. On the CPU it does what `numpy.random.seed(n)` does.

    Raises
    ------
    TypeError, ValueError
        If `n` is no such integer.

    Examples
    --------
    >>> seed_all(0)
    >>> xp.random.randint(100)
    44
    """
    seed, random = check_integer("n", n, 0), import_numpy().random
    if seed >= 2**32:
        raise ValueError(f"n must be below 2**32, as NumPy's seeds are. Pass {seed} % 2**32.")

    def seed_of(gpu: int) -> int:
        # With `seed + gpu`, the next seed's GPU 0 would repeat this one's GPU 1.
        return int(random.SeedSequence(seed, spawn_key=[gpu]).generate_state(1, "uint64")[0])

    random.seed(seed)
    _backends.active.seed(seed_of)
