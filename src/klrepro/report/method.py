"""Sentences on the method, from the runs' own configs."""

from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

from klrepro.analysis.study import Study
from klrepro.recipe.load import flatten

_ROLLOUT = "verl.actor_rollout_ref.rollout"
_REWARD = "verl.reward.custom_reward_function"

Config = Mapping[str, Any]


def describe_decoding(study: Study) -> str:
    """As in 'Greedy, zero-shot'."""

    def decoding(config: Config) -> str:
        temperature = config[f"{_ROLLOUT}.val_kwargs.temperature"]
        how = f"Sampled at temperature {temperature:g}" if temperature else "Greedy"
        return f"{how}, {config.get('recipe.data.shots') or 'zero'}-shot"

    return _by_arm(study, decoding)


def describe_sampling(study: Study) -> str:
    def sampling(config: Config) -> str:
        prompts = config["verl.data.train_batch_size"]
        return f"{prompts * config[f'{_ROLLOUT}.n']:,} answers to {prompts:,} prompts"

    return f"A step draws {_by_arm(study, sampling)}."


def describe_reward(study: Study) -> str:
    return f"The reward in training was {_by_arm(study, _reward)}."


def _reward(config: Config) -> str:
    path, name = config[f"{_REWARD}.path"], config[f"{_REWARD}.name"]
    if config.get("verl.reward.reward_model.enable"):
        return "a reward model's"
    if path != "pkg://klrepro.train.reward":
        return f"the function {name} of {PurePath(path).name}" if path else "verl's default"
    if (reward := config.get("recipe.reward", "strict")) != "strict":
        return f"'{reward}'"
    if format_score := config.get(f"{_REWARD}.reward_kwargs.format_score"):
        return f"the strict score, or {format_score:g} for a wrong number in that format, which no score here counts"
    return "the strict score"


def _by_arm(study: Study, describe: Callable[[Config], str]) -> str:
    arms: dict[str, list[str]] = {}
    for arm, config in {run.manifest.arm: run.manifest.config for run in study.runs}.items():
        arms.setdefault(describe(dict(flatten(config))), []).append(arm)
    return " and ".join(text + f" ({', '.join(names)})" * (len(arms) > 1) for text, names in arms.items())
