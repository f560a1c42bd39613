"""When a run answers the dev and test problems."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EvaluationSchedule:
    steps: int
    steps_per_epoch: int
    every: int | None
    """Steps between the evaluations that fall within an epoch."""

    def ends_an_epoch(self, step: int) -> bool:
        """Step 0 does, and so does the last step of a run that is cut short."""
        return step in (0, self.steps) or step % self.steps_per_epoch == 0

    def is_due(self, step: int) -> bool:
        return self.ends_an_epoch(step) or (self.every is not None and step % self.every == 0)

    def count_after(self, step: int) -> int:
        return sum(map(self.is_due, range(step + 1, self.steps + 1)))
