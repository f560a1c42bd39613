"""From a study's name and the user's settings to the list of runs."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from klrepro.machine.arithmetic import arithmetic_of
from klrepro.machine.hardware import has_bfloat16
from klrepro.results.claims.protocol import load_protocol
from klrepro.run.plan.reward_check import check_reward
from klrepro.spec.load import flatten, load_packaged_study, load_recipe, load_study, parameters_among
from klrepro.spec.lookup import check_helpers_differ, own_function
from klrepro.spec.own_files import own_algorithm, public_recipe, without_paths
from klrepro.spec.recipe import Effect, Recipe
from klrepro.spec.reward_terms import parse_reward
from klrepro.spec.study import Cell, ReportOptions, StudySpec
from klrepro.tasks.prepare import check_task, data_folder
from klrepro.util.errors import HOW_TO_INSTALL_TRAINING, InputError
from klrepro.util.files import digest_of_value
from klrepro.util.paths import Folders, public_path, study_folder
from klrepro.verl.algorithm_trial import try_algorithms
from klrepro.verl.config.checks import check_recipe, check_settings_take_effect, hardware_obstacle
from klrepro.verl.config.keys import has_verl
from klrepro.verl.config.run import Run
from klrepro.verl.config.sameness import check_arms_differ, recipe_differences
from klrepro.verl.config.translate import Settings

_WITH_PATHS = ("model.name", "data.source", "data.test_source", "data.grader", "reward", "advantage", "loss")
_MOST_FAULTS = 200
# The ways in which an error names the setting that it is about.
_NAMED_KEY = re.compile(
    r"Unknown key '\+?(?P<unknown>[^']+)'|\bverl\.\+?(?P<verl>[\w.]*\w)|^In [^:]*: (?P<invalid>[\w.]+): "
)


@dataclass(frozen=True)
class Plan:
    """A study's runs, in the order in which they start."""

    study: str
    base: str | None
    purpose: str
    runs: list[Run]
    not_run: dict[str, str]
    """A sweep's arms that cannot run, and why."""
    report: ReportOptions = field(default_factory=ReportOptions)
    study_file: str | None = None
    cells: dict[str, Cell] = field(default_factory=dict)
    """A grid's cell for each arm."""

    @property
    def folder(self) -> Path:
        return study_folder(self.study, self.base)

    @property
    def title(self) -> str:
        over = f" over '{self.base}'" if self.base else ""
        return f"Study '{self.study}'{over}: {self.purpose}"

    @property
    def recipe(self) -> Recipe:
        """The first run's recipe, for what all runs share: the model, the problems and the hardware."""
        return self.runs[0].recipe

    @property
    def runs_for_a_verdict(self) -> list[Run]:
        """The runs of the arms that a claim is about. The others are baselines."""
        arms = load_protocol().arms_with_a_claim(self.study, self.base)
        return [run for run in self.runs if run.arm in arms]

    def record_folder(self, run: Run, folders: Folders) -> Path:
        return folders.results / self.folder / run.folder

    def scratch_folder(self, run: Run, folders: Folders) -> Path:
        """The run's place in scratch. It holds a folder for each id that the run has had."""
        return folders.scratch / self.folder / run.folder


@dataclass(frozen=True)
class Faults:
    """All that is wrong with a user's settings."""

    by_key: dict[str, str]
    other: str | None
    """A fault that is no single setting's, and that ended the search."""
    plan: Plan | None
    """The plan without the faulty settings."""


def make_plan(study_name: str, settings: Mapping[str, Any] | None = None, left_out: Collection[str] = ()) -> Plan:
    """Plans a study under the user's settings, and refuses one that could not run.

    The arms that a claim is about go first. Otherwise runs go seed by seed, for an early whole comparison.
    """
    settings = settings or {}
    study = load_study(study_name, settings)
    recipes = {arm: _recipe_for_this_machine(study, arm, settings, left_out) for arm in study.arms}
    if not has_verl() and any(key.lstrip("+").startswith("verl.") for key, _ in flatten(settings)):
        raise InputError(f"A verl. setting is checked against verl, which is not installed. {HOW_TO_INSTALL_TRAINING}")
    _check_arms_go_together(recipes.values())
    not_run = _arms_that_cannot_run(study, recipes)

    first_runs = []
    for arm, recipe in recipes.items():
        if arm not in not_run:
            as_written = _recipe_for_this_machine(study, arm, {}, left_out)
            changes = recipe_differences(as_written, recipe, Effect.MEMORY)
            first_runs.append(Run(arm, study.seed_list[0], recipe, changes, _given_values(settings, changes, recipe)))
    _check_arms(study, first_runs, settings)  # one seed stands for all

    runs = list(first_runs)
    for seed in study.seed_list[1:]:
        runs += [replace(run, seed=seed) for run in first_runs]
    with_a_claim = load_protocol().arms_with_a_claim(study.name, study.base)
    runs.sort(key=lambda run: run.arm not in with_a_claim)
    return Plan(study.name, study.base, study.purpose, runs, not_run, study.report, study.file, study.cells)


def check_run(run: Run) -> None:
    check_task(run.recipe.data)
    check_reward(run.recipe)
    _check_helpers(run.recipe)
    check_recipe(run.recipe, run.verl)


