"""`claim_gpu`: share a machine's GPUs between processes that have no rank."""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from typing import NamedTuple

from .. import _backends
from .._argument_types import DevicesLike
from .._backends.cuda.identity import addresses
from .._backends.protocol import Backend
from .._core.device import Device, DummyDevice, from_id
from .._errors import DeviceUnavailableError, quote
from . import claim_files
from .device_lists import device_list


class _Claim(NamedTuple):
    backend: weakref.ref[Backend]
    identity: str
    device: Device


_lock = threading.Lock()
_held: dict[bool, _Claim] = {}  # this process's claim, by whether its GPU is a virtual one


def claim_gpu(devices: DevicesLike | None = None) -> Device:
    """Claim the GPU that the fewest of this user's live processes have claimed.

    It is for workers that have no rank: gunicorn's, Celery's, or a `multiprocessing.Pool`'s. The
    claim ends with the process, however that ends, and a forked child claims anew. It creates no
    context, never waits for a GPU, and keeps nobody off one. It starts CUDA only where NVML cannot
    tell how CUDA numbers the GPUs.

    Parameters
    ----------
    devices : list of DeviceLike, or str, optional
        Those to choose from. By default, all.

    Returns
    -------
    Device
        On a tie, the GPU with the lowest id, and on a machine with none, the CPU. A second call
        gives the same GPU. Pass it to `set_default_device`.

    Raises
    ------
    DeviceUnavailableError
        If GPUs are present but unusable, or the claim cannot be recorded.
    ValueError
        If `devices` leaves out the GPU that this process has already claimed.

    Examples
    --------
    >>> claim_gpu("cpu")
    <Device cpu>
    """
    choices = device_list("all" if devices is None else devices)
    gpus = sorted({each.id for each in choices if each is not DummyDevice})
    if not gpus:
        return DummyDevice
    backend = _backends.active
    with _lock:
        claim = _held.get(backend.virtual)
        if claim is None or claim.backend() is not backend:
            if claim is not None:  # those virtual GPUs have ended
                claim_files.release(_held.pop(backend.virtual).identity)
            claim = _held[backend.virtual] = _claim_least_used(gpus)
    if claim.device.id not in gpus:
        raise ValueError(
            f"This process has already claimed {_backends.label(claim.device.id)}, which"
            f" devices={quote(devices)} leaves out. A process has one claim: include that GPU."
        )
    return claim.device


def claimants() -> list[list[int]] | None:
    """For each GPU, the ids of the processes that have claimed it. None if that is unreadable."""
    if not hasattr(os, "lockf"):
        return None
    try:
        with _lock:
            return [list(claim_files.claims(identity).values()) for identity in _identities()]
    except OSError:
        return None


def _claim_least_used(gpus: list[int]) -> _Claim:
    if not hasattr(os, "lockf"):
        raise DeviceUnavailableError(
            "claim_gpu needs POSIX file locks, which this system lacks. Use emptiest_gpu()."
        )
    identities = _identities()
    if gpus[-1] >= len(identities):  # CUDA has started, and found fewer than NVML lists
        _backends.active.check(gpus[-1])
    try:
        # Processes that count alike try for the same slot. One gets it, and the others count again.
        for _ in range(claim_files.MAX_CLAIMS):
            taken = {gpu: claim_files.claims(identities[gpu]) for gpu in gpus}
            gpu = min(gpus, key=lambda each: len(taken[each]))
            slot = next(slot for slot in itertools.count() if slot not in taken[gpu])
            if claim_files.take(identities[gpu], slot):
                return _Claim(weakref.ref(_backends.active), identities[gpu], from_id(gpu))
        raise OSError("another program has locked the whole file")
    except OSError as error:
        raise DeviceUnavailableError(
            f"claim_gpu cannot record its claim ({error}). Set {claim_files.VARIABLE} to a local"
            " directory that you can write to, the same one for all of your processes."
        ) from error


def _identities() -> list[str]:
    """What every process calls each of this one's GPUs."""
    count = _backends.active.count()
    if _backends.active.virtual or not count:
        return [f"virtual-{gpu}" for gpu in range(count)]
    return addresses(_backends.cuda)


def _forget_after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    _held.clear()
    claim_files.forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
