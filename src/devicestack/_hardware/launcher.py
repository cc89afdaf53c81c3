"""Read a process's rank from the variables that torchrun, MPI and Slurm set."""

from __future__ import annotations

import os
import warnings
from typing import NamedTuple

from .._errors import InvalidDeviceError, quote


class Launcher(NamedTuple):
    name: str
    local_rank: str
    rank: str
    size: str


# Innermost first: torchrun may run under mpirun, and either under Slurm.
LAUNCHERS = (
    Launcher("torchrun", "LOCAL_RANK", "RANK", "WORLD_SIZE"),
    Launcher(
        "Open MPI", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"
    ),
    Launcher("MPICH or Intel MPI", "MPI_LOCALRANKID", "PMI_RANK", "PMI_SIZE"),
    Launcher("Slurm", "SLURM_LOCALID", "SLURM_PROCID", "SLURM_NTASKS"),
)


def detect() -> Launcher | None:
    """The launcher that gave a global rank, else one that left any sign of ranks."""
    ranked = [each for each in LAUNCHERS if each.rank in os.environ]
    ranked += [each for each in LAUNCHERS if each.local_rank in os.environ]
    # Slurm sets the size in an allocation's shell too, which is no rank.
    ranked += [each for each in LAUNCHERS if each.size in os.environ and each.name != "Slurm"]
    return ranked[0] if ranked else None


def local_rank() -> tuple[int, str | None]:
    """The rank on this host, and the variable that gave it."""
    for launcher in LAUNCHERS:
        if launcher.local_rank in os.environ:
            return _number(launcher.local_rank), launcher.local_rank
    return 0, None


def rank_and_size() -> tuple[int, int]:
    """The global rank and the number of ranks, both from one launcher."""
    launcher = detect()
    if launcher is None:
        return 0, 1
    rank_name, size_name = launcher.rank, launcher.size
    if launcher.name == "Slurm" and "SLURM_STEP_NUM_TASKS" in os.environ:
        size_name = "SLURM_STEP_NUM_TASKS"  # a step may be smaller than its job
    missing = [name for name in (rank_name, size_name) if name not in os.environ]
    if missing:
        raise InvalidDeviceError(
            f"{launcher.name} seems to have started this process, but did not set"
            f" {' or '.join(missing)}. Set both {rank_name} and {size_name}, or pass"
            " shard=(index, count)."
        )
    rank, size = _number(rank_name), _number(size_name)
    if rank >= size:
        raise InvalidDeviceError(
            f"{rank_name}={rank} must be below {size_name}={size}. Correct one of them."
        )
    in_batch_script = "SLURM_JOB_ID" in os.environ and "SLURM_STEP_ID" not in os.environ
    if size_name == "SLURM_NTASKS" and size > 1 and in_batch_script:
        warnings.warn(
            f"SLURM_NTASKS={size}, so this process takes one shard of {size}, but srun did not"
            " start it and the other shards may go unread. Start it with srun, or drop shard=.",
            RuntimeWarning,
            stacklevel=4,
        )
    return rank, size


def _number(name: str) -> int:
    text = os.environ[name].strip()
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise InvalidDeviceError(
            f"{name}={quote(os.environ[name])} is not a whole number of 0 or more."
            f" Correct or unset {name}."
        )
    return int(text)
