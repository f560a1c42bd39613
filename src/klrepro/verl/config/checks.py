"""Refuses recipes that verl would pad, cut short, misread or ignore without a word.

Sizes are read from the resolved config, so that `verl.` settings are checked too.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from klrepro.models.shape import Shape, shape_of
from klrepro.spec.lookup import own_function
from klrepro.spec.recipe import Recipe
from klrepro.spec.schedules import MAX_KL_ERROR
from klrepro.spec.secrets import variables_named_by
from klrepro.tasks.graders.own import ending_arguments_in_source
from klrepro.util.errors import InputError
from klrepro.verl.config.backends import backend_of
from klrepro.verl.config.keys import has_verl, why_ignored
from klrepro.verl.config.lora import check_lora
from klrepro.verl.config.memory import Footprint, generation_gb
from klrepro.verl.config.resolved import VerlConfig
from klrepro.verl.config.run import Run
from klrepro.verl.config.speed import check_speed_settings
from klrepro.verl.config.switches import why_switched_off
from klrepro.verl.config.translate import (
    ACTOR,
    ACTOR_MODEL,
    CRITIC,
    CRITIC_MODEL,
    REFERENCE,
    REWARD_FUNCTION,
    ROLLOUT,
    ULYSSES,
    WRAPPED_MANAGERS,
    Settings,
    grpo_fallback,
    may_fall_back_to_grpo,
    rewards_in_loop,
)
from klrepro.verl.config.values import check_algorithm, check_values

_LOCAL_LOGGERS = {"console", "file", "tensorboard"}


@dataclass(frozen=True)
class _SequenceSplit:
    """The sequence parallelism of the actor, the reference or the critic."""

    key: str
    """The key that verl goes by."""
    ranks: int
    """How many ranks share a sequence."""


def check_recipe(recipe: Recipe, verl: VerlConfig) -> None:
    _check_loggers(recipe, verl)
    if recipe.hardware.nodes > recipe.hardware.ranks:
        raise InputError("hardware.nodes can be at most hardware.ranks, which counts the ranks of all nodes.")
    if verl.flat["critic.enable"] is None:
        raise InputError("verl.critic.enable needs a value.")
    check_algorithm(recipe, verl.flat)
    if (recipe.verl or recipe.advantage or recipe.loss) and has_verl():
        check_values(recipe, verl.flat)
    if recipe.eval_only:
        _check_evaluation_alone(recipe)
    else:
        _check_training(recipe, verl)


def check_against_model(recipe: Recipe, verl: VerlConfig, shape: Shape) -> None:
    """Refuses what does not suit the model's heads or its size."""
    sizes = parallel_sizes(shape)
    heads = f"the model's {shape.heads} attention heads and {shape.kv_heads} key-value heads"
    if verl.tensor_parallel not in sizes:
        usable = [size for size in sizes if recipe.actor_ranks % size == 0]
        raise InputError(
            f"rollout.tensor_parallel ({verl.tensor_parallel}) cannot share out {heads}. Use {_either(usable)}."
        )
    for role, split in _sequence_splits(verl).items():
        if split.ranks not in sizes:
            usable = [size for size in sizes if _ranks_of(recipe, role) % size == 0]
            raise InputError(f"verl.{split.key} ({split.ranks}) cannot share out {heads}: use {_either(usable)}.")
    if recipe.hardware.device == "cuda" and recipe.hardware.gpu_memory_gb:
        Footprint(recipe, verl, shape).check_gpu_memory()


def check_settings_take_effect(runs: Sequence[Run], has_all_arms: bool) -> None:
    """Refuses a `verl.` setting that no arm obeys. `runs` has one run of each arm.

    Settings apply to every arm, so one arm that obeys a setting is enough.
    """
    is_as_written = has_all_arms and not any(run.changes for run in runs)
    for key in dict.fromkeys(key for run in runs for key in run.recipe.verl):
        name = key.removeprefix("+")
        holders = [run for run in runs if key in run.recipe.verl]
        configs = [config for run in holders for config in _possible_configs(run)]
        reasons = [why_ignored(name, config) for config in configs]
        # A recipe file may have meant its setting for an arm or an engine that the user did not choose.
        is_meant_for_these_runs = is_as_written or any(f"verl.{key}" in run.changes for run in holders)
        if is_meant_for_these_runs and not all(reasons):
            reasons = [why_switched_off(name, config) for config in configs]
        if all(reasons) and not all(_restates_the_recipe(key, run) for run in holders):
            arms = ", ".join(run.arm for run in holders)
            raise InputError(f"verl.{name} would have no effect on {arms}: {reasons[0]}")


