"""Sees one run through: opens its record, has it trained, and closes the record only if it is whole."""

import contextlib
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from klrepro.machine.hardware import Machine, detect_machine
from klrepro.machine.leases import lease_for
from klrepro.models.prepare import PreparedModel
from klrepro.record.answers import check_answers, graded, read_answers
from klrepro.record.events import EpochEvaluationEvent, NoFlashAttnEvent, StoppedEvent
from klrepro.record.manifest import Manifest
from klrepro.record.scores import scorer_version_for_a_new_run, strict_share
from klrepro.record.store import RunRecord
from klrepro.record.study_folder import list_records, start_event
from klrepro.run.evaluation.in_study import answer_in_study, as_in_training
from klrepro.run.plan.describe import what_the_start_decides
from klrepro.run.plan.runs import Plan
from klrepro.run.plan.timing import known_paces, measured_save_seconds
from klrepro.run.supervisor.attempts import Tell, see_through
from klrepro.run.supervisor.extension import check_extension, is_extension, reopen, set_aside_shorter_export
from klrepro.run.supervisor.launcher import Launcher
from klrepro.run.supervisor.preflight import WITHOUT_FLASH_ATTN, check_start
from klrepro.run.supervisor.records import copy_start, keep_code, new_manifest, open_record, setup_changes
from klrepro.spec.schedules import epoch_of
from klrepro.tasks import SCORER_VERSION
from klrepro.tasks.graders import find_grader
from klrepro.tasks.prepare import data_folder
from klrepro.tasks.problems import EVALUATED_SPLITS, Splits, read_splits
from klrepro.util.errors import KlreproError
from klrepro.util.files import locked
from klrepro.util.paths import Folders
from klrepro.util.terminal import duration, teller
from klrepro.verl.config.run import Run
from klrepro.verl.config.speed import settings_without_flash_attn
from klrepro.verl.config.translate import Settings
from klrepro.verl.scratch import Scratch

_LOCK_PATIENCE_SECONDS = 15  # for the job of a killed Snakemake to notice and clean up
_KEEPS_ITS_GRADER = (
    "This study keeps the grader that it began with, and a newer one pays fewer wrong answers. "
    "For that one, start it again with results=DIR."
)

Watcher = Callable[[RunRecord, Scratch, Tell], contextlib.AbstractContextManager[object]]
"""Makes a context that is entered for as long as a run trains, such as the live log to W&B."""


def supervise_run(
    plan: Plan,
    run: Run,
    model: PreparedModel,
    folders: Folders,
    watcher: Watcher | None = None,
    *,
    cluster: str | None = None,
    is_smoke_test: bool = False,
) -> None:
    """Starts, resumes or extends a run, and returns once it has ended. A finished run is left as it is."""
    record = RunRecord(plan.record_folder(run, folders))
    scratch_parent = plan.scratch_folder(run, folders)
    if is_smoke_test:
        label = f"smoke test of {run.arm}"
        pause_after = run.steps - 1
    else:
        label = f"run {plan.runs.index(run) + 1}/{len(plan.runs)} {run.arm} seed {run.seed}"
        pause_after = 0
    tell = teller(label)

    checks_began = time.time()
    splits = read_splits(data_folder(run.recipe.data))
    whole_machine = detect_machine()
    passed_checks = folders.scratch / plan.folder / ".checked"
    stop_ids = check_start(run, model, splits, whole_machine, scratch_parent, passed_checks)
    with_sdpa = {} if run.recipe.eval_only else settings_without_flash_attn(run.recipe, run.verl.flat)
    find_grader(run.recipe.data.grader).check_ready()
    seconds_of_checks = time.time() - checks_began

    refusal = f"Another command is training {record.folder}. Wait for it, or end it."
    with (
        locked(record.lock, _LOCK_PATIENCE_SECONDS, refusal),
        lease_for(run.recipe.hardware, whole_machine, tell) as machine,
    ):
        began = time.time() - seconds_of_checks  # a wait for the cards is no part of the start
        if record.is_finished() and not is_extension(record, run):
            return
        scorer_version = scorer_version_for_a_new_run(record.study_folder)
        fresh = new_manifest(plan, run, model, splits, machine, scorer_version)
        manifest, scratch = _open(record, run, fresh, scratch_parent, tell)
        if run.recipe.eval_only:
            # The answers wait outside the run's own scratch folder, so that the next command continues them.
            _evaluate_start(run, record, model, splits, machine, scratch_parent / manifest.start_id, tell)
            tell(_describe_end(close_record(record, manifest, run, splits, scratch)))
            return
        if not record.history().events:
            _share_start(record, manifest, scratch_parent, tell)
        if with_sdpa:
            _note_missing_flash_attn(record, with_sdpa, tell)
        tell(f"starting verl; its log is {scratch.log}")
        changes = setup_changes(manifest, fresh)
        if changes:
            tell(f"These differ from the run's start, which the record will say: {', '.join(changes)}.")
        try:
            launcher = Launcher(label, run, record, scratch, model.folder, stop_ids, machine, cluster, began=began)
            launcher.save_seconds = measured_save_seconds(run, known_paces(plan, machine, folders))
            launcher.explain_start = partial(what_the_start_decides, plan)
            with watcher(record, scratch, tell) if watcher else contextlib.nullcontext():
                see_through(run, record, scratch, launcher, tell, changes, pause_after)
                manifest = close_record(record, manifest, run, splits, scratch)
        except KlreproError as error:
            raise type(error)(f"{label} failed. {error}\nThe log is {scratch.log}") from error
    export = f"; its actor is in {scratch.export}" if scratch.export.exists() and not is_smoke_test else ""
    tell(_describe_end(manifest) + export)


