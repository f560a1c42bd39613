"""What the Snakefile needs to know: the study, the files that its rules make, and the command that makes them."""

import importlib.util
import json
import logging
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from klrepro.data.gsm8k import find_file
from klrepro.data.models import check_folder
from klrepro.data.problems import SPLITS, split_file
from klrepro.errors import InputError
from klrepro.files import digest_of_value
from klrepro.hardware import detect_machine
from klrepro.paths import PACKAGE, PREPARED, WORKFLOW_ROOT, Folders, run_folder
from klrepro.recipe.choice import choose_study
from klrepro.recipe.load import differing_keys
from klrepro.recipe.plan import Plan, data_folder, make_plan
from klrepro.record.store import RunRecord, find_records
from klrepro.request import Request, read_request
from klrepro.terminal import errors_as_messages, say

REPORT_FILES = ("summary.json", "report.html", "report.md")

_SCHEDULER_CHATTER = ("Select jobs", "Execute ", "Touching output", "Using shell", "Conda environments")


@dataclass(frozen=True)
class Workflow:
    plan: Plan
    folders: Folders
    config: dict[str, Any]
    """The user's --config, with the chosen study filled in."""

    @property
    def results(self) -> Path:
        return self.folders.results / self.plan.study

    @property
    def logs(self) -> Path:
        return self.folders.scratch / self.plan.study / "logs"

    @property
    def failure_note(self) -> Path:
        return self.logs / "exit-code"

    @property
    def job_command(self) -> list[str]:
        return [sys.executable, "-m", "klrepro.jobs", "--config", json.dumps(self.config)]

    @property
    def problem_files(self) -> list[Path]:
        return [split_file(data_folder(self.plan.recipe.data), split) for split in SPLITS]

    @property
    def model_marker(self) -> Path:
        return PREPARED / f".model-{digest_of_value(self.plan.recipe.model.model_dump())[:12]}"

    def run_marker(self, arm: str, seed: int | str) -> Path:
        return self.results / run_folder(arm, seed) / ".done"

    @property
    def run_markers(self) -> list[Path]:
        return [self.run_marker(run.arm, run.seed) for run in self.plan.runs]

    @property
    def analysis_sources(self) -> list[Path]:
        code = [path for part in ("scoring", "analysis", "report") for path in (PACKAGE / part).glob("*.*")]
        return [WORKFLOW_ROOT / "eval/protocol.yaml", *sorted(code)]

    @property
    def reports(self) -> list[Path]:
        return [self.results / name for name in REPORT_FILES]

    def priority(self, arm: str, seed: int) -> int:
        """Earlier in the plan is higher."""
        return self.run_markers[::-1].index(self.run_marker(arm, seed))

    def is_worth_showing(self, message: logging.LogRecord) -> bool:
        """Once a job has stated the cause of its failure, Snakemake's account of the command would only bury it."""
        return not (self.failure_note.exists() or message.getMessage().startswith(_SCHEDULER_CHATTER))

    def exit_as_the_job_did(self) -> None:
        """Snakemake would exit with 1 for bad input too."""
        if self.failure_note.exists():
            raise SystemExit(int(self.failure_note.read_text()))


def plan_workflow(config: Mapping[str, Any]) -> Workflow:
    """For a config that names its study. Nothing is checked against the machine."""
    request = read_request(config)
    return Workflow(make_plan(config["study"], request.settings), request.folders, dict(config))


def open_workflow(config: Mapping[str, Any]) -> Workflow:
    with errors_as_messages():
        request = read_request(config)
        study, reason = choose_study(request.study, request.settings, detect_machine())
        workflow = plan_workflow({**config, "study": study})
        _check_inputs(workflow)
        _check_earlier_runs(workflow, request)
        workflow.failure_note.unlink(missing_ok=True)
        for marker in workflow.run_markers:
            if not RunRecord(marker.parent).is_finished():
                marker.unlink(missing_ok=True)
        _announce(workflow, reason)
        return workflow


def _check_inputs(workflow: Workflow) -> None:
    recipe = workflow.plan.recipe
    if recipe.data.name == "gsm8k" and workflow.folders.gsm8k:
        for split in ("train", "test"):
            find_file(workflow.folders.gsm8k, split)
    if folder := recipe.model.local_folder():
        check_folder(folder)
    missing = [name for name in ("vllm", "flash_attn") if not importlib.util.find_spec(name)]
    if recipe.hardware.device == "cuda" and missing:
        raise InputError(
            f"Training on GPUs needs {' and '.join(missing)}. Use ./run, or install requirements/vllm.txt and then "
            "requirements/flash-attn.txt with pip's --no-deps."
        )


def _check_earlier_runs(workflow: Workflow, request: Request) -> None:
    """The report takes in every run in the folder, so each must have the recipe that is asked for now."""
    for record in filter(RunRecord.is_finished, find_records(workflow.results)):
        old = record.read_manifest()
        same_run = request.settings | {"arms": [old.arm], "first_seed": old.seed, "seeds": 1}
        new = make_plan(workflow.plan.study, same_run).runs[0].config
        if changed := differing_keys(old.config["recipe"], new["recipe"]) or differing_keys(old.config, new):
            raise InputError(
                f"{record.folder} is a finished run of another recipe, which differs in: {', '.join(changed)}.\n"
                f"Go back to those settings, write elsewhere with results=DIR, or move {workflow.results} away."
            )


def _announce(workflow: Workflow, reason: str) -> None:
    plan = workflow.plan
    finished = sum(RunRecord(marker.parent).is_finished() for marker in workflow.run_markers)
    say(f"Study '{plan.study}': {plan.purpose}.\n{reason}")
    if workflow.folders.gsm8k and plan.recipe.data.name != "gsm8k":
        say("This study does not read gsm8k=. The smallest that does is study=pilot.")
    say(f"{finished} of {len(plan.runs)} runs are finished. Results go to {workflow.results}.")
