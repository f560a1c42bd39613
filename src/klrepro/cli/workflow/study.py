"""A planned study with its files. The Snakefile plans it once, and the jobs read it from a file."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from klrepro.cli.workflow.scheduling import Jobs
from klrepro.machine.arithmetic import arithmetic_of
from klrepro.machine.hardware import Machine, detect_machine
from klrepro.models.prepare import PreparedModel
from klrepro.record.store import RunRecord
from klrepro.record.study_folder import FINDING, find_records, read_planned_runs, write_planned_runs
from klrepro.run.evaluation.in_study import prepare_study_model
from klrepro.run.plan.choice import without_missing_engines
from klrepro.run.plan.describe import cost_as_text
from klrepro.run.plan.estimate import estimate_cost, one_of_each_arm
from klrepro.run.plan.fit import describe_fit, fit_study
from klrepro.run.plan.runs import Plan, plan_naming_all_faults
from klrepro.run.supervisor.extension import is_extension
from klrepro.run.supervisor.smoke_test import SmokeTest
from klrepro.spec.request import Request, WandbTarget, read_request
from klrepro.tasks.prepare import data_folder, fingerprint_file, prepare_data
from klrepro.tasks.problems import SPLITS, split_file
from klrepro.tools.share.client import has_login, mode
from klrepro.util.errors import InputError
from klrepro.util.files import digest_of_value
from klrepro.util.paths import PACKAGE, PREPARED, WORKFLOW_ROOT, Folders, run_folder
from klrepro.util.terminal import duration, errors_as_messages, say
from klrepro.verl.config.algorithms import ALGORITHMS
from klrepro.verl.config.run import Run

_REPORT_FILES = ("summary.json", "report.html", "report.md", "tables/main.csv", "tables/main.tex")


@dataclass(frozen=True)
class Workflow:
    study: str
    """The name or the file of the study that was asked for, or else of the one that was chosen."""
    request: Request
    plan: Plan

    @classmethod
    def planned(cls, study: str, request: Request) -> "Workflow":
        """Plans the study. Nothing is checked against the machine."""
        workflow = cls(study, request, without_missing_engines(plan_naming_all_faults(study, request.settings)))
        kept = {key: value for key, value in _settings_of_old_runs(workflow).items() if key not in request.settings}
        return cls.planned(study, request.with_settings(kept)) if kept else workflow

    @property
    def folders(self) -> Folders:
        return self.request.folders

    @property
    def results(self) -> Path:
        return self.folders.results / self.plan.folder

    @cached_property
    def plan_file(self) -> Path:
        """The file that jobs read. It is named after its content, since two commands may share one study."""
        return self.folders.scratch / self.plan.folder / f"plans/{digest_of_value(self.as_json())[:12]}.json"

    @property
    def jobs(self) -> Jobs:
        return Jobs(self.folders.scratch / self.plan.folder / "logs", f"--plan={self.plan_file}")

    def as_json(self) -> str:
        return TypeAdapter(Workflow).dump_json(self, indent=1).decode()

    @property
    def data_folder(self) -> Path:
        return data_folder(self.plan.recipe.data)

    @property
    def problem_files(self) -> list[Path]:
        return [split_file(self.data_folder, split) for split in SPLITS]

    @property
    def model_marker(self) -> Path:
        return PREPARED / f".model-{digest_of_value(self.plan.recipe.model.model_dump())[:12]}"

    def prepare_problems(self) -> None:
        data = self.plan.recipe.data
        prepare_data(data, self.data_folder, self.folders.of_task(data.name))

    def refresh_problems(self) -> None:
        """Prepares the problems again if other code made them.

        The jobs that train call this. As an input of their rules, the fingerprint would rerun finished runs' jobs.
        """
        if not fingerprint_file(self.data_folder).exists():
            self.prepare_problems()

    def prepare_model(self) -> PreparedModel:
        return prepare_study_model(self.plan.recipe.model, self.results, say, arithmetic_of(self.plan.recipe))

    def record_of(self, run: Run) -> RunRecord:
        return RunRecord(self.plan.record_folder(run, self.folders))

    def extends(self, run: Run) -> bool:
        return is_extension(self.record_of(run), run)

    def run_marker(self, arm: str, seed: int | str) -> Path:
        return self.results / run_folder(arm, seed) / "status.txt"

    def run_log(self, arm: str, seed: int | str) -> Path:
        return self.jobs.logs / f"{arm}-{seed}.log"

    @property
    def records_by_log(self) -> dict[Path, RunRecord]:
        return {self.run_log(run.arm, run.seed): self.record_of(run) for run in self.plan.runs}

    @property
    def run_markers(self) -> list[Path]:
        return [self.run_marker(run.arm, run.seed) for run in self.plan.runs]

    @property
    def evaluation_marker(self) -> Path:
        return self.results / "evaluations/finished"

    @property
    def analysis_sources(self) -> list[Path]:
        """The files on whose change the report is made again."""
        code = [path for path in (PACKAGE / "results").rglob("*.*") if path.suffix != ".pyc"]
        code += [PACKAGE / "record/scores.py", *(PACKAGE / "tasks").rglob("*.py")]
        inputs = [*sorted(WORKFLOW_ROOT.glob("eval/*.yaml")), WORKFLOW_ROOT / "recipes/post.yaml"]
        return [*inputs, *self.results.glob(FINDING), *sorted(code)]

    @property
    def reports(self) -> list[Path]:
        return [self.results / name for name in _REPORT_FILES]

    @property
    def figures(self) -> list[Path]:
        return sorted(self.results.glob("figures/*.png"))

    @property
    def products(self) -> list[Path]:
        """All that `reproduce` waits for.

        The reports would not do: a failed run leaves them too, and Snakemake makes no missing input of such a file.
        """
        return [*self.run_markers, self.evaluation_marker, *self.reports]

    @property
    def unfinished_runs(self) -> list[Run]:
        return [run for run in self.plan.runs if not self.record_of(run).is_finished() or self.extends(run)]

    @property
    def smoke_tests(self) -> list[SmokeTest]:
        arms = one_of_each_arm([run for run in self.plan.runs if run.steps])
        return [SmokeTest(self.plan, arm, self.folders) for arm in arms]

    @property
    def pending_smoke_tests(self) -> list[Path]:
        """The markers that all runs wait for. An arm that has made a step here has shown that it can."""
        is_wanted = self.request.smoke_test
        if is_wanted is None:
            is_wanted = self.plan.recipe.hardware.device == "cuda"
        if not is_wanted:
            return []
        begun = {run.arm for run in self.plan.runs if self.record_of(run).has_progress()}
        return [test.marker for test in self.smoke_tests if test.arm not in begun and not test.marker.exists()]

    def cost_of_the_rest(self, machine: Machine, at_once: int | None = None) -> str:
        return cost_as_text(estimate_cost(self.plan, machine, self.folders, self.unfinished_runs, at_once))

    def check_time_limit(self, machine: Machine, minutes: int) -> None:
        """Refuses jobs that are too short to reach a checkpoint. Otherwise a run may take any number of them."""
        runs = self.unfinished_runs
        hours = estimate_cost(self.plan, machine, self.folders, runs).at_risk_hours if runs else None
        if hours and hours * 60 > minutes:
            raise InputError(
                f"A run would never finish: by the estimate, {duration(hours * 3600)} lie between two checkpoints, and "
                f"a job may take {duration(minutes * 60)}. Pass --set-resources train:runtime=MINUTES, or raise "
                "running.max_save_share."
            )

    def priority(self, arm: str, seed: int) -> int:
        """Ranks the runs for Snakemake, so that they start in the plan's order.

        Of a seed's runs that share the cores, those with groups go first, since they take longest.
        """
        runs = self.plan.runs
        if self.plan.recipe.running.threads and not self.plan.runs_for_a_verdict:
            runs = sorted(runs, key=lambda run: (run.seed, not ALGORITHMS[run.recipe.algorithm].has_groups))
        return [(run.arm, run.seed) for run in reversed(runs)].index((arm, seed))

    def priority_of_arm(self, arm: str) -> int:
        return self.priority(arm, one_of_each_arm(self.plan.runs)[arm].seed)

    def record_planned_runs(self) -> None:
        """Adds the runs to the study's plan. That only grows, or fewer seeds would pass part of it off as all."""
        with errors_as_messages():
            manifests = [record.read_manifest() for record in find_records(self.results)]
            old = read_planned_runs(self.results)
            runs = list(old.runs)
            runs += [(run.arm, run.seed) for run in self.plan.runs]
            runs += [(manifest.arm, manifest.seed) for manifest in manifests]
            seeds_of_arms = defaultdict(set)
            for arm, seed in runs:
                seeds_of_arms[arm].add(seed)
            seeds = {arm: sorted(its_seeds) for arm, its_seeds in seeds_of_arms.items()}
            not_run = {arm: why for arm, why in (old.not_run | self.plan.not_run).items() if arm not in seeds}
            write_planned_runs(self.results, old.model_copy(update={"seeds": seeds, "not_run": not_run}))

    def live_target(self) -> WandbTarget | None:
        """Where to log while training: only on request, and only with a login or offline."""
        return self.request.target if self.request.logs_live and _can_log() else None


def plan_workflow(config: Mapping[str, Any]) -> Workflow:
    """Plans the study that a config names, without a preflight."""
    request = fitted(read_request(config))
    if request.study is None:
        raise InputError("Name the study, as in --config study=paper.")
    return Workflow.planned(request.study, request)


def read_workflow(plan_file: Path) -> Workflow:
    return TypeAdapter(Workflow).validate_json(plan_file.read_bytes())


def fitted(request: Request) -> Request:
    """Turns `fit` into settings, which the records then hold as they hold the user's own."""
    if request.fit is None:
        return request
    study = request.study or "paper"
    settings = fit_study(study, request.settings, request.fit, detect_machine())
    say(describe_fit(settings))
    return replace(request.with_settings(settings), study=study, fit=None)


def _settings_of_old_runs(workflow: Workflow) -> dict[str, object]:
    """The settings under which the runs that have begun go on as they were."""
    settings: dict[str, object] = {}
    for record in filter(RunRecord.has_progress, find_records(workflow.results)):
        settings |= record.read_manifest().config.settings_to_go_on_with
    return {key: value for key, value in settings.items() if getattr(workflow.plan.recipe, key) != value}


def _can_log() -> bool:
    return mode() == "offline" or (mode() == "online" and has_login())
