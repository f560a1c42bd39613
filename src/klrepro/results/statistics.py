"""Intervals, tests and power. docs/method.md says where each is used."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

import numpy as np
from scipy import optimize, stats
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.proportion import proportion_confint

_MAX_SEEDS = 300

Interval = tuple[float, float]


@dataclass(frozen=True)
class CrossedMean:
    """The mean of values that several seeds have on the same problems, with its uncertainty.

    Seeds and problems are both samples, so this is a two-way analysis of variance with random effects. The noise of
    single answers shrinks with more seeds, and the part that belongs to the problems does not.
    """

    mean: float
    standard_error: float
    freedom: float
    """Satterthwaite's degrees of freedom."""

    @classmethod
    def of(cls, differences: np.ndarray, confidence: float) -> "CrossedMean":
        """`differences` has a row for each of two or more seeds, and a column for each problem."""
        seeds, problems = differences.shape
        mean = float(differences.mean())
        by_seed = differences.mean(axis=1)
        by_problem = differences.mean(axis=0)

        seed_variance = by_seed.var(ddof=1) / seeds
        problem_variance = 0.0
        if problems > 1:
            residuals = differences - by_seed[:, None] - by_problem + mean
            noise = (residuals**2).sum() / ((seeds - 1) * (problems - 1)) / seeds  # seed_variance holds it already
            problem_variance = max(0.0, by_problem.var(ddof=1) - noise) / problems
        variance = seed_variance + problem_variance

        freedom = float(max(1, problems - 1))
        if variance > 1e-20:
            freedom = variance**2 / (seed_variance**2 / (seeds - 1) + problem_variance**2 / freedom)

        # Where hardly an answer differs the variance is near 0, yet other problems might have differed.
        _, least_margin = paired_interval(0, 0, problems, confidence)
        standard_error = max(math.sqrt(variance), least_margin / _critical_t(freedom, confidence))
        return cls(mean, standard_error, float(freedom))

    def interval(self, confidence: float) -> Interval:
        margin = _critical_t(self.freedom, confidence) * self.standard_error
        return max(-1.0, self.mean - margin), min(1.0, self.mean + margin)

    @property
    def p(self) -> float:
        """The two-sided p value against a mean of 0."""
        return float(2 * stats.t.sf(abs(self.mean) / self.standard_error, self.freedom))

    def smallest_detectable(self, confidence: float, power: float) -> float:
        return _shift_for_power(self.freedom, confidence, power) * self.standard_error


def wilson_interval(count: float, total: int, confidence: float) -> Interval:
    low, high = proportion_confint(count, total, alpha=1 - confidence, method="wilson")
    return float(low), float(high)


def mean_interval(values: Sequence[float], confidence: float) -> Interval | None:
    """Gives Student's t interval, or None for fewer than two values."""
    if len(values) < 2:
        return None
    margin = _t_margin(values, confidence)
    return fmean(values) - margin, fmean(values) + margin


def accuracy_interval(accuracies: Sequence[float], problems: int, confidence: float) -> Interval:
    """Gives the interval for the mean of seeds that answered the same problems. More seeds make no more problems."""
    over_problems = wilson_interval(fmean(accuracies) * problems, problems, confidence)
    low, high = _widened_for_seeds(over_problems, accuracies, confidence)
    return max(0.0, low), min(1.0, high)


def gain_interval(fixed: Sequence[int], broken: Sequence[int], problems: int, confidence: float) -> Interval:
    """Gives the interval for a mean gain from each seed's counts alone, as report versions 1 and 2 have it.

    That of `CrossedMean` is narrower.
    """
    gains = [(up - down) / problems for up, down in zip(fixed, broken, strict=True)]
    over_problems = paired_interval(fmean(fixed), fmean(broken), problems, confidence)
    low, high = _widened_for_seeds(over_problems, gains, confidence)
    return max(-1.0, low), min(1.0, high)


def paired_interval(fixed: float, broken: float, problems: int, confidence: float) -> Interval:
    """Gives Tango's (1998) score interval for (fixed - broken) / problems. SciPy and statsmodels have no paired one."""
    z = stats.norm.ppf((1 + confidence) / 2)
    return -_tango_upper_end(broken, fixed, problems, z), _tango_upper_end(fixed, broken, problems, z)