def hardware_obstacle(recipe: Recipe) -> str | None:
    """Says why the recipe's own hardware cannot run it, if it cannot."""
    if recipe.hardware.device == "cpu":
        if recipe.engine != "fsdp2":
            return f"engine={recipe.engine} needs GPUs. The CPU plug-ins have only fsdp2."
        if recipe.running.profile_steps:
            return "running.profile_steps needs Nsight Systems, and so GPUs."
    elif recipe.engine == "megatron" and backend_of(recipe).plug_in:
        return f"engine=megatron syncs its weights only to vLLM, and not to rollout.engine={recipe.rollout_engine}."
    ranks = recipe.hardware.ranks
    share = recipe.critic.device_share
    if recipe.algorithm == "ppo" and not math.isclose(ranks * share, recipe.critic_ranks):
        return f"critic.device_share ({share:g}) of hardware.ranks ({ranks}) is not a whole number of ranks."
    return None


def parallel_sizes(shape: Shape) -> list[int]:
    """Lists the numbers of GPUs that can share the model's heads.

    vLLM and Ulysses repeat key-value heads when there are fewer of them than GPUs.
    """
    return [size for size in _divisors(shape.heads) if shape.kv_heads % size == 0 or size % shape.kv_heads == 0]


def _check_loggers(recipe: Recipe, verl: VerlConfig) -> None:
    sending = set(verl.flat.get("trainer.logger", ())) - _LOCAL_LOGGERS
    if sending and variables_named_by(recipe.verl):
        raise InputError(
            f"verl's logger {min(sending)} would send the values of the environment variables that the settings name. "
            "Leave it out. For W&B, pass wandb=true."
        )


def _check_evaluation_alone(recipe: Recipe) -> None:
    if recipe.verl or recipe.hardware.ranks > 1:
        raise InputError("With eval_only, verl is not started: it takes no verl. setting, and hardware.ranks=1.")
    if recipe.advantage or recipe.loss:
        raise InputError("With eval_only nothing is trained, so it takes no advantage and no loss.")
    card = recipe.hardware.gpu_memory_gb
    shape = shape_of(recipe.model)
    if recipe.hardware.device != "cuda" or not card or shape is None:
        return
    needed = generation_gb(recipe, shape)
    share = recipe.rollout.memory_share
    if needed > share * card:
        raise InputError(
            f"{recipe.model.name} needs {needed:.1f} GB to generate, and rollout.memory_share={share:g} of "
            f"hardware.gpu_memory_gb={card:g} is {share * card:.1f} GB. Raise one of them, or use a smaller model."
        )


def _check_training(recipe: Recipe, verl: VerlConfig) -> None:
    check_lora(recipe, verl.flat)
    check_speed_settings(recipe)
    _check_batches(recipe, verl)
    _check_passes(recipe, verl)
    _check_replicas(recipe, verl)
    _check_reward_workers(recipe, verl)
    _check_sequence_splits(recipe, verl)
    _check_lengths(verl)
    _check_kl(recipe, verl)
    if shape := shape_of(recipe.model):
        check_against_model(recipe, verl, shape)
    steps = verl.evaluation_schedule(recipe).steps
    if max(recipe.running.profile_steps, default=0) > steps:
        raise InputError(f"running.profile_steps goes beyond the run's {steps} steps.")


def _check_batches(recipe: Recipe, verl: VerlConfig) -> None:
    batch = verl.batch_size
    if not recipe.data.skip_remainder or batch > recipe.data.train:
        _require_divides("batch_size", batch, "data.train", recipe.data.train, "every epoch would skip problems")
    _check_mini_batch(recipe, verl, ACTOR, "actor.mini_batch")
    if verl.has_critic:
        _check_mini_batch(recipe, verl, CRITIC, "critic.mini_batch")
    if verl.filters_groups and verl.samples_a_prompt < 2:
        raise InputError(
            "The group filter compares the samples of a prompt, so it needs two or more. Use the arm dapo."
        )


def _check_mini_batch(recipe: Recipe, verl: VerlConfig, role: str, name: str) -> None:
    size = verl.flat[f"{role}.ppo_mini_batch_size"]
    ranks = _ranks_of(recipe, role)
    _require_divides(name, size, "batch_size", verl.batch_size, "verl would pad the batch")
    _require_divides("hardware.nodes", recipe.hardware.nodes, _ranks_name(recipe, role), ranks)
    _require_divides(_ranks_name(recipe, role), ranks, f"the sequences in {name}", size * verl.samples_a_prompt)


