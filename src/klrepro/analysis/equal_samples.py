"""Each arm against the first, where both have drawn exactly the same number of training samples."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from klrepro.analysis.comparisons import ArmScores, Comparison, compare_pairs
from klrepro.analysis.results import RunResult
from klrepro.protocol.rules import Protocol
from klrepro.record.history import REWARD, SAMPLES, Line
from klrepro.record.scores import Scored


@dataclass(frozen=True)
class TrainingReward:
    """Of the step that follows a given number of samples, and so shows what they taught. It is a mean over seeds."""

    reward: float
    epoch: int
    """From 2 on, the step's problems have been met before."""


@dataclass(frozen=True)
class EqualSamples:
    arm: str
    against: str
    tested_at: int | None
    """The most samples at which every run of both arms was evaluated. None if there is no such number."""
    comparisons: list[Comparison]
    """Of the test scores there."""
    trained_at: int | None
    """Likewise, for the start of a further training step."""
    training: TrainingReward | None
    training_against: TrainingReward | None


def compare_at_equal_samples(arms: Mapping[str, Sequence[RunResult]], protocol: Protocol) -> list[EqualSamples]:
    if len(arms) < 2:
        return []
    first, *others = arms
    tested_at = {arm: _most_in_common(map(_tests_by_samples, [*arms[first], *arms[arm]])) for arm in others}
    pairs = [
        (_scores_at(samples, first, arms[first]), _scores_at(samples, arm, arms[arm]))
        for arm, samples in tested_at.items()
        if samples
    ]
    comparisons, found = compare_pairs(pairs, protocol), []
    for arm in others:
        trained_at = _most_in_common(map(_next_steps_by_samples, [*arms[first], *arms[arm]]))
        found.append(
            EqualSamples(
                arm=arm,
                against=first,
                tested_at=tested_at[arm],
                comparisons=[each for each in comparisons if each.b == arm],
                trained_at=trained_at,
                training=_reward_at(trained_at, arms[arm]) if trained_at else None,
                training_against=_reward_at(trained_at, arms[first]) if trained_at else None,
            )
        )
    return found


def _steps_by_samples(run: RunResult) -> dict[int, int]:
    """The samples of abandoned steps count, as they do in a run's cost."""
    steps, drawn = {}, 0
    for line in run.lines:
        drawn += round(line.get(SAMPLES, 0))
        if drawn and not line.get("abandoned"):
            steps[drawn] = line["step"]
    return steps


def _next_steps_by_samples(run: RunResult) -> dict[int, Line]:
    steps = {line["step"]: line for line in run.steps}
    return {samples: steps[step + 1] for samples, step in _steps_by_samples(run).items() if step + 1 in steps}


def _tests_by_samples(run: RunResult) -> dict[int, Scored]:
    tests = run.test_by_step
    return {samples: tests[step] for samples, step in _steps_by_samples(run).items() if step in tests}


def _most_in_common(counts_of_runs: Iterable[Iterable[int]]) -> int | None:
    return max(set.intersection(*map(set, counts_of_runs)), default=None)


def _scores_at(samples: int, arm: str, runs: Sequence[RunResult]) -> ArmScores:
    return ArmScores(arm, {run.manifest.seed: _tests_by_samples(run)[samples] for run in runs})


def _reward_at(samples: int, runs: Sequence[RunResult]) -> TrainingReward | None:
    lines = [_next_steps_by_samples(run)[samples] for run in runs]
    if not all(isinstance(line.get(REWARD), int | float) for line in lines):
        return None
    steps_per_epoch = max(1, runs[0].manifest.steps // runs[0].manifest.epochs)
    return TrainingReward(fmean(line[REWARD] for line in lines), epoch=(lines[0]["step"] - 1) // steps_per_epoch + 1)
