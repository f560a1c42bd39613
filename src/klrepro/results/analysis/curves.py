"""An arm's test accuracy at every evaluation, with those that eval_every adds within an epoch."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from klrepro.record.events import EpochEvaluationEvent
from klrepro.record.scores import Scored
from klrepro.results.analysis.runs import RunResult
from klrepro.results.analysis.training import cost_up_to
from klrepro.results.statistics import Interval, accuracy_interval


@dataclass(frozen=True)
class CurvePoint:
    """The means over an arm's seeds at one evaluation."""

    epoch: float
    """It has a fraction within an epoch."""
    steps: float
    samples: float
    device_hours: float
    strict: float
    strict_interval: Interval
    lenient: float
    lenient_interval: Interval


def curve_of(runs: Sequence[RunResult], confidence: float) -> list[CurvePoint]:
    """As in the tables, a stopped run stays at its last evaluated epoch."""
    points = []
    for epoch in range(runs[0].manifest.epochs + 1):
        steps = [_step_of_epoch(run, epoch) for run in runs]
        points.append(_point(runs, steps, epoch, confidence))
    for step in {evaluation.step for run in runs for evaluation in run.mid_epoch}:
        steps = [min(step, _step_of_epoch(run, run.manifest.epochs)) for run in runs]
        is_shared = all(own in run.test_by_step for run, own in zip(runs, steps, strict=True))
        if is_shared and step in steps:
            points.append(_point(runs, steps, step / runs[0].steps_per_epoch, confidence))
    return sorted(points, key=lambda point: point.epoch)


def scores_by_epoch(run: RunResult, split: str) -> dict[float, Scored]:
    """Gives every evaluation of one run, in order. One within an epoch has a fraction."""
    scores: dict[float, Scored] = dict(enumerate(run.by_epoch(split)))
    for evaluation in run.mid_epoch:
        scores[evaluation.step / run.steps_per_epoch] = getattr(evaluation, split)
    return {epoch: scores[epoch] for epoch in sorted(scores)}


def _step_of_epoch(run: RunResult, epoch: int) -> int:
    evaluations = run.history.of(EpochEvaluationEvent)
    return evaluations[min(epoch, len(evaluations) - 1)].step


def _point(runs: Sequence[RunResult], steps: Sequence[int], epoch: float, confidence: float) -> CurvePoint:
    """`steps` has the step of each run's evaluation."""
    by_seed = [run.test_by_step[step] for run, step in zip(runs, steps, strict=True)]
    costs = [cost_up_to(step, run.all_steps, run.manifest) for run, step in zip(runs, steps, strict=True)]
    strict = [scored.share("strict") for scored in by_seed]
    lenient = [scored.share("lenient") for scored in by_seed]
    problems = len(by_seed[0].strict)
    return CurvePoint(
        epoch=epoch,
        steps=fmean(steps),
        samples=fmean(cost.samples for cost in costs),
        device_hours=fmean(cost.device_hours for cost in costs),
        strict=fmean(strict),
        strict_interval=accuracy_interval(strict, problems, confidence),
        lenient=fmean(lenient),
        lenient_interval=accuracy_interval(lenient, problems, confidence),
    )