def _check_passes(recipe: Recipe, verl: VerlConfig) -> None:
    is_dynamic = verl.flat[f"{ACTOR}.use_dynamic_bsz"]
    if is_dynamic != verl.flat[f"{ROLLOUT}.log_prob_use_dynamic_bsz"]:
        raise InputError(f"verl.{ROLLOUT}.log_prob_use_dynamic_bsz must follow verl.{ACTOR}.use_dynamic_bsz. Set that.")
    if not is_dynamic:
        micro_batch = verl.flat[f"{ACTOR}.ppo_micro_batch_size_per_gpu"]
        share = verl.samples_an_update // recipe.actor_ranks
        _require_divides("micro_batch", micro_batch, "a rank's share of a mini-batch", share)
    for role in (REFERENCE, ROLLOUT):
        if not verl.flat[f"{role}.log_prob_use_dynamic_bsz"]:  # verl would die in its first step
            key = f"{role}.log_prob_micro_batch_size_per_gpu"
            share = verl.samples_a_step // recipe.actor_ranks
            _require_divides(f"verl.{key}", verl.flat[key], "a rank's share of a batch", share)


def _check_replicas(recipe: Recipe, verl: VerlConfig) -> None:
    _require_divides("rollout.tensor_parallel", verl.tensor_parallel, _ranks_name(recipe, ACTOR), recipe.actor_ranks)
    key = f"{ROLLOUT}.data_parallel_size"
    _require_divides(f"verl.{key}", verl.flat[key], "the replicas", recipe.actor_ranks // verl.tensor_parallel)
    if verl.tensor_parallel != 1 and not backend_of(recipe).has_tensor_parallelism:
        raise InputError("With the torch decoder, rollout.tensor_parallel must be 1. Or set rollout.engine=vllm.")


def _check_reward_workers(recipe: Recipe, verl: VerlConfig) -> None:
    if rewards_in_loop(recipe):
        return
    workers = verl.flat["reward.num_workers"]
    if not workers or workers < 0:
        raise InputError("With a verl.reward setting, verl's workers compute the reward: num_workers must be above 0.")
    manager = verl.flat["reward.reward_manager.name"]
    if manager not in WRAPPED_MANAGERS and (names := endings_asked_of_verl(verl)):
        raise InputError(
            f"The reward takes '{names[0]}', which the reward manager {manager} does not give. "
            f"These do: {', '.join(WRAPPED_MANAGERS)}."
        )


def endings_asked_of_verl(verl: VerlConfig) -> list[str]:
    """The fields of an answer's ending that the function for verl's workers names, and that no setting fills."""
    source = verl.reward_source
    function = own_function(f"{source.path}:{source.name}".removeprefix("file://"))
    names = ending_arguments_in_source(function) if function else []
    return [name for name in names if f"{REWARD_FUNCTION}.reward_kwargs.{name}" not in verl.flat]


def _check_sequence_splits(recipe: Recipe, verl: VerlConfig) -> None:
    for role, split in _sequence_splits(verl).items():
        _require_divides(f"verl.{split.key}", split.ranks, _ranks_name(recipe, role), _ranks_of(recipe, role))
        model = CRITIC_MODEL if role == CRITIC else ACTOR_MODEL
        if not verl.flat[f"{model}.use_remove_padding"]:
            raise InputError(f"verl.{split.key} splits packed sequences. Set packing=true.")


def _check_lengths(verl: VerlConfig) -> None:
    """Refuses a limit on tokens that the longest sequence would exceed."""
    budgets = [
        (ACTOR, f"{ACTOR}.use_dynamic_bsz", f"{ACTOR}.ppo_max_token_len_per_gpu"),
        (ACTOR, f"{ROLLOUT}.log_prob_use_dynamic_bsz", f"{ROLLOUT}.log_prob_max_token_len_per_gpu"),
        (REFERENCE, f"{REFERENCE}.log_prob_use_dynamic_bsz", f"{REFERENCE}.log_prob_max_token_len_per_gpu"),
    ]
    for role, switch, key in budgets:
        if verl.flat[switch]:
            _require_room(verl, f"verl.{key}", verl.flat[key], _ranks_a_sequence(verl, role))
    _require_room(verl, f"verl.{ROLLOUT}.max_model_len", verl.flat[f"{ROLLOUT}.max_model_len"], ranks=1)
    if verl.has_critic:
        limit = verl.flat["critic.ppo_infer_max_token_len_per_gpu"]
        _require_room(verl, "critic.max_tokens", limit, _ranks_a_sequence(verl, CRITIC))


def _check_kl(recipe: Recipe, verl: VerlConfig) -> None:
    kl = recipe.kl
    if kl.warmup_share + kl.acceleration_share > 1:
        raise InputError("kl.warmup_share and kl.acceleration_share add up to more than 1.")
    if kl.estimator == "k3+" and kl.placement == "reward":
        raise InputError("k3+ differs from k3 only in its gradient, and a reward has none. Set kl.placement=loss.")
    if kl.placement == "loss" and kl.schedule == "phased":
        raise InputError("verl cannot adapt a KL term in the loss. With kl.placement=loss, set kl.schedule=fixed.")
    horizon = verl.kl_controller.horizon
    too_short = MAX_KL_ERROR * verl.samples_a_step
    if verl.flat["algorithm.kl_ctrl.type"] == "adaptive" and horizon <= too_short:
        raise InputError(
            f"kl.horizon ({horizon}) must exceed {too_short:g}, a fifth of a step's "
            "sequences, or one update could turn the coefficient negative."
        )


def _possible_configs(run: Run) -> list[Settings]:
    """Returns the config that the run starts with, and the one that its guard may switch to."""
    configs = [run.verl.flat]
    if may_fall_back_to_grpo(run.recipe):
        configs.append(run.verl_with(grpo_fallback(run.recipe)).flat)
    return configs


def _restates_the_recipe(key: str, run: Run) -> bool:
    """Tells whether the config would have that value anyway.

    Commands that are copied from elsewhere spell out many defaults, and those mislead nobody.
    """
    others = {other: value for other, value in run.recipe.verl.items() if other != key}
    without = run.with_verl_settings(others).verl.flat
    name = key.removeprefix("+")
    return name in without and without[name] == run.recipe.verl[key]


def _sequence_splits(verl: VerlConfig) -> dict[str, _SequenceSplit]:
    """Returns the split of each role that has one. Of a role's keys, verl goes by the first that is above 1."""
    keys_by_role = {role: [f"{role}.{ULYSSES}", f"{role}.fsdp_config.{ULYSSES}"] for role in (ACTOR, REFERENCE)}
    if verl.has_critic:
        keys_by_role[CRITIC] = [f"critic.fsdp.{ULYSSES}"]
    splits = {}
    for role, keys in keys_by_role.items():
        used = [key for key in keys if verl.flat.get(key, 1) > 1]
        if used:
            splits[role] = _SequenceSplit(used[0], verl.flat[used[0]])
    return splits


def _ranks_a_sequence(verl: VerlConfig, role: str) -> int:
    split = _sequence_splits(verl).get(role)
    return split.ranks if split else verl.flat.get(f"{role}.megatron.context_parallel_size", 1)


def _ranks_of(recipe: Recipe, role: str) -> int:
    if role == CRITIC and recipe.critic_ranks:
        return recipe.critic_ranks
    return recipe.actor_ranks


def _ranks_name(recipe: Recipe, role: str) -> str:
    if not recipe.critic_ranks:
        return "hardware.ranks"
    owner = "critic" if role == CRITIC else "actor"
    return f"the {owner}'s part of hardware.ranks"


def _require_room(verl: VerlConfig, name: str, limit: int | None, ranks: int) -> None:
    if limit is not None and limit * ranks < verl.longest_sequence:
        shared = f" on each of {ranks} ranks" if ranks > 1 else ""
        raise InputError(
            f"{name} ({limit}){shared} is less than a prompt and its answer ({verl.longest_sequence}). "
            "Raise it, or lower data.max_prompt_tokens or rollout.max_response_tokens."
        )


def _require_divides(name: str, value: int, whole_name: str, whole: int, otherwise: str = "") -> None:
    if not isinstance(value, int) or value < 1:
        raise InputError(f"{name} must be a whole number above 0, not {value!r}.")
    if whole % value:
        consequence = f", or {otherwise}" if otherwise else ""
        by_distance = sorted(_divisors(whole), key=lambda size: abs(size - value))
        nearest = sorted(by_distance[:2])
        raise InputError(f"{name} ({value}) must divide {whole_name} ({whole}){consequence}. Use {_either(nearest)}.")


def _divisors(whole: int) -> list[int]:
    small = [size for size in range(1, math.isqrt(whole) + 1) if whole % size == 0]
    large = [whole // size for size in small]
    return sorted({*small, *large})


def _either(sizes: list[int]) -> str:
    """Words the sizes as in '1, 2 or 4'."""
    words = [str(size) for size in sizes]
    if len(words) < 2:
        return "".join(words)
    return f"{', '.join(words[:-1])} or {words[-1]}"
