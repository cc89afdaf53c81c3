"""Tell whoever gives one loader an argument of the other what to write."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

Init = TypeVar("Init", bound=Callable[..., None])

_USE_DATALOADER = "Use devicestack.torch.DataLoader, which takes all of PyTorch's arguments."
FOR_DEVICELOADER = {
    "dataset": "Pass it first, as the source.",
    "num_workers": "Write workers=, and add processes=True for worker processes.",
    "collate_fn": "Write collate=.",
    "prefetch_factor": "Write prefetch=.",
    "multiprocessing_context": "Write processes= with the start method's name.",
    "generator": "Write seed= with an integer.",
    "pin_memory": "Leave it out: batches for a GPU are always pinned.",
    **dict.fromkeys(
        ("worker_init_fn", "persistent_workers", "pin_memory_device", "in_order"), _USE_DATALOADER
    ),
}
FOR_DATALOADER = {
    "source": "Write dataset=.",
    "workers": "Write num_workers=.",
    "collate": "Write collate_fn=.",
    "prefetch": "Write prefetch_factor=.",
    "processes": "Write num_workers=, and multiprocessing_context= to name a start method.",
    "seed": "Write generator=torch.Generator().manual_seed(seed).",
    "shard": "Write sampler=torch.utils.data.DistributedSampler(dataset).",
    "transform": "Apply it in the dataset, or in collate_fn=.",
    "arrays": "Leave it out: the default collate gives tensors.",
    **dict.fromkeys(
        "devices uneven shuffle_buffer convert thread_safe isolate_random on_error".split(),
        "Use devicestack.DeviceLoader, which has it.",
    ),
}


def explaining(fixes: dict[str, str]) -> Callable[[Init], Init]:
    """Decorate a loader's `__init__`. Its signature stays exact, so type checkers catch typos."""

    def decorate(init: Any) -> Any:
        loader = init.__qualname__.partition(".")[0]

        @functools.wraps(init)
        def checked(self: Any, /, *args: Any, **kwargs: Any) -> None:
            if wrong := [name for name in kwargs if name in fixes]:
                problems = (f"{loader} has no argument {name!r}. {fixes[name]}" for name in wrong)
                raise TypeError(" ".join(problems))
            init(self, *args, **kwargs)

        return checked

    return decorate
