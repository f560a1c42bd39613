"""From a study's name and the user's settings to the list of runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from klrepro.errors import InputError
from klrepro.paths import PREPARED, run_folder
from klrepro.recipe.checks import check_recipe
from klrepro.recipe.compose import VerlConfig, compose_verl_config
from klrepro.recipe.load import differing_keys, load_recipe, load_study
from klrepro.recipe.schema import Data, Recipe


@dataclass(frozen=True)
class Run:
    study: str
    arm: str
    seed: int
    recipe: Recipe
    verl: VerlConfig
    changes: list[str]
    """The keys in which the user's settings depart from the study as it is written."""

    @property
    def folder(self) -> Path:
        return run_folder(self.arm, self.seed)

    @property
    def steps_per_epoch(self) -> int:
        return self.recipe.data.train // self.verl["data"]["train_batch_size"]

    @property
    def steps(self) -> int:
        whole = self.steps_per_epoch * self.verl["trainer"]["total_epochs"]
        return min(whole, self.verl["trainer"]["total_training_steps"] or whole)

    @property
    def epochs(self) -> int:
        return epoch_of(self.steps, self.steps_per_epoch)

    @property
    def config(self) -> dict[str, Any]:
        """What the record holds: everything that decides the run, and no path of the machine."""
        recipe = self.recipe.model_dump()
        recipe["model"]["name"] = self.recipe.model.public_name()
        return {"recipe": recipe, "verl": self.verl}


@dataclass(frozen=True)
class Plan:
    study: str
    purpose: str
    runs: list[Run]

    @property
    def recipe(self) -> Recipe:
        """For what all runs share: the model, the problems and the hardware."""
        return self.runs[0].recipe


def make_plan(study_name: str, settings: Mapping[str, Any] | None = None) -> Plan:
    """Runs go seed by seed, so that the first whole comparison arrives early."""
    settings = settings or {}
    study = load_study(study_name, settings)
    recipes = {arm: load_recipe(study, arm, settings) for arm in study.arms}
    if len({(r.model.name, r.model.revision, data_folder(r.data), r.hardware) for r in recipes.values()}) > 1:
        raise InputError("The arms of a study must share their model, their problems and their hardware.")
    runs = []
    for seed in range(study.first_seed, study.first_seed + study.seeds):
        for arm, recipe in recipes.items():
            verl = compose_verl_config(recipe, seed, recipe.model.public_name(), data_folder(recipe.data))
            check_recipe(recipe, verl)
            changes = differing_keys(load_recipe(study, arm, {}).model_dump(), recipe.model_dump())
            runs.append(Run(study_name, arm, seed, recipe, verl, changes))
    return Plan(study_name, study.purpose, runs)


def epoch_of(step: int, steps_per_epoch: int) -> int:
    """Steps and epochs count from 1; step 0 and epoch 0 are the time before training."""
    return -(-step // steps_per_epoch)


def data_folder(data: Data) -> Path:
    return PREPARED / f"{data.name}-{data.train}-{data.dev}-{data.test}"
