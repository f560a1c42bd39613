"""What counts as a breach."""

import math
from dataclasses import dataclass

from klrepro.analysis.health import PPO_KL, REFERENCE_KL
from klrepro.recipe.schema import Guard
from klrepro.record.history import Line

_WATCHED = {"ppo_kl": PPO_KL, "reference_kl": REFERENCE_KL}


@dataclass(frozen=True)
class Breach:
    metric: str
    value: float


def find_breach(metrics: Line, guard: Guard) -> Breach | None:
    for name, value in metrics.items():
        must_be_finite = name.endswith(("loss", "grad_norm")) or name in _WATCHED.values()
        if must_be_finite and not math.isfinite(float(value)):
            return Breach(name, float(value))
    name = _WATCHED[guard.watch]
    value = float(metrics.get(name, 0))  # there is no ppo_kl while only the critic trains
    return Breach(name, value) if abs(value) > guard.limit else None
