"""Each arm's accuracy and gain, over its runs that have ended."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from klrepro.record.scores import Score, Scored
from klrepro.results.analysis.runs import RunResult
from klrepro.results.statistics import CrossedMean, Interval, accuracy_interval, mcnemar_p, paired_interval


@dataclass(frozen=True)
class ArmEpoch:
    epoch: int
    strict: float
    strict_interval: Interval
    lenient: float
    lenient_interval: Interval
    format_rate: float
    truncated: float
    samples: float
    device_hours: float


@dataclass(frozen=True)
class Gain:
    """A score after training minus the score before."""

    difference: float
    interval: Interval
    fixed: float
    """The problems that became right, as a mean over seeds."""
    broken: float
    """The problems that became wrong."""
    p: float | None
    """McNemar's exact p, for a single run only. Seeds share their problems, so their counts cannot be pooled."""


@dataclass(frozen=True)
class Gains:
    strict: Gain
    lenient: Gain
    format_part: float
    """The part of the strict gain that is owed to more of the right answers being in format. It may be negative."""


@dataclass(frozen=True)
class ArmResult:
    arm: str
    seeds: list[int]
    epochs: list[ArmEpoch]
    gain: Gains
    end_of_stable_epoch: int | None


def group_by_arm(runs: Sequence[RunResult]) -> dict[str, list[RunResult]]:
    """Groups the runs that have ended. A stopped one counts, or the arms that fail most would look best."""
    arms: dict[str, list[RunResult]] = {}
    for run in runs:
        if run.has_ended:
            arms.setdefault(run.arm, []).append(run)
    return arms


def average_arm(runs: Sequence[RunResult], confidence: float) -> ArmResult:
    stable_ends = [run.training.end_of_stable_epoch for run in runs if run.training.end_of_stable_epoch is not None]
    return ArmResult(
        arm=runs[0].arm,
        seeds=[run.manifest.seed for run in runs],
        epochs=[_average_epoch(runs, epoch, confidence) for epoch in range(runs[0].manifest.epochs + 1)],
        gain=gains(runs, confidence),
        end_of_stable_epoch=stable_ends[0] if stable_ends else None,
    )


def gains(runs: Sequence[RunResult], confidence: float) -> Gains:
    pairs = [(run.test[0], run.test[-1]) for run in runs]
    strict = paired_gain(pairs, "strict", confidence)
    lenient = paired_gain(pairs, "lenient", confidence)
    return Gains(strict, lenient, format_part(pairs))


def format_part(pairs: Sequence[tuple[Scored, Scored]]) -> float:
    """Strict is lenient times the share of right answers that are in format, so its change splits evenly between them.

    Each pair is one seed's scores before and after. Where no answer is right, that share is taken not to have changed.
    """
    shares_in_format = []
    lenient_scores = []
    for by_seed in zip(*pairs, strict=True):
        lenient = fmean(scored.share("lenient") for scored in by_seed)
        if not lenient:
            return 0.0
        shares_in_format.append(fmean(scored.share("strict") for scored in by_seed) / lenient)
        lenient_scores.append(lenient)
    before, after = shares_in_format
    return (after - before) * fmean(lenient_scores)


def paired_gain(pairs: Sequence[tuple[Scored, Scored]], score: Score, confidence: float) -> Gain:
    """Gives the gain in one score, paired by problem. Each pair is one seed's scores before and after."""
    changes = changes_by_problem(pairs, score)
    seeds, problems = changes.shape
    fixed, broken = fixed_and_broken(changes)
    if seeds == 1:
        interval = paired_interval(fixed[0], broken[0], problems, confidence)
        p = mcnemar_p(fixed[0], broken[0])
    else:
        interval = CrossedMean.of(changes, confidence).interval(confidence)
        p = None
    return Gain(
        difference=(fmean(fixed) - fmean(broken)) / problems,
        interval=interval,
        fixed=fmean(fixed),
        broken=fmean(broken),
        p=p,
    )


def changes_by_problem(pairs: Sequence[tuple[Scored, Scored]], score: Score) -> np.ndarray:
    """Gives a row for each seed, with 1 where a problem became right, -1 where it became wrong, and 0 elsewhere."""
    return np.array([getattr(after, score).astype(float) - getattr(before, score) for before, after in pairs])


def fixed_and_broken(changes: np.ndarray) -> tuple[list[int], list[int]]:
    """Counts for each seed the problems that became right, and those that became wrong."""
    return (changes > 0).sum(axis=1).tolist(), (changes < 0).sum(axis=1).tolist()


def _average_epoch(runs: Sequence[RunResult], epoch: int, confidence: float) -> ArmEpoch:
    by_seed = [run.at(epoch) for run in runs]
    costs = [run.training.cost_at(epoch) for run in runs]
    strict = [scored.share("strict") for scored in by_seed]
    lenient = [scored.share("lenient") for scored in by_seed]
    problems = len(by_seed[0].strict)
    return ArmEpoch(
        epoch=epoch,
        strict=fmean(strict),
        strict_interval=accuracy_interval(strict, problems, confidence),
        lenient=fmean(lenient),
        lenient_interval=accuracy_interval(lenient, problems, confidence),
        format_rate=fmean(scored.formatted for scored in by_seed),
        truncated=fmean(scored.truncated for scored in by_seed),
        samples=fmean(cost.samples for cost in costs),
        device_hours=fmean(cost.device_hours for cost in costs),
    )
