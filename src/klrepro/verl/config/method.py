"""Tells the settings that make a method from those that pose its task. A leaderboard's entries share the second."""

import re
from dataclasses import dataclass

from klrepro.record.manifest import RunConfig
from klrepro.spec.own_files import public_recipe
from klrepro.spec.recipe import Effect
from klrepro.verl.config.resolved import VerlConfig
from klrepro.verl.config.run import Run
from klrepro.verl.config.sameness import effect_of_verl_key, recipe_differences, settings_in_effect
from klrepro.verl.config.translate import ACTOR, ACTOR_MODEL, CRITIC, REFERENCE, ROLLOUT, keys_set_by

# The recipe's keys that pose the task, by their starts.
_OF_THE_TASK = ("model.", "data.", "reward", "format_score", "rollout.max_response_tokens")
# A revision may be a branch, so its commit is compared in its place. The number of samples covers a skipped remainder.
_COMPARED_OTHERWISE = ("model.revision", "data.skip_remainder")

# verl has hundreds of keys, so the method's are listed, and any other that changes the maths counts as the task's.
_VERL_KEYS_OF_A_METHOD = re.compile(
    "|".join(
        [
            rf"(algorithm|{ACTOR}|{REFERENCE}|{CRITIC})\..*",
            rf"{ACTOR_MODEL}\.(lora_rank|lora_alpha|lora\..*|target_modules|exclude_modules|external_lib|use_liger)",
            rf"{ROLLOUT}\.(n|temperature|top_k|top_p|calculate_log_probs|dtype|enable_prefix_caching)",
            r"data\.(train_batch_size|gen_batch_size|shuffle|max_prompt_length|dataloader_num_workers)",
            r"trainer\.(total_epochs|total_training_steps|critic_warmup)",
            r"trainer\.(project_name|experiment_name|log_val_generations|(rollout|validation)_data_dir)",
        ]
    )
)
# Even within a method's sections, these would choose a lucky seed, or bring in weights that were trained elsewhere.
_SEEDS_AND_WEIGHTS = re.compile(r".*(seed|path)")


@dataclass(frozen=True)
class TaskChange:
    """A setting that has a value in one run, and another in the run that poses the task. None also means unset."""

    key: str
    value: object
    posed: object


def task_changes(stored: RunConfig, posing: Run) -> list[TaskChange]:
    """Lists where a stored run's task is not that of `posing`, which must have the same seed."""
    posed_recipe = public_recipe(posing.recipe)
    values = settings_in_effect(stored.recipe)
    posed = settings_in_effect(posed_recipe)
    changes = []
    for key in recipe_differences(stored.recipe, posed_recipe, Effect.MATHS):
        is_an_empty_section = {} in (values.get(key), posed.get(key))  # what the other one holds is listed by itself
        if key.startswith(_OF_THE_TASK) and key not in _COMPARED_OTHERWISE and not is_an_empty_section:
            changes.append(TaskChange(key, values.get(key), posed.get(key)))

    verl_keys = keys_set_by(stored.recipe) | keys_set_by(posed_recipe)
    for key in sorted(filter(_poses_the_task, verl_keys)):
        change = TaskChange(f"verl.{key}", VerlConfig(stored.verl).flat.get(key), posing.verl.flat.get(key))
        if change.value != change.posed:
            changes.append(change)
    return changes


def _poses_the_task(verl_key: str) -> bool:
    if effect_of_verl_key(verl_key) < Effect.MATHS:
        return False
    return bool(_SEEDS_AND_WEIGHTS.fullmatch(verl_key)) or not _VERL_KEYS_OF_A_METHOD.fullmatch(verl_key)
