"""Read a process's rank from the variables that its launcher has set."""

from __future__ import annotations

import os
import warnings
from typing import NamedTuple

from .._errors import InvalidDeviceError, quote


class Launcher(NamedTuple):
    """Its variables. One that it never sets is ""."""

    name: str
    local_rank: str
    rank: str
    size: str
    local_size: str = ""  # only ever read as a sign of ranks


def _prefixed(name: str, prefix: str) -> Launcher:
    return Launcher(name, *(prefix + each for each in ("LOCAL_RANK", "RANK", "SIZE", "LOCAL_SIZE")))


TORCHRUN = _prefixed("torchrun", "")._replace(size="WORLD_SIZE", local_size="LOCAL_WORLD_SIZE")
# Ray's workers have no rank. They inherit that of whatever started Ray, which is not their own.
RAY = Launcher("Ray", "", "", "", "RAY_RAYLET_PID")
SLURM = Launcher("Slurm", "SLURM_LOCALID", "SLURM_PROCID", "SLURM_NTASKS")
# Innermost first: a framework's launcher may run under MPI's, and that under a resource manager.
LAUNCHERS = (
    TORCHRUN,  # and DeepSpeed, Accelerate and Ray Train
    _prefixed("Horovod", "HOROVOD_"),
    _prefixed("Paddle", "PADDLE_")._replace(rank="PADDLE_GLOBAL_RANK", size="PADDLE_GLOBAL_SIZE"),
    RAY,
    _prefixed("Open MPI", "OMPI_COMM_WORLD_"),
    _prefixed("MVAPICH", "MVP_COMM_WORLD_"),
    _prefixed("MVAPICH2", "MV2_COMM_WORLD_"),
    Launcher("MPICH or Intel MPI", "MPI_LOCALRANKID", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    Launcher("Platform MPI", "MPI_LOCALRANKID", "MPI_RANKID", "MPI_NRANKS"),
    Launcher("PALS", "PALS_LOCAL_RANKID", "PALS_RANKID", "", "PALS_LOCAL_SIZE"),
    Launcher("Cray PMI", "PMI_LOCAL_RANK", "PMI_RANK", "PMI_SIZE", "PMI_LOCAL_SIZE"),
    _prefixed("jsrun", "JSM_NAMESPACE_"),
    Launcher("Flux", "FLUX_TASK_LOCAL_ID", "FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    Launcher("PMIx", "", "PMIX_RANK", ""),
    Launcher("ALPS", "", "ALPS_APP_PE", ""),
    SLURM,
)


def _present() -> list[Launcher]:
    """The launchers that have left a sign, innermost first."""
    found = []
    for each in LAUNCHERS:
        if each is SLURM and "SLURM_STEP_NUM_TASKS" in os.environ:  # a step may be smaller
            each = each._replace(size="SLURM_STEP_NUM_TASKS")
        # Slurm sets the job's size in an allocation's shell too, which is no rank.
        if any(name in os.environ and name != SLURM.size for name in each[1:]):
            found.append(each)
    # RANK and WORLD_SIZE with no local rank may number pods, each of which runs an mpirun.
    inner = found[1:2] if found[:1] == [TORCHRUN] and TORCHRUN.local_rank not in os.environ else []
    if inner and inner[0].name != SLURM.name and _count(inner[0].size) > _count(TORCHRUN.size) > 0:
        del found[0]
    return [] if found == [RAY] else found


def _same_processes(found: list[Launcher]) -> list[Launcher]:
    """The innermost launcher, and those that number the same processes, as srun does for MPI."""
    if RAY in found:
        return found[: max(found.index(RAY), 1)]
    return [each for each in found if all(map(_agree, found[0][1:4], each[1:4]))]


def _agree(one: str, other: str) -> bool:
    values = {os.environ[name].strip() for name in (one, other) if name in os.environ}
    return len(values) < 2


def detect() -> Launcher | None:
    found = _same_processes(_present())
    return next(
        (each for each in found if each.local_rank in os.environ), found[0] if found else None
    )


def local_rank() -> tuple[int, str | None]:
    """The rank on this host, and the variable that gave it."""
    launcher = detect()
    if launcher is None or launcher.local_rank not in os.environ:
        return 0, None
    return _number(launcher.local_rank), launcher.local_rank


def unknown_local_rank() -> str | None:
    """The sign of several ranks, where nothing says which of this host's this one is."""
    launcher = detect()
    if launcher is None or launcher is RAY or launcher.local_rank in os.environ:
        return None
    if _count(launcher.size) == 1 or _count(launcher.local_size) == 1:
        return None
    name = next(name for name in (launcher.size, *launcher[1:]) if name in os.environ)
    return f"{name}={os.environ[name]}"


def rank_and_size() -> tuple[int, int]:
    """The global rank and the number of ranks, both from one launcher."""
    found = _same_processes(_present())
    whole = (each for each in found if each.rank in os.environ and each.size in os.environ)
    if (launcher := next(whole, None)) is None:
        if not found or _count(found[0].size) == 1:
            return 0, 1
        wanted = {found[0].rank or "a rank", found[0].size or "the number of ranks"}
        raise InvalidDeviceError(
            f"{found[0].name} seems to have started this process, but did not set"
            f" {' or '.join(sorted(wanted - os.environ.keys()))}. Set RANK and WORLD_SIZE for each"
            " process, or pass shard=(index, count)."
        )
    rank, size = _number(launcher.rank), _number(launcher.size)
    if rank >= size:
        raise InvalidDeviceError(
            f"{launcher.rank}={rank} must be below {launcher.size}={size}. Correct one of them."
        )
    in_batch_script = "SLURM_JOB_ID" in os.environ and "SLURM_STEP_ID" not in os.environ
    if launcher is SLURM and size > 1 and in_batch_script:
        warnings.warn(
            f"SLURM_NTASKS={size}, so this process takes one shard of {size}, but srun did not"
            " start it and the other shards may go unread. Start it with srun, or drop shard=.",
            RuntimeWarning,
            stacklevel=4,
        )
    return rank, size


def _count(name: str) -> int:
    """0 if it is unset, or no number."""
    text = os.environ.get(name, "").strip()
    return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else 0


def _number(name: str) -> int:
    if not _count(name) and set(os.environ[name].strip()) != {"0"}:
        raise InvalidDeviceError(
            f"{name}={quote(os.environ[name])} is not a whole number of 0 or more."
            f" Correct or unset {name}."
        )
    return _count(name)
