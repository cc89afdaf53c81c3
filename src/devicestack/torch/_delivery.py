"""Put each of PyTorch's batches on a GPU, as the user asks for it."""

from __future__ import annotations

from typing import Any, Self

import torch

from .._arrays.move_leaf import move, moves_itself, must_move
from .._core.device import Device
from .._loader.delivery.own_copy import copy_around_arrays
from .._transport import tensors
from .._transport.tensor_copies import TensorCopier
from .._trees import tree as trees
from .._trees.holders import is_holder


class GpuIterator:
    """One epoch on one GPU. Its other attributes are those of PyTorch's iterator."""

    def __init__(self, batches: Any, device: Device, from_workers: bool) -> None:
        self._batches, self._device, self._from_workers = batches, device, from_workers
        # One delivered batch may wait on the GPU, beside the one that is being copied.
        self._copier = TensorCopier(device, most_waiting=1)

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._batches)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_batches"), name)

    def __next__(self) -> Any:
        try:
            batch = next(self._batches)
        except StopIteration:
            self._copier.finish()
            raise
        leaves, shape = trees.flatten(batch, trees.moves_whole)
        plain = [at for at, leaf in enumerate(leaves) if tensors.is_plain(leaf)]
        # Without workers, a source may be a pinned buffer that the dataset is about to refill.
        copies = self._copier.start([leaves[at] for at in plain], self._from_workers)
        copied = dict(zip(plain, self._copier.deliver(copies), strict=True))
        moved = [
            copied[at] if at in copied else self._move(leaf, shape, at)
            for at, leaf in enumerate(leaves)
        ]
        if all(new is old for new, old in zip(moved, leaves, strict=True)):
            return batch
        return trees.rebuild(shape, moved)

    def _move(self, leaf: Any, shape: trees.Shape, at: int) -> Any:
        """Any other leaf moves by its own method, on the current stream, or stays as it is."""
        if isinstance(leaf, torch.Tensor):
            # PyTorch's allocator keeps what it has pinned until the copy has read it.
            return leaf.to(torch.device("cuda", self._device.id), non_blocking=self._from_workers)
        if not (moves_itself(leaf) or is_holder(leaf)):
            return leaf
        if not must_move(leaf, self._device, lambda: trees.path_of(shape, at, "batch")):
            return leaf
        return move(leaf if self._from_workers else copy_around_arrays(leaf), self._device)
