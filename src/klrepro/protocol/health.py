"""The post's limits for a healthy run, read off a run's steps."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from klrepro.protocol.rules import Health
from klrepro.record.history import PPO_KL, REFERENCE_KL, UPDATE_SECONDS, Line

DESCRIPTIONS = {
    "reference_kl": "KL to the reference",
    "warmup_ppo_kl": "mean ppo_kl in the warm-up",
    "update_seconds": "the actor's update time in seconds",
}


def limits_on(hardware: Mapping[str, Any], health: Health) -> dict[str, float]:
    """The time limit holds only on the post's own kind of GPU."""
    limits = {"reference_kl": health.reference_kl, "warmup_ppo_kl": health.warmup_ppo_kl}
    return limits | ({"update_seconds": health.update_seconds} if health.timed_on.matches(hardware) else {})


def readings(steps: Sequence[Line], warmup_steps: int) -> dict[str, float]:
    """At the last of `steps`, under the names of the limits."""
    line = steps[-1]
    found = {"reference_kl": line.get(REFERENCE_KL), "update_seconds": line.get(UPDATE_SECONDS)}
    if line["step"] <= warmup_steps and PPO_KL in line:
        found["warmup_ppo_kl"] = fmean(abs(float(step[PPO_KL])) for step in steps if PPO_KL in step)
    return {name: float(value) for name, value in found.items() if value is not None}
