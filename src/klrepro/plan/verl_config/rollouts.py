"""Whether a run's rollouts go a batch at a time, or through verl's agent loop for each sample."""

from klrepro.plan.verl_config.translate import ROLLOUT, rewards_in_loop
from klrepro.recipe.schema import Recipe

_OF_THE_ROLLOUT = (
    "agent",
    "disaggregation",
    "enable_rollout_routing_replay",
    "full_determinism",
    "multi_turn",
    "name",
    "prompt_length",
    "router_config_path",
    "trace",
)
# Settings that only verl's agent loops and their workers follow.
_FOR_AGENT_LOOPS = (
    *(f"{ROLLOUT}.{name}" for name in _OF_THE_ROLLOUT),
    "actor_rollout_ref.model.custom_chat_template",
    "actor_rollout_ref.model.mtp",
    "data.custom_cls",
    "distillation",
    "skip",
)


def batches_rollouts(recipe: Recipe) -> bool:
    return rewards_in_loop(recipe) and not any(key.lstrip("+").startswith(_FOR_AGENT_LOOPS) for key in recipe.verl)


def has_a_function_for_verl(recipe: Recipe) -> bool:
    """Whether the user gave a reward to verl's own workers."""
    return bool(recipe.verl.get("reward.custom_reward_function.path"))
