"""Arm against arm: test scores, paired by seed and by problem."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from statistics import fmean

import numpy as np
from scipy import stats
from statsmodels.stats.multitest import multipletests

from klrepro.analysis.results import RunResult
from klrepro.protocol.crossed import CrossedMean
from klrepro.protocol.intervals import Interval, mean_interval
from klrepro.protocol.rules import Protocol
from klrepro.record.scores import SCORES, Score, Scored

_ONE_SEED = "One seed gives no interval between arms."


@dataclass(frozen=True)
class Comparison:
    """b minus a."""

    a: str
    b: str
    score: Score
    seeds: list[int]
    differences: list[float]
    difference: float
    interval: Interval | None = None
    p: float | None = None
    p_holm: float | None = None
    smallest_detectable: float | None = None
    note: str | None = None
    """Why there is no interval."""


@dataclass(frozen=True)
class ArmScores:
    """One evaluation of each of an arm's runs."""

    arm: str
    by_seed: Mapping[int, Scored]

    @classmethod
    def at_the_end(cls, arm: str, runs: Iterable[RunResult]) -> "ArmScores":
        return cls(arm, {run.manifest.seed: run.test[-1] for run in runs})


def compare_arms(arms: Mapping[str, Sequence[RunResult]], protocol: Protocol) -> list[Comparison]:
    """Final scores, for every pair that shares a seed."""
    finals = [ArmScores.at_the_end(arm, runs) for arm, runs in arms.items()]
    return compare_pairs(list(combinations(finals, 2)), protocol)


def compare_pairs(pairs: Sequence[tuple[ArmScores, ArmScores]], protocol: Protocol) -> list[Comparison]:
    """Holm's correction is over the pairs, for each score. A pair without a shared seed is left out."""
    pairs = [(a, b) for a, b in pairs if a.by_seed.keys() & b.by_seed.keys()]
    return [
        each for score in SCORES for each in with_holm([_compare(a, b, score, protocol, len(pairs)) for a, b in pairs])
    ]


def with_holm(family: Sequence[Comparison]) -> list[Comparison]:
    """A pair without a test stays in the family, so that it cannot make the others' correction milder."""
    corrected = multipletests([1 if each.p is None else each.p for each in family] or [1], method="holm")[1]
    return [
        each if each.p is None else replace(each, p_holm=float(p)) for each, p in zip(family, corrected, strict=False)
    ]


def strictest_confidence(protocol: Protocol, pairs: int) -> float:
    """Holm's level for a difference that is the only true one."""
    return 1 - (1 - protocol.confidence) / pairs


def _compare(a: ArmScores, b: ArmScores, score: Score, protocol: Protocol, pairs: int) -> Comparison:
    seeds = sorted(a.by_seed.keys() & b.by_seed.keys())
    first, second = (np.array([getattr(arm.by_seed[seed], score) for seed in seeds], dtype=float) for arm in (a, b))
    by_seed = (second.mean(axis=1) - first.mean(axis=1)).tolist()
    found = Comparison(a.arm, b.arm, score, seeds, by_seed, fmean(by_seed))
    if len(seeds) == 1:
        return replace(found, note=_ONE_SEED)
    crossed = CrossedMean.of(second - first, protocol.confidence)
    return replace(
        found,
        interval=crossed.interval(protocol.confidence),
        p=crossed.p,
        smallest_detectable=crossed.smallest_detectable(strictest_confidence(protocol, pairs), protocol.power),
    )


def compare_seeds(
    a: str, b: str, score: Score, first: Mapping[int, float], second: Mapping[int, float], protocol: Protocol
) -> Comparison:
    """A paired t test, for where only the arms' scores by seed are known, as in a log. They share at least one."""
    seeds = sorted(first.keys() & second.keys())
    differences = [second[seed] - first[seed] for seed in seeds]
    found = Comparison(a, b, score, seeds, differences, fmean(differences))
    if len(seeds) == 1:
        return replace(found, note=_ONE_SEED)
    if max(differences) - min(differences) < 1e-12:
        return replace(found, note="Every seed gave the same difference, so its spread is unknown.")
    return replace(
        found,
        interval=mean_interval(differences, protocol.confidence),
        p=float(stats.ttest_1samp(differences, 0).pvalue),
    )
