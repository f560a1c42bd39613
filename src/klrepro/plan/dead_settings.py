"""Refuses a `verl.` setting that would change no run of a plan."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from klrepro.plan.verl_config.compose import VerlConfig
from klrepro.plan.verl_config.ignored import why_ignored
from klrepro.plan.verl_config.switches import why_switched_off
from klrepro.plan.verl_config.translate import grpo_fallback
from klrepro.recipe.load import flatten
from klrepro.util.errors import InputError

if TYPE_CHECKING:
    from klrepro.plan.runs import Run


def check_settings_take_effect(runs: Sequence["Run"], has_all_arms: bool) -> None:
    """Settings apply to every arm, so one arm that obeys a setting is enough. `runs` has one run of each."""
    is_as_written = has_all_arms and not any(run.changes for run in runs)
    for key in dict.fromkeys(key for run in runs for key in run.recipe.verl):
        name, holders = key.removeprefix("+"), [run for run in runs if key in run.recipe.verl]
        configs = [dict(flatten(verl)) for run in holders for verl in _configs(run)]
        reasons = [why_ignored(name, config) for config in configs]
        # A recipe file may have meant its setting for an arm or an engine that the user did not choose.
        if not all(reasons) and (is_as_written or any(f"verl.{key}" in run.changes for run in holders)):
            reasons = [why_switched_off(name, config) for config in configs]
        if all(reasons) and not all(_restates_the_recipe(key, run) for run in holders):
            arms = ", ".join(run.arm for run in holders)
            raise InputError(f"verl.{name} would have no effect on {arms}: {reasons[0]}")


def _configs(run: "Run") -> Iterator[VerlConfig]:
    yield run.verl
    if run.recipe.guard.last_resort == "grpo" and run.recipe.algorithm == "ppo":
        yield run.verl_with(grpo_fallback(run.recipe))


def _restates_the_recipe(key: str, run: "Run") -> bool:
    """Commands that are copied from elsewhere spell out many defaults, and those mislead nobody."""
    others = {other: value for other, value in run.recipe.verl.items() if other != key}
    without = replace(run, recipe=run.recipe.model_copy(update={"verl": others}))
    return (key.removeprefix("+"), run.recipe.verl[key]) in flatten(without.verl)
