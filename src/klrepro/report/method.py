"""Phrases on the method, from the runs' own configs."""

from collections.abc import Mapping
from typing import Any

from klrepro.analysis.study import Study
from klrepro.recipe.load import flatten
from klrepro.report.templates import phrase

Config = Mapping[str, Any]


def describe_decoding(study: Study) -> str:
    """As in 'Greedy, zero-shot'."""
    return _by_arm(study, "decoding")


def describe_sampling(study: Study) -> str:
    return phrase("a_step_draws", _by_arm(study, "sampling"))


def describe_reward(study: Study) -> str:
    return phrase("the_reward_was", _by_arm(study, "reward"))


def _by_arm(study: Study, name: str) -> str:
    """The arms are named only if they differ."""
    arms: dict[str, list[str]] = {}
    for arm, config in {run.manifest.arm: run.manifest.config for run in study.runs}.items():
        arms.setdefault(phrase(name, dict(flatten(config))), []).append(arm)
    if len(arms) == 1:
        return next(iter(arms))
    return " and ".join(f"{text} ({', '.join(names)})" for text, names in arms.items())
