"""A line for each step, read from the record as it grows."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

from klrepro.recipe.plan import Run, epoch_of
from klrepro.record.store import EVENTS, METRICS, RunRecord
from klrepro.terminal import duration


class Progress:
    def __init__(self, label: str, run: Run, record: RunRecord) -> None:
        self._label, self._run, self._record = label, run, record
        self._next_step = 0

    def new_lines(self) -> Iterator[str]:
        # Metrics first: a step's evaluation is recorded before its metrics are.
        steps = self._record.read_lines(METRICS)
        evaluations = [line for line in self._record.read_lines(EVENTS) if line["event"] == "evaluation"]
        while evaluations and self._next_step <= len(steps):
            yield self._line(steps[: self._next_step], evaluations)
            self._next_step += 1

    def _line(self, steps: list[dict[str, Any]], evaluations: list[dict[str, Any]]) -> str:
        run, step = self._run, len(steps)
        latest = [evaluation for evaluation in evaluations if evaluation["step"] <= step][-1]
        parts = [
            self._label,
            f"epoch {epoch_of(step, run.steps_per_epoch)}/{run.epochs}",
            f"step {step:{len(str(run.steps))}}/{run.steps}",
            f"dev {latest['strict']['dev']:6.1%}",
            f"test {latest['strict']['test']:6.1%}",
        ]
        if steps:
            parts += [
                f"KL {float(steps[-1]['actor/reward_kl_penalty']):.4f}",
                f"{duration(self._seconds_left(steps, latest['epoch']))} left",
            ]
        return "  ".join(parts)

    def _seconds_left(self, steps: list[dict[str, Any]], epochs_done: int) -> float:
        a_step = fmean(line["timing_s/step"] for line in steps)
        an_evaluation = fmean([line["timing_s/testing"] for line in steps if "timing_s/testing" in line] or [0])
        return a_step * (self._run.steps - len(steps)) + an_evaluation * (self._run.epochs - epochs_done)
