"""JAX on virtual GPUs. Its first host device is the CPU, and the next ones play the GPUs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy

from .._array_libraries.jax import jax
from .._backends.virtual import array as virtual
from .._errors import DeviceUnavailableError
from .._names.specifiers import virtual_devices
from .._trees.location import HOST, locate

# JAX fixes its devices when it starts, so there are enough for a later block that has more GPUs.
_AT_LEAST = 8


def _host_devices(count: int) -> list[Any]:
    wanted = max(count, _AT_LEAST) + 1
    if jax.config.jax_num_cpu_devices < wanted:
        with contextlib.suppress(RuntimeError):  # it has started, perhaps with enough
            jax.config.update("jax_num_cpu_devices", wanted)
    found: list[Any] = jax.local_devices(backend="cpu")
    if len(found) <= count:
        raise DeviceUnavailableError(
            f"{count} virtual GPUs need {count + 1} of JAX's host devices, but it has started with"
            f" {len(found)}. Open virtual_gpus before JAX's first array, or set"
            f" JAX_NUM_CPU_DEVICES={wanted} in the environment."
        )
    return found[1 : count + 1]


def _devices(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    wants_gpus = {"gpu", "cuda"} & {*args, *kwargs.values()}
    return list(virtual_devices) if wants_gpus else real(*args, **kwargs)


def _from_dlpack(real: Any, /, array: Any, device: Any = None, copy: Any = None) -> Any:
    gpu = locate(array)
    if gpu is None or gpu == HOST:
        return real(array, device=device, copy=copy)
    return jax.device_put(
        numpy.array(virtual.contents(array)), device or list(virtual_devices)[gpu]
    )


@contextlib.contextmanager
def on_virtual_gpus(count: int) -> Iterator[None]:
    """Put JAX on the virtual GPUs for the block."""
    gpus = {device: gpu for gpu, device in enumerate(_host_devices(count))}
    array_class = type(jax.device_put(0))
    export, location = array_class.__dlpack__, array_class.__dlpack_device__

    def dlpack(array: Any, **options: Any) -> Any:
        if array.device not in virtual_devices:
            return export(array, **options)
        return virtual.on(virtual_devices[array.device], numpy.array(array))

    def dlpack_device(array: Any) -> Any:
        return (
            (2, virtual_devices[array.device])
            if array.device in virtual_devices
            else location(array)
        )

    with (
        mock.patch.dict(virtual_devices, gpus, clear=True),
        mock.patch.object(jax, "devices", functools.partial(_devices, jax.devices)),
        mock.patch.object(jax, "local_devices", functools.partial(_devices, jax.local_devices)),
        mock.patch.multiple(array_class, __dlpack__=dlpack, __dlpack_device__=dlpack_device),
        mock.patch(
            "jax.dlpack.from_dlpack", functools.partial(_from_dlpack, jax.dlpack.from_dlpack)
        ),
    ):
        yield
