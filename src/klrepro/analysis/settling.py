"""Whether the adaptive controller brings KL to its target."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from klrepro.analysis.results import RunResult
from klrepro.protocol.intervals import Interval, mean_interval
from klrepro.recipe.kl_schedule import is_near_target
from klrepro.record.history import KL_COEFFICIENT, REFERENCE_KL, series, steps_in_phase


@dataclass(frozen=True)
class Settling:
    """Over the second half of the adaptive steps. KL is by the arm's own estimator, which the controller reads."""

    arm: str
    target: float
    kl: float
    interval: Interval | None
    coefficient: float
    runs: int
    settled: int
    """Runs whose KL there was so near the target that the controller would not be saturated."""


def settling_by_arm(arms: Mapping[str, Sequence[RunResult]], confidence: float) -> list[Settling]:
    """An arm without a controller is left out, and so is a run that has no adaptive step with a finite KL."""
    found = []
    for arm, runs in arms.items():
        controller = runs[0].manifest.config["verl"]["algorithm"]["kl_ctrl"]
        means = [each for each in map(_late_means, runs) if each] if controller["kl_coef"] else []
        if means:
            kls, coefficients = zip(*means, strict=True)
            target, interval = controller["target_kl"], mean_interval(kls, confidence)
            settled = sum(is_near_target(kl, target) for kl in kls)
            found.append(Settling(arm, target, fmean(kls), interval, fmean(coefficients), len(kls), settled))
    return found


def _late_means(run: RunResult) -> tuple[float, float] | None:
    adaptive = steps_in_phase(run.steps, "stable")
    kl, coefficient = (series(adaptive[len(adaptive) // 2 :], name) for name in (REFERENCE_KL, KL_COEFFICIENT))
    is_known = kl and coefficient and all(map(math.isfinite, kl + coefficient))
    return (fmean(kl), fmean(coefficient)) if is_known else None