def risk_ratio_interval(count: int, total: int, base_count: int, base_total: int, confidence: float) -> Interval:
    """Gives Koopman's (1984) score interval. Without an event in the base arm it has no upper end.

    The test is inverted here, since statsmodels' closed form goes wrong when all of an arm's runs are events.
    """
    critical = stats.chi2.ppf(confidence, 1)
    low = _koopman_lower_end(count, total, base_count, base_total, critical)
    if not base_count:
        return low, math.inf
    return low, 1 / _koopman_lower_end(base_count, base_total, count, total, critical)


def mcnemar_p(fixed: int, broken: int) -> float:
    """Gives the p value of McNemar's exact, two-sided test."""
    return float(mcnemar([[0, fixed], [broken, 0]], exact=True).pvalue)


def smallest_detectable(differences: Sequence[float], confidence: float, power: float) -> float:
    """Gives the true mean difference that a two-sided paired t test finds with this power, at the spread seen."""
    return _shift_for_power(len(differences) - 1, confidence, power) * stdev(differences) / math.sqrt(len(differences))


def seeds_to_tell_apart(low_rate: float, high_rate: float, confidence: float, power: float) -> int | None:
    """Gives the seeds an arm that a one-sided Fisher test needs, by summing over every outcome. None is over 300."""
    for seeds in range(2, _MAX_SEEDS + 1):
        counts = np.arange(seeds + 1)
        chance = np.outer(stats.binom.pmf(counts, seeds, low_rate), stats.binom.pmf(counts, seeds, high_rate))
        low, high = np.nonzero(chance > 1e-9)
        p = stats.hypergeom.sf(high - 1, 2 * seeds, low + high, seeds)
        if chance[low, high][p <= 1 - confidence].sum() >= power:
            return seeds
    return None


def _tango_upper_end(up: float, down: float, problems: int, z: float) -> float:
    if up >= problems:
        return 1.0

    def excess(difference: float) -> float:
        linear = -up - down + (2 * problems - up + down) * difference
        root = math.sqrt(max(0, linear**2 + 8 * problems * down * difference * (1 - difference)))
        variance = problems * ((root - linear) / (2 * problems) + difference * (1 - difference))
        return problems * difference - (up - down) - z * math.sqrt(max(0, variance))

    # The search starts just above the estimate, which is a root itself when no pair is discordant.
    start = (up - down) / problems + 1e-12
    return float(optimize.brentq(excess, start, 1))


def _koopman_lower_end(count: int, total: int, base_count: int, base_total: int, critical: float) -> float:
    if not count:
        return 0.0

    def excess(ratio: float) -> float:
        linear = ratio * (total + base_count) + count + base_total
        root = math.sqrt(max(0, linear**2 - 4 * ratio * (total + base_total) * (count + base_count)))
        base_rate = 2 * (count + base_count) / (linear + root)  # the likeliest one, given the ratio
        chi_squared = _pearson_term(count, total, ratio * base_rate) + _pearson_term(base_count, base_total, base_rate)
        return chi_squared - critical

    estimate = count * base_total / (total * base_count) if base_count else 1e9
    return float(optimize.brentq(excess, 1e-9, estimate))


def _pearson_term(count: int, total: int, rate: float) -> float:
    if rate >= 1 - 1e-12:
        return 0.0
    return (count - total * rate) ** 2 / (total * rate * (1 - rate))


def _widened_for_seeds(over_problems: Interval, by_seed: Sequence[float], confidence: float) -> Interval:
    """Adds the seeds' t interval in quadrature. With one seed that part is unknown, and only problems are covered."""
    low, high = over_problems
    mean = fmean(by_seed)
    margin = _t_margin(by_seed, confidence) if len(by_seed) > 1 else 0.0
    return mean - math.hypot(mean - low, margin), mean + math.hypot(high - mean, margin)


def _shift_for_power(freedom: float, confidence: float, power: float) -> float:
    """Gives the true mean, in standard errors, that a two-sided t test finds with this power."""
    critical = _critical_t(freedom, confidence)
    return float(optimize.brentq(lambda shift: stats.nct.sf(critical, freedom, shift) - power, 0, 2 * critical + 5))


def _t_margin(values: Sequence[float], confidence: float) -> float:
    return float(_critical_t(len(values) - 1, confidence) * np.std(values, ddof=1) / math.sqrt(len(values)))


def _critical_t(freedom: float, confidence: float) -> float:
    return float(stats.t.ppf((1 + confidence) / 2, freedom))
