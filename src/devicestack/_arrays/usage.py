"""What is on which GPU, and how much of its memory this process holds."""

from __future__ import annotations

from typing import NamedTuple

from .. import _backends
from .._argument_types import DeviceLike
from .._core.choice import as_device, chosen, existing
from .._core.device import Device, DummyDevice, from_id
from .._core.resolve import device_of
from .._errors import DeviceError
from .._trees import holders
from .._trees import tree as trees
from .find_kind import GPU, kind_of, loaded_kinds
from .kind import working_on
from .transfer import release_sources


class MemoryStats(NamedTuple):
    """What `memory_stats` returns, in bytes."""

    used: int
    cached: int


MemoryStats.__module__ = "devicestack"


def placement(tree: object) -> dict[str, Device]:
    """Where each array of a tree is. It looks inside modules and other objects too.

    Parameters
    ----------
    tree
        An array of any library, or anything that holds arrays.

    Returns
    -------
    dict
        From each array's path, which is the code that reaches it from `tree`, to its device.

    Raises
    ------
    DeviceUnavailableError
        For an array that is on no one device that is known here, as a sharded JAX array or a
        "meta" tensor is. A note names its path.

    Examples
    --------
    >>> placement({"x": [numpy.zeros(1)], "name": "a"})
    {"['x'][0]": <Device cpu>}
    """
    leaves, shape = trees.flatten(tree, trees.moves_whole)
    found = {}
    for path, leaf in zip(trees.paths(shape), leaves, strict=True):
        for step, array in _arrays_in(leaf):
            try:
                found[path + step] = device_of(array) or DummyDevice
            except DeviceError as error:
                error.add_note(f"raised by placement for tree{path}{step}")
                raise
    return found


def _arrays_in(leaf: object) -> list[tuple[str, object]]:
    itself: list[tuple[str, object]] = [("", leaf)] if kind_of(leaf) is not None else []
    if itself and not holders.has_contents(leaf):
        return itself
    return list(holders.arrays_in(leaf, attributes=True)) or itself


def memory_stats(device: DeviceLike = None) -> MemoryStats:
    """The memory that CuPy and PyTorch hold on a GPU, in this process. It creates no context.

    JAX's arrays are not counted, and nor is the memory of RMM or CuPy's `MemoryAsyncPool`.

    Parameters
    ----------
    device : DeviceLike, optional
        By default, the device in force, or all GPUs together where none is chosen.

    Returns
    -------
    MemoryStats
        Arrays hold the `used` bytes, and the `cached` ones wait for new arrays. The CPU has none.

    Raises
    ------
    DeviceUnavailableError
        If the GPU is missing.

    Examples
    --------
    >>> with virtual_gpus(1):
    ...     x = xp.zeros(64, device=0)
    ...     memory_stats(0)
    MemoryStats(used=512, cached=0)
    """
    held = [kind.usage(gpu) for gpu in _gpus(device) for kind in (GPU, *loaded_kinds())]
    return MemoryStats(sum(used for used, _ in held), sum(cached for _, cached in held))


def empty_cache(device: DeviceLike = None) -> None:
    """Give back a GPU's cached memory, CuPy's and PyTorch's, whichever streams it was kept for.

    CUDA first waits for that GPU's queued work. A GPU with nothing cached is not touched, except
    that PyTorch empties its cache on every GPU. What `memory_stats` does not count is left alone.

    Parameters
    ----------
    device : DeviceLike, optional
        By default, the device in force, or every GPU where none is chosen.

    Raises
    ------
    DeviceUnavailableError
        If the GPU is missing.
    """
    for gpu in _gpus(device):
        for kind in (GPU, *loaded_kinds()):
            if kind.usage(gpu)[1]:
                with working_on(gpu):
                    kind.empty_cache(gpu)


def _gpus(spec: DeviceLike) -> list[Device]:
    """Free the sources of finished copies, and return the GPUs that `spec` names."""
    device = chosen() if spec is None else as_device(spec)
    if device is None:
        gpus = [from_id(gpu) for gpu in range(_backends.active.count())]
    else:
        gpus = [] if device is DummyDevice else [existing(device)]
    release_sources()
    return gpus
