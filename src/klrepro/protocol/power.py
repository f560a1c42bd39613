"""What an experiment of a given size could have shown."""

import math
from collections.abc import Sequence
from statistics import stdev

import numpy as np
from scipy import optimize, stats

_MAX_SEEDS = 300


def smallest_detectable(differences: Sequence[float], confidence: float, power: float) -> float:
    """The true mean difference that a two-sided paired t test finds with this power, at the spread that was seen."""
    return shift_for_power(len(differences) - 1, confidence, power) * stdev(differences) / math.sqrt(len(differences))


def shift_for_power(freedom: float, confidence: float, power: float) -> float:
    """The true mean, in standard errors, that a two-sided t test finds with this power."""
    critical = stats.t.ppf((1 + confidence) / 2, freedom)
    return float(optimize.brentq(lambda shift: stats.nct.sf(critical, freedom, shift) - power, 0, 2 * critical + 5))


def seeds_to_tell_apart(low_rate: float, high_rate: float, confidence: float, power: float) -> int | None:
    """Seeds an arm for a one-sided Fisher test, by summing over every outcome. None is more than 300."""
    for seeds in range(2, _MAX_SEEDS + 1):
        counts = np.arange(seeds + 1)
        chance = np.outer(stats.binom.pmf(counts, seeds, low_rate), stats.binom.pmf(counts, seeds, high_rate))
        low, high = np.nonzero(chance > 1e-9)
        p = stats.hypergeom.sf(high - 1, 2 * seeds, low + high, seeds)
        if chance[low, high][p <= 1 - confidence].sum() >= power:
            return seeds
    return None
