"""Whether a run's rollouts go a batch at a time, or through verl's agent loop for each sample."""

from klrepro.plan.verl_config.translate import ROLLOUT, rewards_in_loop
from klrepro.recipe.reward_terms import parse_reward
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
    """A user's reward may be slow, so it stays in verl's workers, which score answers while others are generated."""
    has_own_reward = any(term.file for term in parse_reward(recipe.reward))
    needs_loops = any(key.lstrip("+").startswith(_FOR_AGENT_LOOPS) for key in recipe.verl)
    return rewards_in_loop(recipe) and not has_own_reward and not needs_loops
