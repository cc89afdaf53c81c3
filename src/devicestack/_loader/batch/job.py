"""The job of loading one batch, which a worker does and a consumer waits for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..latch import Latch
from ..order.progress import Bookmark

if TYPE_CHECKING:
    from ..delivery.pinning import DeviceShare


@dataclass(slots=True, eq=False)
class BatchJob(Latch):
    """When it is set, it has `shares`, an `error`, or neither: the end."""

    number: int
    samples: Any = None
    checksum: int | None = None  # of a sampler's indices so far
    items: Any = None  # an iterable's, once they are read
    bookmark: Bookmark | None = None
    shares: list[DeviceShare] | None = None  # empty if every sample was skipped
    failures: tuple[tuple[int, Any, Any], ...] = ()  # the row, the sample and its error
    error: BaseException | None = None
    given_up_after: float | None = None  # the time-out, if its consumer has stopped waiting
    reading: float = 0.0
    transforming: float = 0.0
    collating: float = 0.0
    cpu: float = 0.0

    def fail(self, error: BaseException) -> None:
        self.error = error
        self.set()
