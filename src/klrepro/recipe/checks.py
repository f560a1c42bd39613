"""Refuses recipes that verl would pad, cut short or misread without a word.

Sizes are read from the resolved config, so that `verl.` settings are checked too.
"""

import math

from klrepro.data import generated, gsm8k
from klrepro.errors import InputError
from klrepro.recipe.compose import VerlConfig, run_length
from klrepro.recipe.kl_schedule import MAX_KL_ERROR
from klrepro.recipe.schema import Recipe

_SPLIT_SIZES = {"gsm8k": gsm8k.SPLIT_SIZES, "generated": generated.SPLIT_SIZES}


def check_recipe(recipe: Recipe, verl: VerlConfig) -> None:
    for split, available in _SPLIT_SIZES[recipe.data.name].items():
        if getattr(recipe.data, split) > available:
            raise InputError(f"data.{split} can be at most {available}, the size of that split of {recipe.data.name}.")
    if verl["critic"]["enable"] is None:
        raise InputError("verl.critic.enable needs a value.")
    _check_sizes(recipe, verl)
    _check_kl(recipe, verl)
    steps = run_length(recipe, verl)[1]
    if max(recipe.running.profile_steps, default=0) > steps:
        raise InputError(f"running.profile_steps goes beyond the run's {steps} steps.")


def hardware_obstacle(recipe: Recipe) -> str | None:
    """Why the recipe's own hardware cannot run it."""
    ranks, share = recipe.hardware.ranks, recipe.critic.device_share
    if recipe.hardware.device == "cpu":
        if recipe.engine != "fsdp2":
            return f"engine={recipe.engine} needs GPUs. The CPU plug-ins have only fsdp2."
        if recipe.packing:
            return "packing=true needs flash-attn, and so GPUs."
        if recipe.running.profile_steps:
            return "running.profile_steps needs Nsight Systems, and so GPUs."
    if recipe.algorithm == "ppo" and not math.isclose(ranks * share, recipe.critic_ranks):
        return f"critic.device_share ({share:g}) of hardware.ranks ({ranks}) is not a whole number of ranks."
    return None


def _check_sizes(recipe: Recipe, verl: VerlConfig) -> None:
    actor, rollout = verl["actor_rollout_ref"]["actor"], verl["actor_rollout_ref"]["rollout"]
    batch, tensor_parallel = verl["data"]["train_batch_size"], rollout["tensor_model_parallel_size"]
    if not recipe.data.skip_remainder or batch > recipe.data.train:
        _require_divides("batch_size", batch, "data.train", recipe.data.train, "every epoch would skip problems")

    groups = {
        "actor": (actor, recipe.actor_ranks),
        "critic": (verl["critic"], recipe.critic_ranks or recipe.actor_ranks),
    }
    for role, (section, ranks) in groups.items():
        if section.get("enable", True):
            name, size = f"{role}.mini_batch", section["ppo_mini_batch_size"]
            _require_divides(name, size, "batch_size", batch, "verl would pad the batch")
            _require_divides(_ranks_name(recipe, role), ranks, f"the sequences in {name}", size * rollout["n"])
    if not actor["use_dynamic_bsz"]:
        share = actor["ppo_mini_batch_size"] * rollout["n"] // recipe.actor_ranks
        _require_divides("micro_batch", actor["ppo_micro_batch_size_per_gpu"], "a rank's share of a mini-batch", share)

    _require_divides("rollout.tensor_parallel", tensor_parallel, _ranks_name(recipe, "actor"), recipe.actor_ranks)
    if recipe.hardware.device == "cpu" and tensor_parallel != 1:
        raise InputError("On the CPU, rollout.tensor_parallel must be 1.")


def _ranks_name(recipe: Recipe, role: str) -> str:
    return f"the {role}'s part of hardware.ranks" if recipe.critic_ranks else "hardware.ranks"


def _check_kl(recipe: Recipe, verl: VerlConfig) -> None:
    kl, controller = recipe.kl, verl["algorithm"]["kl_ctrl"]
    if kl.warmup_share + kl.acceleration_share > 1:
        raise InputError("kl.warmup_share and kl.acceleration_share add up to more than 1.")
    if kl.placement == "loss" and kl.schedule == "phased":
        raise InputError("verl cannot adapt a KL term in the loss. With kl.placement=loss, set kl.schedule=fixed.")
    sequences = verl["data"]["train_batch_size"] * verl["actor_rollout_ref"]["rollout"]["n"]
    if controller["type"] == "adaptive" and controller["horizon"] <= MAX_KL_ERROR * sequences:
        raise InputError(
            f"kl.horizon ({controller['horizon']}) must exceed {MAX_KL_ERROR * sequences:g}, a fifth of a step's "
            "sequences, or one update could turn the coefficient negative."
        )


def _require_divides(name: str, value: int, whole_name: str, whole: int, otherwise: str = "") -> None:
    if not isinstance(value, int) or value < 1:
        raise InputError(f"{name} must be a whole number above 0, not {value!r}.")
    if whole % value:
        consequence = f", or {otherwise}" if otherwise else ""
        raise InputError(f"{name} ({value}) must divide {whole_name} ({whole}){consequence}.")
