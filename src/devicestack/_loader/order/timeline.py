"""Which epoch a loader's next pass takes, and which place its saved state names."""

from __future__ import annotations

from .state import Progress


class Timeline:
    """Passes may overlap, as when a program peeks at a batch in mid-epoch."""

    def __init__(self) -> None:
        self.upcoming: Progress | None = Progress(0, 0)  # None means the epoch after `newest`
        self.newest: Progress | None = None  # of the pass that began last
        self.current = self.upcoming  # what was last chosen, begun or delivered from
        self.restored = False  # whether `upcoming` comes from a saved state
        # A new loader's first pass leaves a source or a sampler at the epoch that it finds there.
        self.passes_epoch_on = False

    def next_place(self) -> Progress:
        if self.upcoming is not None:
            return self.upcoming
        assert self.newest is not None
        return Progress(self.newest.epoch + 1, 0)

    def choose(self, place: Progress, restored: bool) -> None:
        self.upcoming = self.current = place
        self.restored = restored
        # A restored epoch 0 was a first pass too, and must get the same order again.
        self.passes_epoch_on |= not restored or place.epoch > 0

    def begin(self, place: Progress) -> None:
        self.upcoming, self.newest, self.current = None, place, place
        self.restored, self.passes_epoch_on = False, True

    def deliver_from(self, place: Progress) -> None:
        self.current = place
