"""What an entry must share with the benchmark. The packaged study's file decides that, and no stored result does."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from klrepro.record.history import Step, series
from klrepro.record.manifest import Manifest, RunConfig
from klrepro.results.analysis.runs import RunResult
from klrepro.spec.load import load_recipe, load_study
from klrepro.spec.own_files import public_recipe
from klrepro.spec.recipe import Recipe
from klrepro.tasks.graders import find_grader
from klrepro.tasks.prepare import study_splits
from klrepro.tasks.problems import digest_of_splits
from klrepro.util.wording import listed
from klrepro.verl.config.method import task_changes
from klrepro.verl.config.run import Run
from klrepro.verl.metrics import SAMPLES

BENCHMARK_STUDY = "skill"


@dataclass(frozen=True)
class BenchmarkRules:
    study: str
    recipes: dict[str, Recipe]
    """The recipe of each packaged arm. The first arm poses the task."""
    seeds: list[int]
    model_revision: str
    """What the model's revision must have resolved to."""

    @classmethod
    def of(cls, name: str = BENCHMARK_STUDY, settings: Mapping[str, Any] | None = None) -> "BenchmarkRules":
        """Reads the rules from a study that pins its model to a commit."""
        study = load_study(name, settings or {})
        recipes = {arm: load_recipe(study, arm, settings or {}) for arm in [*study.arms, *study.variants]}
        return cls(study.name, recipes, sorted(study.seed_list), recipes[study.arms[0]].model.revision)

    @property
    def recipe(self) -> Recipe:
        return next(iter(self.recipes.values()))

    @cached_property
    def samples(self) -> int:
        """The training samples that each run draws."""
        run = self._posing_runs[self.seeds[0]]
        return run.steps * run.verl.samples_a_step

    @cached_property
    def problems(self) -> str:
        """The digest of all splits as they are asked, which covers the prompt, the system message and the examples."""
        return f"sha256:{digest_of_splits(study_splits(self.recipe.data))}"

    def is_entered_by(self, manifest: Manifest) -> bool:
        return self.study in (manifest.study, manifest.base)

    def is_packaged_non_entry(self, manifest: Manifest) -> bool:
        """Whether the run is of a packaged arm that is not meant to keep the rules, such as a control."""
        if manifest.study != self.study or manifest.study_file or manifest.arm not in self.recipes:
            return False
        packaged = self._run(self.recipes[manifest.arm], self.seeds[0])
        config = RunConfig.of(public_recipe(packaged.recipe), packaged.verl.tree)
        return bool(task_changes(config, self._posing_runs[packaged.seed]))

    def broken_by(self, runs: Sequence[RunResult], planned_seeds: Iterable[int]) -> list[str]:
        """Says why an arm's runs are no entry. The list is empty if they are one."""
        reasons = list(self._seed_faults(runs, planned_seeds))
        for run in runs:
            reasons += self._task_faults(run.manifest)
        reasons += self._sample_faults([run for run in runs if run.manifest.status == "complete"])
        return list(dict.fromkeys(reasons))

    @cached_property
    def _posing_runs(self) -> dict[int, Run]:
        return {seed: self._run(self.recipe, seed) for seed in self.seeds}

    def _run(self, recipe: Recipe, seed: int) -> Run:
        return Run(self.study, seed, recipe, changes=[], settings={})

    def _seed_faults(self, runs: Sequence[RunResult], planned_seeds: Iterable[int]) -> Iterator[str]:
        begun = {run.manifest.seed for run in runs}
        seeds = sorted(begun.union(planned_seeds))
        if seeds != self.seeds:
            yield f"Its seeds are {listed(seeds)}, and the benchmark's are {listed(self.seeds)}."
        for seed in sorted(set(seeds) - begun):
            yield f"Seed {seed} is planned, and has no record."
        for run in runs:
            manifest = run.manifest
            if manifest.status != "complete":
                yield f"Seed {manifest.seed} is {manifest.status}, after {len(run.steps)} of {manifest.steps} steps."

    def _task_faults(self, manifest: Manifest) -> Iterator[str]:
        seed = manifest.seed if manifest.seed in self.seeds else self.seeds[0]
        for change in task_changes(manifest.config, self._posing_runs[seed]):
            yield _differs(change.key, change.value, change.posed)
        if manifest.model.revision != self.model_revision:
            yield _differs("The model's revision", manifest.model.revision, self.model_revision)
        if manifest.dataset.revision != self.problems:
            yield _differs("The problems' digest", manifest.dataset.revision, self.problems)
        grader = find_grader(self.recipe.data.grader)
        if manifest.grader and manifest.grader.name == grader.name and manifest.grader.version != grader.version:
            yield _differs("The grader's version", manifest.grader.version, grader.version)

    def _sample_faults(self, runs: Sequence[RunResult]) -> Iterator[str]:
        """Counts what the record says was drawn, so also the groups that a filter dropped and the abandoned steps."""
        others = [run for run in runs if _drawn_in(run.all_steps) != self.samples]
        if not others:
            return
        seeds = listed(run.manifest.seed for run in others)
        subject = f"Seed {seeds}" if len(others) == 1 else f"Seeds {seeds}"
        counts = [f"{_drawn_in(run.all_steps):,}" for run in others]
        drawn = counts[0] if len(set(counts)) == 1 else listed(counts)
        yield f"{subject} drew {drawn} samples, and the benchmark draws {self.samples:,} a run."
        for run in others:
            if abandoned := _drawn_in([step for step in run.all_steps if step.abandoned]):
                yield f"Seed {run.manifest.seed} drew {abandoned:,} of them in steps that a rollback or a resume undid."


def _drawn_in(steps: Sequence[Step]) -> int:
    return round(sum(series(steps, SAMPLES)))


def _differs(what: str, value: object, posed: object) -> str:
    return f"{what} is {_shown(value)}, and the benchmark's is {_shown(posed)}."


def _shown(value: object) -> str:
    return "not set" if value is None else repr(value)
