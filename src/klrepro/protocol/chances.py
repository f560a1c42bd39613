"""How likely each verdict is, under the protocol's assumptions. All are sums or integrals; nothing is drawn."""

import math
from typing import NamedTuple

import numpy as np
from scipy import stats

from klrepro.protocol.rules import Accuracy, Protocol
from klrepro.protocol.tolerance import collapse_verdict

_QUANTILES = (np.arange(200) + 0.5) / 200
_NEGLIGIBLE = 1e-5


class Chances(NamedTuple):
    reproduced: float
    not_reproduced: float


def chances(protocol: Protocol, id: str, truth: float, seeds: int) -> Chances:
    """`truth` is the claim's measure, as under `assumptions` in the protocol."""
    claim, spread, confidence = getattr(protocol, id), protocol.assumptions[id].spread, protocol.confidence_of_verdicts
    if seeds < max(2, claim.scope.min_seeds):
        return Chances(0.0, 0.0)
    if isinstance(claim, Accuracy):
        variance = truth * (1 - truth) / protocol.recipe["data.test"]
        over_problems = stats.norm.ppf((1 + confidence) / 2) * math.sqrt(variance)
        limits = (claim.end - claim.tolerance, claim.end + claim.tolerance)
        return _of_a_mean(truth, spread, seeds, limits, confidence, over_problems)
    if id == "collapse":
        return _of_collapse(protocol, truth, seeds)
    if id == "overlap_idle":
        return _of_a_mean(truth, spread, seeds, tuple(claim.within), confidence)
    if id == "overlap_variance":
        return _of_a_mean(math.log(truth), spread, seeds, (math.log(claim.at_least), math.inf), confidence)
    one = _of_a_mean(truth, spread, seeds, (-math.inf, 1), confidence)  # health: three readings, as shares of limits
    return Chances(one.reproduced**3, 1 - (1 - one.not_reproduced) ** 3)


def _of_a_mean(
    truth: float, spread: float, seeds: int, limits: tuple[float, ...], confidence: float, over_problems: float = 0
) -> Chances:
    """The mean and the spread of normal seeds are independent, so the chance is averaged over the spread seen."""
    seen = spread * np.sqrt(stats.chi2.ppf(_QUANTILES, seeds - 1) / (seeds - 1))
    margin = np.hypot(over_problems, stats.t.ppf((1 + confidence) / 2, seeds - 1) * seen / math.sqrt(seeds))
    (floor, ceiling), mean = limits, stats.norm(truth, spread / math.sqrt(seeds))
    inside = np.maximum(0, mean.cdf(ceiling - margin) - mean.cdf(floor + margin))
    return Chances(float(inside.mean()), float((mean.cdf(floor - margin) + mean.sf(ceiling + margin)).mean()))


def _of_collapse(protocol: Protocol, ratio: float, seeds: int) -> Chances:
    rate, counts = protocol.collapse.assumed_rate, np.arange(seeds + 1)
    joint = np.outer(stats.binom.pmf(counts, seeds, rate), stats.binom.pmf(counts, seeds, rate * ratio))
    sums = dict.fromkeys(("reproduced", "not reproduced", "inconclusive"), 0.0)
    for with_kl, without_kl in np.argwhere(joint > _NEGLIGIBLE).tolist():
        sums[collapse_verdict((with_kl, seeds), (without_kl, seeds), protocol)] += joint[with_kl, without_kl]
    return Chances(float(sums["reproduced"]), float(sums["not reproduced"]))
