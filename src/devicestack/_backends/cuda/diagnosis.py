"""Put into words why a GPU cannot be used, and what to do about it."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from ..._errors import DeviceUnavailableError
from . import nvml, visibility

if TYPE_CHECKING:
    from .devices import CudaBackend

INSTALL = (
    "Run `pip install 'cupy-cuda12x[ctk]'`, which brings the CUDA libraries that kernels need."
    " Beside PyTorch or a toolkit of your own, install the cupy-cuda12x or cupy-cuda13x that"
    " matches its CUDA."
)
NOT_STEERED = (
    f"CuPy is not installed. {INSTALL} A program that uses PyTorch needs no CuPy: call"
    ' steer("torch") first, and its GPUs count.'
)
_OTHER_REFUSAL = "nvidia-smi may work even so. Look for NVRM lines in dmesg, or reload the driver."
_MISMATCH = "The CUDA driver library does not match the kernel's. Reboot, or remove cuda-compat."
_REFUSALS = {
    802: "On a machine with NVSwitch, start the Fabric Manager of the driver's own version:"
    " systemctl start nvidia-fabricmanager.",
    803: _MISMATCH,
    804: _MISMATCH,
    805: "Start the MPS daemon, or unset CUDA_MPS_PIPE_DIRECTORY.",
}
_FORKED = (
    "CUDA had started before this process was made by fork, and cannot run in the child."
    " Start workers with spawn: multiprocessing.get_context('spawn')."
)


def needs_cupy(feature: str) -> DeviceUnavailableError:
    return DeviceUnavailableError(
        f"{feature} needs CuPy, which is not installed. PyTorch supplies this program's GPUs, for"
        f" its tensors and modules alone. {INSTALL}"
    )


def explain(backend: CudaBackend, gpu: int, count: int) -> str:
    if count:
        valid = "1 GPU, cuda:0" if count == 1 else f"{count} GPUs, cuda:0 to cuda:{count - 1}"
        setting = os.environ.get(visibility.VARIABLE)
        hint = "" if setting is None else f" ({visibility.VARIABLE}={setting!r}, numbered from 0)"
        reason = f"this process has {valid}{hint}. Choose one of those, or call try_gpu({gpu})."
    else:
        reason = _why_none(backend)
    return f"Cannot use cuda:{gpu}: {reason}{_too_late(backend)}"


def _why_none(backend: CudaBackend) -> str:
    if backend.forked:
        return _FORKED
    if backend.why_no_torch is not None:
        return (
            f"CuPy is not installed, and PyTorch cannot supply GPUs: {backend.why_no_torch}."
            f" {INSTALL}"
        )
    if backend.runtime is None:
        failure = backend.import_error
        return (
            f"CuPy is installed but fails to import ({type(failure).__name__}: {failure})."
            " Reinstall it, and keep just one cupy package."
        )
    driver, runtime = backend.versions()
    if not driver and nvml.inventory():
        return (
            "nvidia-smi works, but the driver's CUDA library (libcuda) cannot be loaded. In a"
            " container, set NVIDIA_DRIVER_CAPABILITIES=compute,utility. Otherwise install the"
            " driver's compute package."
        )
    if not driver:
        return (
            "no NVIDIA driver was found. Install one (in a container, pass --gpus all),"
            " or use device('cpu')."
        )
    if driver // 1000 < runtime // 1000:
        library = "PyTorch" if backend.cupy is None else "CuPy"
        return (
            f"the NVIDIA driver is too old. It supports CUDA {version(driver)} and {library} needs"
            f" {runtime // 1000}.0. Update the driver, or install {library} for an older CUDA."
        )
    error = None
    if backend.started or visibility.count_without_cuda() != 0:
        error = backend.count_with_cuda()[1]
    status = getattr(error, "status", 100) if error else 100
    if status == 3:  # not initialised
        return f"CUDA failed to start ({error}). The usual cause: {_FORKED}"
    late = backend.late_visibility()
    setting = late[0] if late else os.environ.get(visibility.VARIABLE)
    if status not in (100, 101):  # no device; an invalid list of devices
        return f"CUDA failed to start ({error}). {_REFUSALS.get(status, _OTHER_REFUSAL)}"
    if setting is not None:
        return (
            f"{visibility.VARIABLE}={setting!r} hides every GPU. Unset it, or list each GPU"
            " once, by an index or UUID from nvidia-smi -L."
        )
    return "the driver found no GPU. Check that nvidia-smi lists one, or use device('cpu')."


def _too_late(backend: CudaBackend) -> str:
    fix = "Set it before the first use of a GPU, or in the shell."
    if late := backend.late_visibility():
        old, new = ("unset" if value is None else repr(value) for value in late)
        return (
            f" {visibility.VARIABLE} changed from {old} to {new} after CUDA had started,"
            f" which is too late to have any effect. {fix}"
        )
    if backend.started and not backend.forked:
        expected = visibility.count_without_cuda()
        if expected is not None and expected != backend.count():
            return (
                f" {visibility.VARIABLE} now selects {expected}, so it probably changed after"
                f" CUDA had started, which is too late to have any effect. {fix}"
            )
    return ""


def version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"
