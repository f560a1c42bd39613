"""Arm against arm: final test scores, paired by seed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from statistics import fmean

from scipy import stats
from statsmodels.stats.multitest import multipletests

from klrepro.analysis.results import RunResult
from klrepro.protocol.intervals import Interval, mean_interval
from klrepro.protocol.power import smallest_detectable
from klrepro.protocol.rules import Protocol
from klrepro.record.scores import SCORES, Score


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


def compare_arms(arms: Mapping[str, Sequence[RunResult]], protocol: Protocol) -> list[Comparison]:
    """Every pair that shares a seed. Holm's correction is over the pairs, for each score."""
    comparisons = []
    for score in SCORES:
        family = [found for a, b in combinations(arms.values(), 2) if (found := _compare(a, b, score, protocol))]
        # A pair without a test stays in the family, so that it cannot make the others' correction milder.
        corrected = multipletests([1 if each.p is None else each.p for each in family] or [1], method="holm")[1]
        # Holm's strictest level, which a difference must meet if it is the only true one.
        rules = (1 - (1 - protocol.confidence) / max(1, len(family)), protocol.power)
        comparisons += [
            each
            if each.p is None
            else replace(each, p_holm=float(p), smallest_detectable=smallest_detectable(each.differences, *rules))
            for each, p in zip(family, corrected, strict=False)
        ]
    return comparisons


def _compare(a: Sequence[RunResult], b: Sequence[RunResult], score: Score, protocol: Protocol) -> Comparison | None:
    first, second = ({run.manifest.seed: run.test[-1].share(score) for run in runs} for runs in (a, b))
    return compare_seeds(a[0].arm, b[0].arm, score, first, second, protocol) if first.keys() & second.keys() else None


def compare_seeds(
    a: str, b: str, score: Score, first: Mapping[int, float], second: Mapping[int, float], protocol: Protocol
) -> Comparison:
    """`first` and `second` are the arms' scores by seed, and share at least one."""
    seeds = sorted(first.keys() & second.keys())
    differences = [second[seed] - first[seed] for seed in seeds]
    found = Comparison(a, b, score, seeds, differences, fmean(differences))
    if len(seeds) == 1:
        return replace(found, note="One seed gives no interval between arms.")
    if max(differences) - min(differences) < 1e-12:
        return replace(found, note="Every seed gave the same difference, so its spread is unknown.")
    return replace(
        found,
        interval=mean_interval(differences, protocol.confidence),
        p=float(stats.ttest_1samp(differences, 0).pvalue),
    )
