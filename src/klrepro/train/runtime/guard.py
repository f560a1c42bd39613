"""What counts as a breach."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from klrepro.recipe.schema import Guard
from klrepro.record.history import PPO_KL, REFERENCE_KL, Line

_WATCHED = {"ppo_kl": PPO_KL, "reference_kl": REFERENCE_KL}
# Outputs of forward passes. They are finite for as long as the actor's and the critic's weights are.
_OUTPUTS = (PPO_KL, REFERENCE_KL, "critic/vpred_mean")
_REPEAT_WITHIN_STEPS = 3


@dataclass(frozen=True)
class Breach:
    metric: str
    value: float


def find_breach(metrics: Line, guard: Guard, earlier: Sequence[Line] = ()) -> Breach | None:
    """`earlier` are the steps before this one. A skipped update leaves the weights alone, so only a repeat counts."""
    if harmed := _first_not_finite(metrics, _OUTPUTS):
        return harmed
    skipped = find_skipped_update(metrics)
    if skipped and any(map(find_skipped_update, earlier[-_REPEAT_WITHIN_STEPS:])):
        return skipped
    name = _WATCHED[guard.watch]
    value = float(metrics.get(name, 0))  # there is no ppo_kl while only the critic trains
    return Breach(name, value) if abs(value) > guard.limit else None


def find_skipped_update(metrics: Line) -> Breach | None:
    """verl skips a mini-batch whose gradient is not finite."""
    return _first_not_finite(metrics, [name for name in metrics if name.endswith(("loss", "grad_norm"))])


def _first_not_finite(metrics: Line, names: Sequence[str]) -> Breach | None:
    values = ((name, float(metrics[name])) for name in names if name in metrics)
    return next((Breach(name, value) for name, value in values if not math.isfinite(value)), None)
