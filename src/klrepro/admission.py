"""Before Snakemake runs any job: chooses the study, refuses what cannot run, and says what will and at what cost."""

import os
import re
from collections.abc import Mapping
from typing import Any

from klrepro.allocation import JOB_MINUTES, Allocation
from klrepro.analysis.prospects import describe_prospects, find_prospects
from klrepro.data.gsm8k import find_file
from klrepro.data.models import check_folder
from klrepro.errors import InputError
from klrepro.hardware import Machine, detect_machine
from klrepro.paths import run_folder
from klrepro.prerequisites import require_software, require_triton_toolchain
from klrepro.recipe.choice import choose_study
from klrepro.recipe.estimate import estimate_cost, one_of_each_arm, scratch_gb
from klrepro.recipe.footprint import Footprint
from klrepro.recipe.model_shape import shape_of
from klrepro.recipe.plan import make_plan
from klrepro.recipe.schema import Hardware
from klrepro.record.roster import read_roster
from klrepro.record.store import RunRecord, find_records
from klrepro.request import Request, read_request
from klrepro.room import check_disk, check_memory
from klrepro.scheduling import SCHEDULER_PID, TIME_LIMIT, Invocation
from klrepro.share.client import HOW_TO_LOG_IN
from klrepro.terminal import errors_as_messages, say
from klrepro.train.opening import check_same_recipe
from klrepro.workflow import Workflow, plan_workflow

_READ_AS_A_PATTERN = re.compile(r"[*?\[\]$]|::")


def open_workflow(config: Mapping[str, Any], invocation: Invocation) -> tuple[Workflow, Allocation]:
    with errors_as_messages():
        if invocation.is_inside_a_job:  # Snakemake reads the Snakefile again there
            os.environ[SCHEDULER_PID] = str(os.getpid())
            workflow = plan_workflow(config)
            return workflow, Allocation(workflow.plan.recipe.hardware, 1, is_submitted=True)
        request, machine = read_request(config), detect_machine()
        study, reason = _choose(request, machine, invocation)
        workflow = plan_workflow({**config, "study": study})
        hardware = workflow.plan.recipe.hardware
        _check_placement(workflow, request, invocation)
        _check_inputs(workflow)
        _check_earlier_runs(workflow, request)
        if invocation.submits_jobs:
            hardware = _for_a_job(workflow, machine, invocation.train_minutes or JOB_MINUTES)
        else:
            _check_memory(workflow, machine)
        if not invocation.is_dry_run:  # it may install vLLM
            require_software(workflow.plan.recipe)
        if hardware.device == "cuda" and not invocation.submits_jobs:
            require_triton_toolchain()
        here = 1 if request.cluster else machine.runs_at_once(hardware)
        at_once = _fit_to_disk(workflow, invocation.max_jobs if invocation.submits_jobs else here)
        for run in workflow.unfinished_runs:
            workflow.run_marker(run.arm, run.seed).unlink(missing_ok=True)
        _announce(workflow, reason, machine, at_once)
        return workflow, Allocation(hardware, at_once, invocation.submits_jobs)


def _choose(request: Request, machine: Machine, invocation: Invocation) -> tuple[str, str]:
    if not invocation.submits_jobs:
        return choose_study(request.study, request.settings, machine)
    if request.study is None:
        raise InputError("The jobs will run on other machines, so name the study, as in --config study=paper.")
    return request.study, "Each run is a job of the scheduler, and checks its node when it starts."


def _check_placement(workflow: Workflow, request: Request, invocation: Invocation) -> None:
    nodes, scratch = workflow.plan.recipe.hardware.nodes, workflow.folders.scratch.resolve()
    if nodes > 1 and not request.cluster:
        raise InputError(f"hardware.nodes={nodes} takes a Ray cluster. Start one, and pass ray=HOST:PORT.")
    if request.cluster and invocation.submits_jobs:
        raise InputError("ray= cannot go with a scheduler's profile. Start Ray inside one allocation, and run there.")
    if request.cluster and (found := _READ_AS_A_PATTERN.search(str(scratch))):
        raise InputError(f"On a cluster, verl would misread the '{found[0]}' in {scratch}. Pass another scratch=DIR.")


