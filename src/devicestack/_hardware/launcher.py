"""Read a process's rank from the variables that its launcher has set."""

from __future__ import annotations

import os
from typing import NamedTuple

from .._errors import InvalidDeviceError, quote


class Launcher(NamedTuple):
    """The names of one launcher's variables. A variable that it never sets is ""."""

    name: str
    local_rank: str
    rank: str
    size: str
    local_size: str = ""


def _prefixed(name: str, prefix: str) -> Launcher:
    return Launcher(name, *(prefix + each for each in ("LOCAL_RANK", "RANK", "SIZE", "LOCAL_SIZE")))


TORCHRUN = _prefixed("torchrun", "")._replace(size="WORLD_SIZE", local_size="LOCAL_WORLD_SIZE")
LIGHTNING = TORCHRUN._replace(name="Lightning", rank="")  # with NODE_RANK in place of RANK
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


def _get(name: str) -> str | None:
    """A variable's text, or None if it is unset or -1, which means "not distributed"."""
    text = os.environ.get(name)
    if text is None or (name in TORCHRUN[1:] and text.strip() == "-1"):
        return None
    return text.strip()


def _has(*names: str) -> bool:
    return all(_get(name) is not None for name in names)


def _present() -> list[Launcher]:
    """The launchers that have left a sign, innermost first."""
    found = []
    for each in LAUNCHERS:
        if each is TORCHRUN and _has("NODE_RANK", each.local_rank) and not _has(each.rank):
            each = LIGHTNING
        if each is SLURM and _has("SLURM_STEP_NUM_TASKS"):  # a step may be smaller
            each = each._replace(size="SLURM_STEP_NUM_TASKS")
        # Slurm sets the job's size in an allocation's shell too, which is no rank.
        if any(_has(name) and name != SLURM.size for name in each[1:]):
            found.append(each)
    while len(found) > 1 and _gives_way(found[0], found[1:]):
        del found[0]
    return [] if found == [RAY] else found


def _gives_way(first: Launcher, others: list[Launcher]) -> bool:
    """Whether the variables of what seems the innermost launcher are not about this process."""
    if _has(first.local_rank):
        return False
    if not _has(first.rank) and _count(first.size) == 1:  # left by a profile, or a container image
        return any(map(_has_several, others))
    # RANK and WORLD_SIZE may number pods, each of which runs an mpirun.
    is_pod = first is TORCHRUN and others[0].name != SLURM.name
    return is_pod and _count(others[0].size) > _count(first.size) > 0


def _has_several(launcher: Launcher) -> bool:
    return not in_batch_script(launcher) and (
        _count(launcher.size) > 1 or _count(launcher.rank) > 0
    )


def in_batch_script(launcher: Launcher) -> bool:
    """There Slurm describes the whole job, but has started one process."""
    return launcher is SLURM and _has("SLURM_JOB_ID") and not _has("SLURM_STEP_ID")


def _overruled() -> Launcher | None:
    """An outer launcher with several ranks, where half a set of variables says there is one."""
    found = _present()
    if not found or RAY in found or _count(found[0].size) != 1:
        return None
    if found[0] is LIGHTNING or _has(found[0].local_rank, found[0].rank):
        return None
    return next(filter(_has_several, found[1:]), None)


def _same_processes(found: list[Launcher]) -> list[Launcher]:
    """The innermost launcher, and those that number the same processes, as srun does for MPI."""
    if RAY in found:
        return found[: max(found.index(RAY), 1)]
    return [each for each in found if all(map(_agree, found[0][1:4], each[1:4]))]


def _agree(one: str, other: str) -> bool:
    return not _has(one, other) or _get(one) == _get(other)


def _sign(launcher: Launcher) -> str:
    name = next(filter(_has, (launcher.size, *launcher[1:])))
    return f"{name}={_get(name)}"


def detect() -> Launcher | None:
    found = _same_processes(_present())
    return next((each for each in found if _has(each.local_rank)), found[0] if found else None)


def local_rank() -> tuple[int, str | None]:
    """The rank on this host, and the variable that gave it."""
    launcher = detect()
    if launcher is None or not _has(launcher.local_rank):
        return 0, None
    return _number(launcher.local_rank), launcher.local_rank


def unknown_local_rank() -> str | None:
    """The sign of several ranks, where nothing says which of this host's this one is."""
    launcher = detect()
    if launcher is None or launcher is RAY or _has(launcher.local_rank):
        return None
    launcher = _overruled() or launcher
    return None if 1 in (_count(launcher.size), _count(launcher.local_size)) else _sign(launcher)


def rank_and_size() -> tuple[int, int]:
    """The global rank and the number of ranks, both from one launcher."""
    found = _same_processes(_present())
    if outer := _overruled():
        raise InvalidDeviceError(
            f"{_sign(found[0])} says that there is one rank, but {outer.name} has started several"
            f" ({_sign(outer)}). Unset {found[0].size}, or pass shard=(index, count)."
        )
    if launcher := next((each for each in found if _has(each.rank, each.size)), None):
        rank = _number(launcher.rank)
    elif not found or _count(found[0].size) == 1:
        return 0, 1
    elif found[0] is LIGHTNING and _has(LIGHTNING.size):
        launcher, rank = LIGHTNING, _lightning_rank()
    else:
        wanted = found[0].rank or "a rank", found[0].size or "the number of ranks"
        missing = " or ".join(name for name in wanted if not _has(name))
        who = "A launcher" if found[0] is TORCHRUN else found[0].name  # many set its variables
        raise InvalidDeviceError(
            f"{who} seems to have started this process ({_sign(found[0])}), but it did not set"
            f" {missing}. Set RANK and WORLD_SIZE for each process, or pass shard=(index, count)."
        )
    size = _number(launcher.size)
    if rank >= size:
        raise InvalidDeviceError(
            f"{launcher.rank or 'The rank'}={rank} must be below {launcher.size}={size}."
            " Correct one of them."
        )
    if size > 1 and in_batch_script(launcher):
        raise InvalidDeviceError(
            f"SLURM_NTASKS={size}, but srun did not start this process, so no other would read the"
            " other shards. Start it with srun, drop shard=, or pass shard=(index, count)."
        )
    return rank, size


def _lightning_rank() -> int:
    """Lightning sets no global rank, but numbers its processes host by host."""
    host = _number("NODE_RANK")
    if host and not _count(LIGHTNING.local_size):
        raise InvalidDeviceError(
            f"NODE_RANK={host}, but Lightning does not say how many ranks each host has. Set"
            f" {LIGHTNING.local_size} to that, or pass shard=(trainer.global_rank,"
            " trainer.world_size)."
        )
    return host * _count(LIGHTNING.local_size) + _number(LIGHTNING.local_rank)


def _count(name: str) -> int:
    """0 if it is unset, or no number."""
    text = _get(name) or ""
    return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else 0


def _number(name: str) -> int:
    if not _count(name) and set(os.environ[name].strip()) != {"0"}:
        raise InvalidDeviceError(
            f"{name}={quote(os.environ[name])} is not a whole number of 0 or more."
            f" Correct or unset {name}."
        )
    return _count(name)
