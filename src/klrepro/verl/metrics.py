"""The names of a step's metrics, and what is read off them. Most are verl's; those marked as ours, we add."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from klrepro.record.events import AlertEvent
from klrepro.record.history import Step, series
from klrepro.verl.config.resolved import VerlConfig
from klrepro.verl.config.translate import ACTOR

REWARD = "critic/score/mean"  # before the KL penalty
ENTROPY = "actor/entropy"
PPO_KL = "actor/ppo_kl"
REFERENCE_KL = "actor/reward_kl_penalty"  # by each arm's own estimator, so arms cannot be compared on it
KL_COEFFICIENT = "actor/reward_kl_penalty_coeff"
KL_LOSS = "actor/kl_loss"
KL_LOSS_COEFFICIENT = "actor/kl_coef"
VALUE_MEAN = "critic/vpred_mean"
RESPONSE_LENGTH = "response_length/mean"
TOKENS = "perf/total_num_tokens"
WORKER_MEMORY_GB = ("actor/perf/max_memory_allocated_gb", "critic/perf/max_memory_allocated_gb")
OF_THE_UPDATES = re.compile(rf"(actor|critic)/(\w*loss|grad_norm)|{PPO_KL}")

STEP_SECONDS = "timing_s/step"  # with the save, and without the evaluation
UPDATE_SECONDS = "timing_s/update_actor"
SAVE_SECONDS = "timing_s/save_checkpoint"
EVALUATION_SECONDS = "timing_s/testing"

WHOLE_STEP = "step"
REFERENCE_PASS = "ref"
WEIGHT_SYNC = "update_weights"
STAGES = {
    "gen": "generation",
    "old_log_prob": "old policy",
    REFERENCE_PASS: "reference",
    "values": "values",
    "update_critic": "critic update",
    "update_actor": "actor update",
    WEIGHT_SYNC: "weight sync",
    "save_checkpoint": "saving",
}
"""What each stage of a step does, by verl's name for its timer."""
TIMED_STAGES = (WHOLE_STEP, *STAGES)

STALENESS = "training/off_policy/trajectory_staleness_worst/max"
PROBABILITY_GAP = "training/rollout_probs_diff_mean"
# Weights that are lost, and not merely old, sample tokens that both sides find unlikely. Only logarithms show that.
ROLLOUT_KL = "rollout_corr/k3_kl"

# Ours.
COMMON_KL = "kl/reference_k3"  # by one estimator in every arm
ENTROPY_PER_TOKEN = "actor/entropy_per_token"
SAMPLES = "training/samples"
NO_SIGNAL = "training/groups_without_signal"
GRADER_TIMEOUTS = "training/grader_timed_out"
REWARD_PART = "reward/"  # before the name of each part of a dict that a user's reward returns
LOSS_METRIC = "loss/"  # before the name of each metric that a user's loss returns
_DISGUISED = "actor/own/"

HIDES_TEST = "klrepro: running.hide_test is set"
"""A line in the log of such a run."""
WEIGHT_SYNC_ALERT = "handover"
"""The name, in a record, of the alert that the rollout engine did not sample from the trainer's weights."""
HEALTH_READINGS = {
    "reference_kl": "KL to the reference",
    "warmup_ppo_kl": "mean ppo_kl in the warm-up",
    "update_seconds": "the actor's update time in seconds",
}
"""What each of the post's limits for a healthy run is about."""

_WEIGHT_SYNC_LIMITS = {
    "bfloat16": {PROBABILITY_GAP: 0.01, ROLLOUT_KL: 0.01},
    "float32": {PROBABILITY_GAP: 1e-4, ROLLOUT_KL: 1e-4},
}


def timer(stage: str) -> str:
    """The metric with the seconds of one of verl's timers."""
    return f"timing_s/{stage}"


def disguised(name: str) -> str:
    """The key for a metric of a user's loss. verl would take no mean of one with 'max' or 'min' in its name."""
    return _DISGUISED + name.encode().hex()


def undisguise(metrics: dict[str, Any]) -> None:
    for key in [key for key in metrics if key.startswith(_DISGUISED)]:
        name = bytes.fromhex(key.removeprefix(_DISGUISED)).decode()
        metrics[LOSS_METRIC + name] = metrics.pop(key)


def is_a_test_score(name: str) -> bool:
    return name.startswith("val") and "/test/" in name


def without_test_scores(step: Step) -> Step:
    return replace(step, metrics={name: value for name, value in step.metrics.items() if not is_a_test_score(name)})


def seconds_without_the_save(step: Step) -> float:
    return step.metrics[STEP_SECONDS] - step.metrics.get(SAVE_SECONDS, 0)


def entropy_per_token(step: Step, verl: VerlConfig) -> float:
    """verl aggregates the entropy as it does the loss, which for Dr. GRPO divides a sum by a fixed length."""
    logged = step.metrics.get(ENTROPY, math.nan)
    length = step.metrics.get(RESPONSE_LENGTH) or math.nan
    match verl.flat.get(f"{ACTOR}.loss_agg_mode"):
        case "seq-mean-token-sum-norm":
            scale = verl.flat.get(f"{ACTOR}.loss_scale_factor") or step.metrics.get("response_length/max", math.nan)
            return logged * scale / length
        case "seq-mean-token-sum":
            return logged / length
        case "token-sum":
            return logged / length / verl.samples_a_step
    return logged


def health_readings(steps: Sequence[Step], warmup_steps: int) -> dict[str, float]:
    """The readings at the last of `steps`, under the names in HEALTH_READINGS."""
    last = steps[-1]
    found = {"reference_kl": last.metrics.get(REFERENCE_KL), "update_seconds": last.metrics.get(UPDATE_SECONDS)}
    if last.number <= warmup_steps and PPO_KL in last.metrics:
        found["warmup_ppo_kl"] = fmean(map(abs, series(steps, PPO_KL)))
    return {name: float(value) for name, value in found.items() if value is not None}


def weight_sync_limits(dtype: str, rollout: Mapping[str, Any]) -> dict[str, float]:
    """The limits for a rollout engine that has the trainer's weights. docs/gpus.md explains them.

    `rollout` is that section of verl's config.
    """
    limits: dict[str, float] = {STALENESS: 0}
    is_truncated = rollout["top_p"] < 1 or rollout["top_k"] > 0
    if is_truncated:  # the engine's probabilities are then not the policy's
        return limits
    return limits | _WEIGHT_SYNC_LIMITS[dtype if rollout["dtype"] == "float32" else "bfloat16"]


def find_mismatch(step: Step, limits: Mapping[str, float]) -> AlertEvent | None:
    for name, limit in limits.items():
        value = step.metrics.get(name, 0)
        if value > limit or math.isnan(value):
            return AlertEvent(step=step.number, name=WEIGHT_SYNC_ALERT, metric=name, value=value, limit=limit)
    return None


def describe_mismatch(alert: AlertEvent) -> str:
    return (
        f"The answers of step {alert.step} do not seem to come from the trained weights: {alert.metric} is "
        f"{alert.value:.3g} (limit {alert.limit:g})."
    )
