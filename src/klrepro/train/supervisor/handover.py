"""Whether the rollout engine sampled from the weights that the trainer holds. docs/gpus.md explains the limits."""

from collections.abc import Mapping
from typing import Any

from klrepro.record.history import Line

STALENESS = "training/off_policy/trajectory_staleness_worst/max"
PROBABILITY_GAP = "training/rollout_probs_diff_mean"
# Weights that are lost, and not merely old, sample tokens that both sides find unlikely. Only logarithms show that.
ROLLOUT_KL = "rollout_corr/k3_kl"

_LIMITS = {
    "bfloat16": {PROBABILITY_GAP: 0.01, ROLLOUT_KL: 0.01},
    "float32": {PROBABILITY_GAP: 1e-4, ROLLOUT_KL: 1e-4},
}


def handover_limits(dtype: str, rollout: Mapping[str, Any]) -> dict[str, float]:
    """`rollout` is that section of verl's config."""
    is_truncated = rollout["top_p"] < 1 or rollout["top_k"] > 0  # the engine's probabilities are then not the policy's
    rounding = dtype if rollout["dtype"] == "float32" else "bfloat16"
    return {STALENESS: 0} | ({} if is_truncated else _LIMITS[rounding])


def find_mismatch(metrics: Line, limits: Mapping[str, float]) -> Line | None:
    for name, limit in limits.items():
        if name in metrics and not float(metrics[name]) <= limit:
            return {"metric": name, "value": float(metrics[name]), "limit": limit}
    return None


def describe_mismatch(alert: Line) -> str:
    return (
        f"The answers of step {alert['step']} do not seem to come from the trained weights: {alert['metric']} is "
        f"{float(alert['value']):.3g} (limit {alert['limit']:g})."
    )
