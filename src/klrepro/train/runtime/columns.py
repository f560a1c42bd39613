"""The columns of a step's batch that each pass of a model reads.

verl sends every column to every pass, and takes each apart row by row for every mini-batch and micro-batch.
"""

from typing import Any

from klrepro.train.supervisor.trainer_settings import settings_in

_FORWARD = ["input_ids", "position_ids", "loss_mask"]
_ANY_LOSS = [*_FORWARD, "prompts", "responses", "response_mask"]


def columns_by_pass(config: Any) -> dict[str, list[str]]:
    """Empty, which means all, unless the rows are our own and FSDP reads them. A column that is absent is skipped."""
    actor = config.actor_rollout_ref.actor
    if not settings_in(config).batches_rollouts or actor.strategy == "megatron":
        return {}
    policy_loss = ["old_log_probs", "advantages", "rollout_is_weights"] + ["ref_log_prob"] * actor.use_kl_loss
    return {"forward": _FORWARD, "critic": [*_ANY_LOSS, "values", "returns"], "actor": [*_ANY_LOSS, *policy_loss]}
