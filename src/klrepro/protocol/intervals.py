"""Intervals and tests. docs/statistics.md says why each was chosen."""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np
from scipy import optimize, stats
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.proportion import proportion_confint

Interval = tuple[float, float]


def wilson_interval(count: float, total: int, confidence: float) -> Interval:
    low, high = proportion_confint(count, total, alpha=1 - confidence, method="wilson")
    return float(low), float(high)


def mean_interval(values: Sequence[float], confidence: float) -> Interval | None:
    """Student's t. One value gives none."""
    if len(values) < 2:
        return None
    margin = _t_margin(values, confidence)
    return fmean(values) - margin, fmean(values) + margin


def accuracy_interval(accuracies: Sequence[float], problems: int, confidence: float) -> Interval:
    """For the mean of seeds that answered the same problems. More seeds do not make more problems."""
    over_problems = wilson_interval(fmean(accuracies) * problems, problems, confidence)
    low, high = _add_seeds(over_problems, accuracies, confidence)
    return max(0.0, low), min(1.0, high)


def gain_interval(fixed: Sequence[int], broken: Sequence[int], problems: int, confidence: float) -> Interval:
    """For a mean gain, from each seed's counts alone. Report versions 1 and 2 used it; crossed.py is narrower."""
    gains = [(up - down) / problems for up, down in zip(fixed, broken, strict=True)]
    low, high = _add_seeds(paired_interval(fmean(fixed), fmean(broken), problems, confidence), gains, confidence)
    return max(-1.0, low), min(1.0, high)


def paired_interval(fixed: float, broken: float, problems: int, confidence: float) -> Interval:
    """Tango's (1998) score interval for (fixed - broken) / problems. SciPy and statsmodels have no paired one."""
    z = stats.norm.ppf((1 + confidence) / 2)

    def upper_end(up: float, down: float) -> float:
        def beyond(difference: float) -> float:
            linear = -up - down + (2 * problems - up + down) * difference
            root = math.sqrt(max(0, linear**2 + 8 * problems * down * difference * (1 - difference)))
            variance = problems * ((root - linear) / (2 * problems) + difference * (1 - difference))
            return problems * difference - (up - down) - z * math.sqrt(max(0, variance))

        # Just above the estimate, which is a root itself when no pair is discordant.
        start = (up - down) / problems + 1e-12
        return float(optimize.brentq(beyond, start, 1)) if up < problems else 1.0

    return -upper_end(broken, fixed), upper_end(fixed, broken)


def mcnemar_p(fixed: int, broken: int) -> float:
    """Exact and two-sided."""
    return float(mcnemar([[0, fixed], [broken, 0]], exact=True).pvalue)


def risk_ratio_interval(count: int, total: int, base_count: int, base_total: int, confidence: float) -> Interval:
    """Koopman's (1984) score interval. Without an event in the base arm it has no upper end.

    The test is inverted here, since statsmodels' closed form goes wrong when all of an arm's runs are events.
    """
    critical = stats.chi2.ppf(confidence, 1)

    def lower_end(x: int, n: int, base_x: int, base_n: int) -> float:
        def beyond(ratio: float) -> float:
            linear = ratio * (n + base_x) + x + base_n
            root = math.sqrt(max(0, linear**2 - 4 * ratio * (n + base_n) * (x + base_x)))
            base_rate = 2 * (x + base_x) / (linear + root)  # the likeliest one, given the ratio
            arms = ((x, n, ratio * base_rate), (base_x, base_n, base_rate))
            return sum((k - m * p) ** 2 / (m * p * (1 - p)) for k, m, p in arms if p < 1 - 1e-12) - critical

        return float(optimize.brentq(beyond, 1e-9, x * base_n / (n * base_x) if base_x else 1e9)) if x else 0.0

    high = 1 / lower_end(base_count, base_total, count, total) if base_count else math.inf
    return lower_end(count, total, base_count, base_total), high


def _t_margin(values: Sequence[float], confidence: float) -> float:
    return float(stats.t.ppf((1 + confidence) / 2, len(values) - 1) * np.std(values, ddof=1) / math.sqrt(len(values)))


def _add_seeds(over_problems: Interval, by_seed: Sequence[float], confidence: float) -> Interval:
    """Adds the seeds' t interval in quadrature. With one seed that part is unknown, and only problems are covered."""
    mean, margin = fmean(by_seed), _t_margin(by_seed, confidence) if len(by_seed) > 1 else 0.0
    return mean - math.hypot(mean - over_problems[0], margin), mean + math.hypot(over_problems[1] - mean, margin)
