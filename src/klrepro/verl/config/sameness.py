"""Decides whether two recipes are the same. Every comparison of recipes or of verl's configs is made here.

There is one rule: list the settings that differ, and keep those whose `Effect` is large enough for the question.
A recipe's fields carry their effects. Those of verl's keys are in the table below.
"""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from klrepro.record.manifest import RunConfig
from klrepro.spec.load import differing_keys, flatten
from klrepro.spec.own_files import checksums_in, is_absolute_path, names_code_for_verl, own_algorithm, without_paths
from klrepro.spec.recipe import Effect, Recipe, effect_of
from klrepro.spec.secrets import FROM_THE_ENVIRONMENT
from klrepro.util.errors import InputError
from klrepro.util.files import digest_of_value
from klrepro.verl.config.algorithms import ALGORITHMS
from klrepro.verl.config.resolved import VerlConfig
from klrepro.verl.config.translate import ACTOR, ACTOR_MODEL, HELPER_COUNTS, ROLLOUT, Settings, may_fall_back_to_grpo

if TYPE_CHECKING:  # it imports Hydra, which reading results does not need
    from klrepro.verl.config.run import Run

# The first pattern that matches a whole key counts, and any other key changes the maths. The patterns spell names
# out because a word proves nothing: dist_checkpointing_path chooses the weights, and reward.timeout the rewards.
_EFFECTS_OF_VERL_KEYS = {
    r".*\.(reward|apply_chat_template)_kwargs\..*": Effect.MATHS,  # the names in there are the user's own
    r"trainer\.logger|(global_|.*\.)profiler\..*": Effect.SPEED,
    "|".join(map(re.escape, HELPER_COUNTS)): Effect.MEMORY,
    r".*\.(gpu_memory_utilization|max_num_seqs|optimizer_offload|enable_gradient_checkpointing)": Effect.MEMORY,
    r".*\.(\w*use_dynamic_bsz|\w*max_token_len_per_gpu)": Effect.MEMORY,
    r".*\.(use_fused_kernels|fused_kernel_options\..*|use_torch_compile|attn_implementation)": Effect.MEMORY,
    rf".*\.save_lora_only|{ROLLOUT}\.load_format": Effect.MEMORY,  # these follow from LoRA
    r".*\.(param_offload|offload_policy|enable_activation_offload|enforce_eager)": Effect.EXECUTION,
    r".*\.(\w*micro_batch_size_per_gpu|max_num_batched_tokens)": Effect.EXECUTION,
    r".*\.(use_remove_padding|entropy_from_logits_with_chunking)|trainer\.save_freq": Effect.EXECUTION,
    r".*\.(\w*micro_batch_size|\w+_parallel_size|free_cache_engine|enable_chunked_prefill)": Effect.EXECUTION,
    r".*\.(grad_offload|nccl_timeout|max_num_gen_batches|checkpoint\.\w+_contents)": Effect.EXECUTION,
}

_COLUMN_KEYS = ("data.question_column", "data.answer_column", "data.solution_column")
# The recipe's keys that klrepro itself follows, by their starts. All others act only through verl's config.
_KL_PHASE_KEYS = ("kl.warmup_share", "kl.acceleration_")
_FOLLOWED_BY_KLREPRO = ("guard.", "reward", "running.", "eval_every", "model.", "critic.device_share", "kl.schedule")

_DECIDE_ANSWERS = ("data.", f"{ACTOR_MODEL}.", f"{ROLLOUT}.", "trainer.n_gpus_per_node", "trainer.nnodes")
_ONLY_FOR_TRAINING = re.compile(rf"data\.(seed|train_batch_size)|{ROLLOUT}\.(seed|n|temperature|top_k|top_p)")

_RECIPE_KEYS_OF_A_WORKLOAD = (
    "model.name",
    "engine",
    "packing",
    "critic.device_share",
    "data.name",
    "data.shots",
    "data.prompt",
    "data.system",
    "data.sha256",
    "hardware.device",
    "hardware.ranks",
    "hardware.nodes",
)
_VERL_KEYS_OF_A_WORKLOAD = (
    "data.train_batch_size",
    "data.max_response_length",
    "critic.enable",
    f"{ACTOR}.ppo_mini_batch_size",
    f"{ROLLOUT}.n",
    f"{ROLLOUT}.name",
    f"{ROLLOUT}.dtype",
    f"{ACTOR_MODEL}.lora_rank",
)


def recipe_differences(first: Recipe, second: Recipe, least: Effect) -> list[str]:
    """Lists the keys that differ, and whose change has at least that effect."""
    keys = differing_keys(settings_in_effect(first), settings_in_effect(second))
    implied = _implied_keys(first, second)
    return [key for key in keys if key not in implied and _effect_in(first, key) >= least]


def config_differences(first: VerlConfig, second: VerlConfig, least: Effect) -> list[str]:
    """Lists the keys of verl's that differ, and whose change has at least that effect."""
    return [key for key in differing_keys(first.flat, second.flat) if effect_of_verl_key(key) >= least]


def changed_since(stored: RunConfig, run: "Run") -> list[str]:
    """Lists the keys that keep `run` from continuing the run that stored this config."""
    keys = recipe_differences(stored.recipe, run.config.recipe, Effect.EXECUTION)
    keys = [key for key in keys if not key.startswith("verl.")]  # those are compared once they are resolved
    if stored.recipe.model.revision == "main" and "model.revision" not in run.changes:
        # A study has pinned it since. The commits themselves are compared when a run starts.
        keys = [key for key in keys if key != "model.revision"]
    if keys:
        return keys
    # A stored config may hold whole paths, and the values of environment variables.
    then = VerlConfig(without_paths(stored.verl, _is_a_path))
    now = VerlConfig(without_paths(run.verl.tree, _is_a_path))
    keys = config_differences(then, now, Effect.EXECUTION)
    return [f"verl.{key}" for key in keys if FROM_THE_ENVIRONMENT not in str(now.flat.get(key))]