def close_record(record: RunRecord, manifest: Manifest, run: Run, splits: Splits, scratch: Scratch) -> Manifest:
    """Checks that the record is whole, and then writes into its manifest that the run has ended."""
    history = record.history()
    stopped = history.last(StoppedEvent)
    check_whole(record, run, splits, stopped.step - 1 if stopped else run.steps)
    # Before the manifest: once that says finished, nothing would come back to free them.
    if not run.recipe.running.keep_checkpoints:
        scratch.free_checkpoints()
    ending = {"status": "stopped" if stopped else "complete", "seconds": history.seconds, "files": record.checksums()}
    closed = manifest.model_copy(update=ending)
    record.write_manifest(closed)
    return closed


def check_whole(record: RunRecord, run: Run, splits: Splits, last_step: int) -> None:
    """Requires each step up to `last_step` exactly once, and each answer of each evaluation."""
    steps = [step.number for step in record.steps()]
    if steps != list(range(1, last_step + 1)):
        raise KlreproError(f"The record has {len(steps)} steps, and should have each of {last_step} once.")
    schedule = run.evaluation_schedule
    for split in EVALUATED_SPLITS:
        for step in filter(schedule.is_due, [0, *steps]):
            if schedule.ends_an_epoch(step):
                epoch = epoch_of(step, schedule.steps_per_epoch)
                path = record.answers_file(split, epoch)
                when = f"epoch {epoch}"
            else:
                path = record.mid_epoch_answers_file(split, step)
                when = f"step {step}"
            answers = read_answers(path) if path.exists() else []
            check_answers(answers, [problem.id for problem in splits[split]], f"{split} at {when}")


def _open(record: RunRecord, run: Run, fresh: Manifest, scratch_parent: Path, tell: Tell) -> tuple[Manifest, Scratch]:
    """Opens the record, also that of a finished run which is to get more epochs."""
    if is_extension(record, run):
        check_extension(record, run, scratch_parent)
        reopen(record, fresh)
    manifest, scratch = open_record(record, run, fresh, scratch_parent)
    if not record.has_progress():
        keep_code(record, run, tell)
    if manifest.scorer_version < SCORER_VERSION:
        tell(_KEEPS_ITS_GRADER)
    set_aside_shorter_export(record, scratch, run.steps)
    return manifest, scratch


def _share_start(record: RunRecord, manifest: Manifest, scratch_parent: Path, tell: Tell) -> None:
    """Copies the starting model's answers from another run of the study, if one has them."""
    # A run that was interrupted before its first step has left its record under scratch.
    set_aside = [RunRecord(folder) for folder in sorted(scratch_parent.glob("*/record"))]
    if source := copy_start(record, manifest, [*list_records(record.study_folder), *set_aside]):
        tell(f"the starting model's answers are copied from {source.arm} seed {source.seed}")


def _note_missing_flash_attn(record: RunRecord, settings: Settings, tell: Tell) -> None:
    if not record.history().last(NoFlashAttnEvent):
        record.append_event(NoFlashAttnEvent(step=len(record.steps()), settings=settings))
    tell(WITHOUT_FLASH_ATTN)


def _evaluate_start(
    run: Run, record: RunRecord, model: PreparedModel, splits: Splits, machine: Machine, scratch: Path, tell: Tell
) -> None:
    """Does all the work of a run with eval_only, without verl."""
    manifest = record.read_manifest()
    record.append_event(start_event(manifest))
    grader = find_grader(run.recipe.data.grader, manifest.scorer_version)
    problems = []
    for split in EVALUATED_SPLITS:
        problems += splits[split]
    gpu = machine.gpus[0] if machine.gpus else None
    evaluation = as_in_training(run, model, problems, problems[0].examples, gpu)
    answers = {answer.id: answer for answer in answer_in_study(evaluation, scratch, tell)}
    strict = {}
    for split in EVALUATED_SPLITS:
        of_split = graded([answers[problem.id] for problem in splits[split]], splits[split], grader, split)
        record.write_answers(split, 0, of_split)
        strict[split] = strict_share(of_split, manifest.scorer_version)
    record.append_event(EpochEvaluationEvent(step=0, epoch=0, strict=strict))
    shown = ["dev"] if run.recipe.running.hide_test else EVALUATED_SPLITS
    tell("  ".join(f"{split} {strict[split]:.1%}" for split in shown))


def _describe_end(manifest: Manifest) -> str:
    return f"{manifest.status} after {duration(manifest.seconds or 0)}"
