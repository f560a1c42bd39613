"""The post's three KL phases. verl has none: it keeps one controller for a whole run."""

import math
from typing import Literal

from klrepro.recipe.schema import Kl

Phase = Literal["fixed", "warmup", "stable", "acceleration"]

MAX_KL_ERROR = 0.2  # verl's adaptive controller clips its relative error to this

_PAPER_REACH = (1 + MAX_KL_ERROR * 1024 / 5000) ** 112  # about 90-fold over the stable phase
_MAX_CHANGE_A_STEP = 0.9  # it is the same downwards, where 1 would wipe the coefficient out


def phase_at(step: int, total_steps: int, kl: Kl) -> Phase:
    """Steps count from 1."""
    if kl.schedule == "fixed":
        return "fixed"
    if step <= warmup_steps(total_steps, kl):
        return "warmup"
    return "acceleration" if step > total_steps - round(kl.acceleration_share * total_steps) else "stable"


def is_near_target(kl: float, target: float) -> bool:
    """Further off, the controller is saturated: it moves at its full rate. A KL that is not a number is not near."""
    return abs(kl / target - 1) < MAX_KL_ERROR


def warmup_steps(total_steps: int, kl: Kl) -> int:
    return round(kl.warmup_share * total_steps)


def scaled_horizon(total_steps: int, sequences: int, kl: Kl) -> int:
    """The horizon at which a run's coefficient can rise as far as in the study 'paper'."""
    stable_steps = sum(phase_at(step, total_steps, kl) == "stable" for step in range(1, total_steps + 1))
    change = _PAPER_REACH ** (1 / max(1, stable_steps)) - 1
    return max(round(MAX_KL_ERROR * sequences / change), math.ceil(MAX_KL_ERROR * sequences / _MAX_CHANGE_A_STEP))