def _check_memory(workflow: Workflow, machine: Machine) -> None:
    """If the model's size is known before it is here. Each run checks again when it starts."""
    if shape := shape_of(workflow.plan.recipe.model):
        for run in one_of_each_arm(workflow.unfinished_runs).values():
            check_memory(Footprint(run.recipe, run.verl, shape), machine)


def _for_a_job(workflow: Workflow, machine: Machine, minutes: int) -> Hardware:
    """What a job must be given, which the user's settings may have raised above the recipe's figure."""
    workflow.check_time_limit(machine, minutes)
    os.environ[TIME_LIMIT] = str(minutes)  # each job checks again, once a rehearsal has timed a save
    hardware = workflow.plan.recipe.hardware
    needed_gb = estimate_cost(workflow.plan, machine, workflow.folders).host_memory_gb or 0
    return hardware.model_copy(update={"host_memory_gb": max(hardware.host_memory_gb, needed_gb)})


def _fit_to_disk(workflow: Workflow, at_once: int) -> int:
    """As many of them as the disk holds. Runs that start together would each see it still empty."""
    runs, shape = workflow.unfinished_runs, shape_of(workflow.plan.recipe.model)
    if not (runs and shape):
        return at_once
    scratch, least = workflow.folders.scratch, scratch_gb(runs, shape, 1)
    begun = [workflow.plan.scratch_folder(run, workflow.folders) for run in runs]
    spare = check_disk(scratch, least, [*begun, *(marker.parent for marker in workflow.pending_rehearsals)])
    counts = range(min(at_once, len(runs)), 0, -1)
    held = next(count for count in counts if scratch_gb(runs, shape, count) - least <= spare)
    if held < counts[0]:
        say(f"The disk of {scratch} holds the checkpoints of {held} runs at a time, though {counts[0]} could run.")
    return held


def _check_inputs(workflow: Workflow) -> None:
    recipe = workflow.plan.recipe
    if recipe.data.name == "gsm8k" and workflow.folders.gsm8k:
        for split in ("train", "test"):
            find_file(workflow.folders.gsm8k, split)
    if folder := recipe.model.local_folder():
        check_folder(folder)


def _check_earlier_runs(workflow: Workflow, request: Request) -> None:
    """The report takes in every run in the folder, so each must have the recipe that is asked for now."""
    planned = {(run.arm, run.seed): run for run in workflow.plan.runs}
    for record in filter(RunRecord.has_progress, find_records(workflow.results)):
        old = record.read_manifest()
        arms = [old.arm, *(arm for arm, _ in planned)]  # a setting may have its effect only in one of the others
        same_run = request.settings | {"arms": arms, "first_seed": old.seed, "seeds": 1}
        check_same_recipe(record, planned.get((old.arm, old.seed)) or make_plan(workflow.plan.study, same_run).runs[0])


def _announce(workflow: Workflow, reason: str, machine: Machine, at_once: int) -> None:
    plan = workflow.plan
    finished = len(plan.runs) - len(workflow.unfinished_runs)
    say(f"{plan.title}.\n{reason}")
    if workflow.folders.gsm8k and plan.recipe.data.name != "gsm8k":
        say("This study does not read gsm8k=. The smallest that does is study=pilot.")
    for arm, obstacle in plan.not_run.items():
        say(f"Not run: {arm}. {obstacle}")
    if read_request(workflow.config).logs_live and not workflow.live_target():
        say(f"Nothing is sent to W&B, since there is no login. {HOW_TO_LOG_IN}")
    say(f"{finished} of {len(plan.runs)} runs are finished. Results go to {workflow.results}.")
    asked_for = {(run.arm, run.seed) for run in plan.runs}
    earlier = [run for run in read_roster(workflow.results).runs if run not in asked_for]
    if waiting := [run for run in earlier if not RunRecord(workflow.results / run_folder(*run)).is_finished()]:
        say(
            f"{len(waiting)} runs that an earlier command planned stay in the plan, and hold back their arms' "
            "verdicts. For a smaller study, write elsewhere with results=DIR."
        )
    if finished < len(plan.runs):
        say(describe_prospects(plan, find_prospects(plan)))
        say(workflow.cost_of_the_rest(machine, at_once))
    if workflow.pending_rehearsals:
        say("First each arm is rehearsed at full size: two steps, a save, a resume, an export and an evaluation.")
