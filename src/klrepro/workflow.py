"""What the Snakefile needs to know: the study, the files that its rules make, and the command that makes them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from klrepro.data.gsm8k import find_file
from klrepro.data.models import check_folder
from klrepro.data.problems import SPLITS, split_file
from klrepro.files import digest_of_value
from klrepro.hardware import detect_machine
from klrepro.paths import PACKAGE, PREPARED, WORKFLOW_ROOT, Folders, run_folder
from klrepro.prerequisites import require_software, without_missing_engines
from klrepro.recipe.choice import choose_study
from klrepro.recipe.plan import Plan, data_folder, make_plan
from klrepro.record.roster import Roster, read_roster, write_roster
from klrepro.record.store import RunRecord, find_records
from klrepro.request import Request, read_request
from klrepro.scheduling import Jobs
from klrepro.share.client import HOW_TO_LOG_IN, Target, has_login, mode
from klrepro.terminal import errors_as_messages, say
from klrepro.train.opening import check_same_recipe

REPORT_FILES = ("summary.json", "report.html", "report.md")


@dataclass(frozen=True)
class Workflow:
    plan: Plan
    folders: Folders
    config: dict[str, Any]
    """The user's --config, with the chosen study filled in."""

    @property
    def results(self) -> Path:
        return self.folders.results / self.plan.folder

    @property
    def jobs(self) -> Jobs:
        return Jobs(self.config, self.folders.scratch / self.plan.folder / "logs")

    @property
    def problem_files(self) -> list[Path]:
        return [split_file(data_folder(self.plan.recipe.data), split) for split in SPLITS]

    @property
    def model_marker(self) -> Path:
        """One for each set of inputs. When a job runs only for changed inputs, Snakemake skips what is below it."""
        inputs = [self.plan.recipe.model.model_dump(), *map(str, self.problem_files)]
        return PREPARED / f".model-{digest_of_value(inputs)[:12]}"

    def run_marker(self, arm: str, seed: int | str) -> Path:
        return self.results / run_folder(arm, seed) / ".done"

    @property
    def run_markers(self) -> list[Path]:
        return [self.run_marker(run.arm, run.seed) for run in self.plan.runs]

    @property
    def evaluation_marker(self) -> Path:
        return self.results / "evaluations/.done"

    @property
    def analysis_sources(self) -> list[Path]:
        code = [path for part in ("scoring", "analysis", "report") for path in (PACKAGE / part).glob("*.*")]
        return [*sorted(WORKFLOW_ROOT.glob("eval/*.yaml")), WORKFLOW_ROOT / "recipes/post.yaml", *sorted(code)]

    @property
    def reports(self) -> list[Path]:
        return [self.results / name for name in REPORT_FILES]

    @property
    def products(self) -> list[Path]:
        """A failed run leaves reports too, and Snakemake makes no missing input of a file that is there."""
        return [*self.run_markers, self.evaluation_marker, *self.reports]

    def priority(self, arm: str, seed: int) -> int:
        """Earlier in the plan is higher."""
        return self.run_markers[::-1].index(self.run_marker(arm, seed))

    def write_roster(self) -> None:
        """The runs that are asked for now, and those that earlier commands began."""
        with errors_as_messages():
            manifests = [record.read_manifest() for record in find_records(self.results)]
            planned = [(run.arm, run.seed) for run in self.plan.runs]
            runs = [*planned, *((manifest.arm, manifest.seed) for manifest in manifests)]
            old = read_roster(self.results)
            arms = [arm for arm in dict.fromkeys([*old.seeds, *dict(runs)]) if arm in dict(runs)]
            seeds = {arm: sorted({seed for name, seed in runs if name == arm}) for arm in arms}
            not_run = {arm: why for arm, why in (old.not_run | self.plan.not_run).items() if arm not in seeds}
            write_roster(self.results, Roster(seeds=seeds, not_run=not_run))

    def live_target(self) -> Target | None:
        """Where to log while training: only on request, and only with a login or offline."""
        request = read_request(self.config)
        return request.target if request.logs_live and _can_log() else None


def plan_workflow(config: Mapping[str, Any]) -> Workflow:
    """For a config that names its study. Nothing is checked against the machine."""
    request = read_request(config)
    plan = without_missing_engines(make_plan(config["study"], request.settings))
    return Workflow(plan, request.folders, dict(config))


def open_workflow(config: Mapping[str, Any]) -> Workflow:
    with errors_as_messages():
        request = read_request(config)
        study, reason = choose_study(request.study, request.settings, detect_machine())
        workflow = plan_workflow({**config, "study": study})
        _check_inputs(workflow)
        _check_earlier_runs(workflow, request)
        for marker in workflow.run_markers:
            if not RunRecord(marker.parent).is_finished():
                marker.unlink(missing_ok=True)
        _announce(workflow, reason)
        return workflow


def _can_log() -> bool:
    return mode() == "offline" or (mode() == "online" and has_login())


def _check_inputs(workflow: Workflow) -> None:
    recipe = workflow.plan.recipe
    if recipe.data.name == "gsm8k" and workflow.folders.gsm8k:
        for split in ("train", "test"):
            find_file(workflow.folders.gsm8k, split)
    if folder := recipe.model.local_folder():
        check_folder(folder)
    require_software(recipe)


def _check_earlier_runs(workflow: Workflow, request: Request) -> None:
    """The report takes in every run in the folder, so each must have the recipe that is asked for now."""
    planned = {(run.arm, run.seed): run for run in workflow.plan.runs}
    for record in filter(RunRecord.has_progress, find_records(workflow.results)):
        old = record.read_manifest()
        same_run = request.settings | {"arms": [old.arm], "first_seed": old.seed, "seeds": 1}
        check_same_recipe(record, planned.get((old.arm, old.seed)) or make_plan(workflow.plan.study, same_run).runs[0])


def _announce(workflow: Workflow, reason: str) -> None:
    plan = workflow.plan
    finished = sum(RunRecord(marker.parent).is_finished() for marker in workflow.run_markers)
    say(f"{plan.title}.\n{reason}")
    if workflow.folders.gsm8k and plan.recipe.data.name != "gsm8k":
        say("This study does not read gsm8k=. The smallest that does is study=pilot.")
    for arm, obstacle in plan.not_run.items():
        say(f"Not run: {arm}. {obstacle}")
    if read_request(workflow.config).logs_live and not workflow.live_target():
        say(f"Nothing is sent to W&B, since there is no login. {HOW_TO_LOG_IN}")
    say(f"{finished} of {len(plan.runs)} runs are finished. Results go to {workflow.results}.")
