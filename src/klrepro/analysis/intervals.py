"""The uncertainty of an accuracy."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np
from scipy import stats
from statsmodels.stats.proportion import proportion_confint


def accuracy_interval(accuracies: Sequence[float], problems: int, confidence: float) -> tuple[float, float]:
    """An interval for the mean of seeds that answered the same problems.

    More seeds do not make more problems, so the Wilson interval counts each problem once. The seeds' own t interval
    is added in quadrature. With one seed that part is unknown, and the interval covers the problems alone.
    """
    mean, seeds = fmean(accuracies), len(accuracies)
    low, high = proportion_confint(mean * problems, problems, alpha=1 - confidence, method="wilson")
    across_seeds = stats.t.ppf((1 + confidence) / 2, seeds - 1) * stats.sem(accuracies) if seeds > 1 else 0.0
    below, above = np.hypot(mean - low, across_seeds), np.hypot(high - mean, across_seeds)
    return max(0.0, float(mean - below)), min(1.0, float(mean + above))
