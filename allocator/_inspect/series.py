"""A curve of allocated and reserved bytes."""

from bisect import bisect_right


class Series:
    """Allocated and reserved bytes at each step where either changed."""

    def __init__(self) -> None:
        self.steps = [0]
        self.allocated = [0]
        self.reserved = [0]

    def change(self, step: int, allocated: int, reserved: int) -> None:
        """Add to both figures at `step`, which is the latest so far."""
        if step == self.steps[-1]:
            self.allocated[-1] += allocated
            self.reserved[-1] += reserved
        else:
            self.steps.append(step)
            self.allocated.append(self.allocated[-1] + allocated)
            self.reserved.append(self.reserved[-1] + reserved)

    def reserved_at(self, step: int) -> int:
        return self.reserved[bisect_right(self.steps, step) - 1]

    def peak_step(self, since_reset: int | None = None) -> int:
        """The first step at which the most bytes were allocated.

        `since_reset` is the peak since the last reset. If that is lower, return the last step that
        reached it, which cannot be from before the reset.
        """
        most = max(self.allocated)
        if since_reset is not None and since_reset < most and since_reset in self.allocated:
            return self.steps[-1 - self.allocated[::-1].index(since_reset)]
        return self.steps[self.allocated.index(most)]