def plan_naming_all_faults(study: str, settings: Mapping[str, Any]) -> Plan:
    """Does what `make_plan` does, but a refusal names every faulty setting. It also tries the user's algorithms."""
    faults = find_faults(study, settings)
    messages = list(faults.by_key.values())
    if faults.other:
        messages.append(faults.other)
    if faults.plan and not messages:
        first_seed = faults.plan.runs[0].seed
        try_algorithms([run for run in faults.plan.runs if run.seed == first_seed])
        return faults.plan
    if len(messages) == 1:
        raise InputError(messages[0])
    raise InputError(f"There are {len(messages)} faults:" + "".join(f"\n- {message}" for message in messages))


def find_faults(study: str, settings: Mapping[str, Any]) -> Faults:
    """Finds the faulty settings, by leaving each one out and making the plan again."""
    by_key: dict[str, str] = {}
    while len(by_key) < _MOST_FAULTS:
        try:
            return Faults(by_key, other=None, plan=make_plan(study, settings, by_key))
        except InputError as error:
            message = str(error)
        if message in by_key.values():  # leaving that key out did not help
            others = {key: fault for key, fault in by_key.items() if fault != message}
            return Faults(others, other=message, plan=None)
        key = _key_named_in(message)
        if key is None or key in by_key:
            return Faults(by_key, other=message, plan=None)
        by_key[key] = message
    return Faults(by_key, other="There may be more.", plan=None)


def _recipe_for_this_machine(
    study: StudySpec, arm: str, settings: Mapping[str, Any], left_out: Collection[str]
) -> Recipe:
    """An arm's recipe, with the arithmetic that 'auto' is here, and the precision that 'fastest' is, for the record."""
    recipe = load_recipe(study, arm, settings, left_out)
    recipe = recipe.model_copy(update={"arithmetic": arithmetic_of(recipe)})
    if recipe.precision != "fastest":
        return recipe
    is_fast = recipe.hardware.device == "cuda" or has_bfloat16()
    return recipe.model_copy(update={"precision": "bfloat16" if is_fast else "float32"})


def _check_arms_go_together(recipes: Collection[Recipe]) -> None:
    starts = {
        (recipe.model.name, recipe.model.revision, data_folder(recipe.data), recipe.hardware) for recipe in recipes
    }
    if len(starts) > 1:
        raise InputError("The arms of a study must share their model, their problems and their hardware.")
    if len({digest_of_value(recipe.model.chat_template_arguments) for recipe in recipes}) > 1:
        raise InputError("The arms of a study must share model.chat_template_arguments, which decide their prompts.")
    if len({recipe.arithmetic for recipe in recipes}) > 1:
        raise InputError("The arms of a study must share their arithmetic, which decides the starting model.")
    if len({recipe.eval_only for recipe in recipes}) > 1:
        raise InputError("An arm with eval_only cannot go with arms that train. Each of those evaluates the start too.")


def _arms_that_cannot_run(study: StudySpec, recipes: Mapping[str, Recipe]) -> dict[str, str]:
    """The obstacle of each such arm. Only a sweep goes on without some of its arms."""
    obstacles = {}
    for arm, recipe in recipes.items():
        if obstacle := hardware_obstacle(recipe):
            obstacles[arm] = obstacle
    can_go_on = bool(study.variants) and len(obstacles) < len(recipes)
    if obstacles and not can_go_on:
        first, *_ = obstacles.values()
        raise InputError(first)
    return obstacles


def _check_arms(study: StudySpec, runs: Sequence[Run], settings: Mapping[str, Any]) -> None:
    """Makes the checks that need verl's config. `runs` has one run of each arm."""
    for run in runs:
        check_run(run)
    if "lora.alpha" in settings and not any(run.recipe.lora.rank for run in runs):
        raise InputError("lora.alpha would have no effect without an adapter. Set lora.rank, or leave lora.alpha out.")
    given = parameters_among(settings if "arms" in settings else study.recipe | dict(settings))
    if given and not any(own_algorithm(run.recipe) for run in runs):
        raise InputError(
            f"No function names the parameter '{given[0]}': no arm has an advantage or a loss of your own."
        )
    if study.report.departures_from:
        load_packaged_study(study.report.departures_from)  # a wrong name is refused now, and not when a run starts
    if has_verl():
        check_settings_take_effect(runs, has_all_arms="arms" not in settings)
    check_arms_differ(runs)


def _check_helpers(recipe: Recipe) -> None:
    """One process loads the advantage, the reward and the grader, and a trial loads the advantage and the loss."""
    files = [function.file for function in own_algorithm(recipe).values()]
    if files:
        files += [term.file for term in parse_reward(recipe.reward) if term.file]
        if grader := own_function(recipe.data.grader):
            files.append(grader.file)
        check_helpers_differ(files)


def _given_values(settings: Mapping[str, Any], changes: list[str], recipe: Recipe) -> Settings:
    """The user's values for `changes`, without any path of this machine."""
    given = {}
    for key, value in flatten(settings):
        if key.replace("+verl.", "verl.+") in changes:
            given[key] = without_paths(value)
    public = dict(flatten(public_recipe(recipe, public_path).model_dump()))
    return given | {key: public[key] for key in _WITH_PATHS if key in changes}


def _key_named_in(message: str) -> str | None:
    match = _NAMED_KEY.search(message)
    if match is None:
        return None
    return match["unknown"] or match["invalid"] or f"verl.{match['verl']}"
