"""`DataLoader`, the public class."""

from __future__ import annotations

import contextlib
import multiprocessing
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.utils.data import Dataset, Sampler

from .. import _backends
from .._argument_types import DeviceLike
from .._array_libraries.torch import KIND
from .._core import choice
from .._core.device import Device, DummyDevice, from_id
from .._loader.other_arguments import FOR_DATALOADER, explaining
from .._loader.workers import forks
from .._names.specifiers import is_auto
from . import _private_api
from ._delivery import GpuIterator
from ._workers import Arguments, WorkersIterator

if TYPE_CHECKING:
    from torch.utils.data.dataloader import _BaseDataLoaderIter

T_co = TypeVar("T_co", covariant=True)


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """Give the batches that `torch.utils.data.DataLoader` would, on the device in scope, sooner.

    The workers, samplers and seeds are PyTorch's own, and so is every argument but `device`.
    Workers collate into shared memory that is reused and pinned once, and a side stream copies
    each batch from there. A batch is safe on the stream that is current at its `next()`.

    On a GPU, tensors and objects that have `.to` move, and all else stays as it is. Building a
    loader creates no CUDA context.

    Parameters
    ----------
    device : DeviceLike, optional
        By default, `get_device()` as it is now. `"cuda"` is PyTorch's current device at each
        `iter()`, and `"auto"` is that too if no device is in scope and PyTorch has a GPU.

    Raises
    ------
    DeviceUnavailableError
        If PyTorch cannot use the GPU.

    Examples
    --------
    >>> [batch.tolist() for batch in DataLoader(range(5), batch_size=2)]
    [[0, 1], [2, 3], [4]]
    """

    __module__ = "devicestack.torch"

    device: Device | str
    """Where batches arrive: a `Device`, or "cuda" for PyTorch's current one."""

    @explaining(FOR_DATALOADER)
    def __init__(
        self,
        dataset: Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: DeviceLike = None,
    ) -> None:
        if device is not None or "device" not in vars(self):  # a subclass may have set it already
            self.device = _checked(device)
        super().__init__(
            dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=num_workers,
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            drop_last=drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )

    def __iter__(self) -> _BaseDataLoaderIter:
        device = self._device_now()
        if device is DummyDevice:
            if getattr(kept := getattr(self, "_iterator", None), "for_gpu", False):
                kept._shutdown_workers()  # type: ignore[union-attr]
                self._iterator = None  # those workers' batches lie in pinned memory
            return super().__iter__()
        # PyTorch's pinning thread creates a context on the GPU that is current as it starts.
        with torch.cuda.device(device.id) if self.pin_memory else contextlib.nullcontext():
            batches = super().__iter__()
        return GpuIterator(batches, device, self.num_workers > 0)  # type: ignore[return-value]

    def _get_iterator(self) -> _BaseDataLoaderIter:
        context = self.multiprocessing_context or multiprocessing
        will_fork = self.num_workers and context.get_start_method() == "fork"
        with forks.paused() if will_fork else contextlib.nullcontext():
            return self._new_iterator()

    def _new_iterator(self) -> _BaseDataLoaderIter:
        device, loader = self._device_now(), self
        if device is not DummyDevice and _backends.active.virtual:  # nothing there can pin memory
            loader = Arguments(self, pin_memory=False)  # type: ignore[assignment]
        if not (self.num_workers and _private_api.IS_KNOWN):
            return torch.utils.data.DataLoader._get_iterator(loader)
        self.check_worker_number_rationality()
        return WorkersIterator(loader, device)

    def _device_now(self) -> Device:
        device = _checked(self.device)
        return device if isinstance(device, Device) else from_id(torch.cuda.current_device())


def _checked(specifier: Any) -> Device | str:
    """A device that PyTorch can use, or "cuda". PyTorch counts the GPUs, with no context."""
    if is_auto(specifier):
        specifier = choice.chosen() or ("cuda" if torch.cuda.device_count() else DummyDevice)
    try:
        is_open = choice.interpret(specifier) is choice.nearest_gpu
    except TypeError as error:
        raise TypeError(f"device: {error}") from None
    device = from_id(0) if is_open else choice.as_device(specifier)
    KIND.check(device)
    if _backends.active.virtual:
        choice.existing(device)
    return "cuda" if is_open else device
