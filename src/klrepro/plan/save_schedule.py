"""When to save a checkpoint. Training waits for a save, and one of a 7B model can take longer than an epoch."""

from dataclasses import dataclass
from itertools import pairwise


@dataclass(frozen=True)
class SaveSchedule:
    steps: int
    every: int
    """Only every so many steps can a save be due."""
    max_share: float
    """Of the run's time."""

    @property
    def midway(self) -> int:
        """The last step in the run's first half at which a save can be due, or else the first at all."""
        return max(1, self.steps // 2 // self.every) * self.every

    def is_due(self, step: int, cost: float | None, spent: float, worked: float) -> bool:
        """In seconds: what a save costs, if that is known; what the saves so far took; what everything else took."""
        if step == self.steps:  # the export is made from it, whatever it costs
            return True
        if step % self.every:
            return False
        if step == self.midway:  # or on a slow disk a fault would lose the whole run, and a rollback go to step 0
            return True
        if cost is None or self.max_share == 1:
            return True
        allowed = self.max_share / (1 - self.max_share) * worked
        leaves_enough_for_the_last = spent + 2 * cost <= allowed * self.steps / step
        return spent + cost <= allowed and leaves_enough_for_the_last

    def foreseen(self, cost: float, step_seconds: float) -> list[int]:
        """The steps that would save, at an even pace."""
        saved: list[int] = []
        for step in range(1, self.steps + 1):
            if self.is_due(step, cost, cost * len(saved), step * step_seconds):
                saved.append(step)
        return saved

    def most_unsaved_steps(self, cost: float, step_seconds: float) -> int:
        return max(later - earlier for earlier, later in pairwise([0, *self.foreseen(cost, step_seconds)]))
