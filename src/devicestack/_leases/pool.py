"""`DevicePool`. `slots` has its queue, `lease` the `with`, and `held_slot` what holds a slot."""

from __future__ import annotations

from typing import Literal

from .. import _backends
from .._argument_types import DevicesLike
from .._checks import check_integer, check_timeout
from .._core.device import Device
from .._core.streams import check_stream
from .._errors import quote
from .._hardware.device_lists import device_list, resolve_devices
from .lease import Lease
from .slots import Slots


class DevicePool:
    """Shares devices between requests. Threads, asyncio and Trio can use one pool at once.

    Making one starts no GPU. A pool belongs to one process, so make it after any fork.

    Parameters
    ----------
    devices : list of DeviceLike, or str
        As for `resolve_devices`. `"all"` is every GPU, or the CPU if there is none.
    per_device : int
        How many leases each device can have at once.
    stream : "new" or None
        With `"new"`, each lease has a stream of its own, so that leases of one GPU overlap. Two
        that are open at once must then not use an array that the other is writing.

    Examples
    --------
    >>> pool = DevicePool("cpu", per_device=2)
    >>> with pool.lease() as dev:
    ...     dev, pool.busy
    (<Device cpu>, {<Device cpu>: 1})
    """

    __module__ = "devicestack"

    def __init__(
        self, devices: DevicesLike, per_device: int = 1, *, stream: Literal["new"] | None = None
    ) -> None:
        per_device = check_integer("per_device", per_device, 1)
        if stream is not None and not isinstance(stream, str):
            raise TypeError(
                f"A pool's stream must be 'new' or None, not {quote(stream)}. To use a stream of"
                " your own, open `with device(dev, stream=...)` inside the lease."
            )
        self._stream: str | None = check_stream(stream)
        found = resolve_devices(devices)
        if stream is not None and any(each.id >= 0 for each in found):
            _backends.active.require_cupy("`stream=`")
        self._slots = Slots(found, per_device)

    @property
    def devices(self) -> list[Device]:
        """The pool's devices, in the order given."""
        return list(self._slots.taken)

    @property
    def busy(self) -> dict[Device, int]:
        """How many slots of each device are taken, by a block, its jobs or its GPU work."""
        return {device: len(tickets) for device, tickets in self._slots.taken.items()}

    @property
    def waiting(self) -> int:
        """How many leases are waiting for a slot."""
        return len(self._slots.waiting)

    def lease(self, timeout: float | None = None, *, devices: DevicesLike | None = None) -> Lease:
        """A scope for the least busy device: a context manager and a decorator.

        Enter it with `async with` in a task. A plain `with` is for threads, since its exit blocks.
        Slots go to those who asked first. The block ends when its GPU work has, so its results are
        safe to read. A cancelled block ends at once. Its slot stays taken until that work has
        ended, and so has each job that it gave to a pool of threads, and each `Thread` that it
        started without `daemon=True`. A function that `bind` made in the block keeps the device,
        but holds no slot.

        As a decorator, it takes a slot for each call. A generator holds one from its first step
        to its last.

        Parameters
        ----------
        timeout : float, optional
            Seconds to wait for a slot. 0 takes one only if it is free.
        devices : list of DeviceLike, or str, optional
            Choose among these of the pool's devices alone.

        Raises
        ------
        ValueError
            Here, if `devices` is empty or names a device that the pool lacks.
        TimeoutError
            At entry, if no slot came free in time.
        RuntimeError
            At entry, where waiting could deadlock: inside a lease of this pool, or in a plain
            `with` that would stop an event loop.
        """
        choices = self.devices if devices is None else self._among(devices)
        return Lease(self._slots, choices, self._stream, check_timeout(timeout))

    def _among(self, devices: DevicesLike) -> list[Device]:
        if isinstance(devices, str) and devices.strip().lower() == "all":
            return self.devices
        named = list(dict.fromkeys(device_list(devices)))
        if strangers := [each for each in named if each not in self._slots.taken]:
            raise ValueError(
                f"devices={quote(devices)} names {strangers[0]}, which is not in this pool."
                f" Choose among {', '.join(map(str, self.devices))}."
            )
        return named

    def __repr__(self) -> str:
        return str(self._slots)