def check_arms_differ(runs: Sequence["Run"]) -> None:
    """Refuses arms that would train alike. `runs` has one run of each arm."""
    seen: dict[str, Run] = {}
    for run in runs:
        first = seen.setdefault(digest_of_value(_settings_that_act(run)), run)
        if first is not run:
            raise InputError(f"The arms {first.arm} and {run.arm} would train alike: {_why_alike(first, run)}")


def for_greedy_answers(verl: VerlConfig) -> Settings:
    """Picks the settings that decide a model's greedy answers, down to their rounding."""
    return {
        key: value
        for key, value in verl.flat.items()
        if key.startswith(_DECIDE_ANSWERS) and not _ONLY_FOR_TRAINING.fullmatch(key)
    }


def workload_of(config: RunConfig) -> tuple[object, ...]:
    """Returns a value that is equal for runs that take about the same time for a step."""
    recipe = settings_in_effect(config.recipe)
    verl = VerlConfig(config.verl).flat
    from_recipe = [recipe[key] for key in _RECIPE_KEYS_OF_A_WORKLOAD]
    # The light install lacks verl's defaults, so a missing key must equal one that is 0.
    from_verl = [verl.get(key) or None for key in _VERL_KEYS_OF_A_WORKLOAD]
    return (*from_recipe, *from_verl)


def settings_in_effect(recipe: Recipe) -> Settings:
    """Lists the recipe by dotted key, with what 'auto' stands for, so that naming that is no difference."""
    settings = dict(flatten(recipe.model_dump()))
    settings.pop("verl", None)  # that key is there only while its section is empty
    return settings | {"precision": recipe.dtype, "rollout.engine": recipe.rollout_engine}


def effect_of_verl_key(key: str) -> Effect:
    for pattern, effect in _EFFECTS_OF_VERL_KEYS.items():
        if re.fullmatch(pattern, key):
            return effect
    return Effect.MATHS


def _implied_keys(first: Recipe, second: Recipe) -> list[str]:
    """Lists the keys that can differ only because they are filled in from others, which are named anyway."""
    keys = []
    if first.precision == second.precision:
        keys.append("precision")
    if first.rollout.engine == second.rollout.engine:
        keys.append("rollout.engine")
    if first.model.name != second.model.name or first.hardware.device != second.hardware.device:
        keys.append("arithmetic")  # a plan has filled this one in
    if any(names_code_for_verl(recipe) and not recipe.verl_sha256 for recipe in (first, second)):
        keys.append("verl_sha256")  # there is none to compare with
    return keys


def _effect_in(recipe: Recipe, key: str) -> Effect:
    if key.startswith("verl."):
        return effect_of_verl_key(key.removeprefix("verl.").lstrip("+"))
    return Effect.EXECUTION if key in _unused_keys(recipe) else effect_of(key)


def _unused_keys(recipe: Recipe) -> list[str]:
    keys = []
    if not _may_draw_groups(recipe):
        keys.append("grpo.samples")
    if not recipe.lora.rank:
        keys.append("lora.alpha")
    if not recipe.data.source:
        keys += _COLUMN_KEYS
    return keys


def _may_draw_groups(recipe: Recipe) -> bool:
    algorithm = ALGORITHMS.get(recipe.algorithm)
    return algorithm is None or algorithm.has_groups or may_fall_back_to_grpo(recipe)


def _is_a_path(value: object) -> bool:
    return is_absolute_path(value) or str(value).endswith(".py")


def _settings_that_act(run: "Run") -> Settings:
    settings = {f"verl.{key}": value for key, value in run.verl.flat.items()}
    for key, value in settings_in_effect(run.recipe).items():
        if key.startswith(_FOLLOWED_BY_KLREPRO + _KL_PHASE_KEYS):
            settings[key] = value
    for key, function in own_algorithm(run.recipe).items():
        settings[key] = [function.name, checksums_in(run.recipe)[key], run.recipe.parameters]

    unused = []
    if not run.verl.has_critic:
        unused += ["verl.critic.", "critic."]
    if not run.verl.kl_controller.coef:
        unused += ["verl.algorithm.kl_ctrl.", "kl.schedule", *_KL_PHASE_KEYS]
    elif run.recipe.kl.schedule == "fixed":
        unused += ["verl.algorithm.kl_ctrl.target_kl", "verl.algorithm.kl_ctrl.horizon", *_KL_PHASE_KEYS]
    return {key: value for key, value in settings.items() if not key.startswith(tuple(unused))}


def _why_alike(first: "Run", second: "Run") -> str:
    varied = ", ".join(differing_keys(first.recipe.model_dump(), second.recipe.model_dump()))
    if not varied:
        return "their recipes are the same."
    first_plain = first.with_verl_settings({}).verl
    second_plain = second.with_verl_settings({}).verl
    would_differ = config_differences(first_plain, second_plain, Effect.SPEED)
    for key in second.recipe.verl:
        if key.lstrip("+") in would_differ:
            return f"the verl setting {key} overrules {varied}. Leave it out."
    return f"they differ only in {varied}, which has no effect on them."
