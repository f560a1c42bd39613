"""The mean of a table of differences with a row for each seed and a column for each problem.

Seeds and problems are both samples, so this is a two-way analysis of variance with random effects. The noise of single
answers shrinks with more seeds, and the part that belongs to the problems does not. See docs/statistics.md.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import stats

from klrepro.protocol.intervals import Interval, paired_interval
from klrepro.protocol.power import shift_for_power


@dataclass(frozen=True)
class CrossedMean:
    mean: float
    standard_error: float
    freedom: float
    """Satterthwaite's degrees of freedom."""

    @classmethod
    def of(cls, differences: np.ndarray, confidence: float) -> "CrossedMean":
        """It takes two seeds or more."""
        (seeds, problems), mean = differences.shape, float(differences.mean())
        by_seed, by_problem = differences.mean(axis=1), differences.mean(axis=0)
        of_seeds, of_problems = by_seed.var(ddof=1) / seeds, 0.0
        if problems > 1:
            residuals = differences - by_seed[:, None] - by_problem + mean
            noise = (residuals**2).sum() / ((seeds - 1) * (problems - 1)) / seeds  # of_seeds holds it already
            of_problems = max(0.0, by_problem.var(ddof=1) - noise) / problems
        variance, freedom = of_seeds + of_problems, float(max(1, problems - 1))
        if variance > 1e-20:
            freedom = variance**2 / (of_seeds**2 / (seeds - 1) + of_problems**2 / freedom)
        # Where hardly an answer differs the variance is near 0, yet other problems might have differed.
        least_margin = paired_interval(0, 0, problems, confidence)[1]
        return cls(mean, max(math.sqrt(variance), least_margin / _critical(freedom, confidence)), float(freedom))

    def interval(self, confidence: float) -> Interval:
        margin = _critical(self.freedom, confidence) * self.standard_error
        return max(-1.0, self.mean - margin), min(1.0, self.mean + margin)

    @property
    def p(self) -> float:
        """Two-sided, against a mean of 0."""
        return float(2 * stats.t.sf(abs(self.mean) / self.standard_error, self.freedom))

    def smallest_detectable(self, confidence: float, power: float) -> float:
        return shift_for_power(self.freedom, confidence, power) * self.standard_error


def _critical(freedom: float, confidence: float) -> float:
    return float(stats.t.ppf((1 + confidence) / 2, freedom))
