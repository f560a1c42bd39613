"""Opens a run's record. An old one is continued only by the recipe, model and problems that began it."""

import contextlib
import secrets
import shutil
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from pathlib import Path

from klrepro.machine.arithmetic import arithmetic_of
from klrepro.machine.hardware import Machine
from klrepro.models.prepare import PreparedModel
from klrepro.record.events import (
    MAY_CHANGE_AT_A_RESTART,
    EpochEvaluationEvent,
    OutOfMemoryEvent,
    RestartEvent,
    SetupChanges,
)
from klrepro.record.golds import describe_golds
from klrepro.record.manifest import Departure, GraderNote, Manifest, ReportNotes, Source
from klrepro.record.provenance import current_commit, hardware_used, installed_versions
from klrepro.record.store import RunRecord
from klrepro.record.study_folder import find_records
from klrepro.results.claims.protocol import protocol_hash
from klrepro.run.plan.runs import Plan
from klrepro.run.supervisor.launcher import clear_leftovers
from klrepro.spec.load import flatten, load_packaged_study, load_recipe
from klrepro.spec.own_files import check_files_unchanged, copy_code, own_code, public_recipe
from klrepro.spec.secrets import code_holds_a_secret
from klrepro.tasks.graders import NUMBER, find_grader
from klrepro.tasks.prepare import prompt_for_the_record
from klrepro.tasks.problems import EVALUATED_SPLITS, Splits, digest_of_splits
from klrepro.util.errors import InputError, KlreproError
from klrepro.verl.config.resolved import VerlConfig
from klrepro.verl.config.run import Run
from klrepro.verl.config.sameness import changed_since, for_greedy_answers, settings_in_effect
from klrepro.verl.config.translate import Settings
from klrepro.verl.scratch import Scratch

_MOST_CODE_BYTES = 2_000_000


def new_manifest(
    plan: Plan, run: Run, model: PreparedModel, splits: Splits, machine: Machine, scorer_version: int
) -> Manifest:
    grader = find_grader(run.recipe.data.grader, scorer_version)
    return Manifest(
        run_id=secrets.token_hex(6),
        study=plan.study,
        base=plan.base,
        purpose=plan.purpose,
        arm=run.arm,
        seed=run.seed,
        status="unfinished",
        steps=run.steps,
        epochs=run.epochs,
        problems={split: len(problems) for split, problems in splits.items()},
        skipped_each_epoch=run.skipped_each_epoch,
        model=Source(name=run.recipe.model.public_name(), revision=model.revision),
        dataset=Source(name=run.recipe.data.name, revision=f"sha256:{digest_of_splits(splits)}"),
        prompt=prompt_for_the_record(run.recipe.data),
        golds=describe_golds(splits) if run.recipe.data.source else {},
        config=run.config,
        config_hash=run.config.digest,
        changes=run.changes,
        settings=run.settings,
        study_file=plan.study_file,
        report=report_notes(plan, run),
        protocol_hash=protocol_hash(),
        scorer_version=scorer_version,
        grader=None if grader.name == NUMBER.name else GraderNote(name=grader.name, version=grader.version),
        versions=installed_versions(),
        hardware=hardware_used(machine, run.recipe.hardware),
        commit=current_commit(),
        started=datetime.now(UTC).isoformat(timespec="seconds"),
    )


def report_notes(plan: Plan, run: Run) -> ReportNotes:
    """What the study's file asks of its report. It goes into the record, since a later release may change the file."""
    options = plan.report
    departures = _departures(run, options.departures_from, options.reasons) if options.departures_from else []
    notes = ReportNotes(**options.model_dump(exclude={"reasons"}), departures=departures)
    cell = plan.cells.get(run.arm)
    if cell is None:
        return notes
    public = dict(flatten(public_recipe(run.recipe).model_dump()))  # a value may be a path
    values = {key: public.get(key, value) for key, value in cell.values.items()}
    sections = list(dict.fromkeys([*notes.sections, "grid"]))
    return notes.model_copy(update={"cell_of": cell.arm, "cell": values, "sections": sections})


def open_record(record: RunRecord, run: Run, new: Manifest, scratch_parent: Path) -> tuple[Manifest, Scratch]:
    """Continues the record if it has a step, and otherwise begins it with `new`. Returns the manifest that holds."""
    old = record.read_manifest() if record.exists() else None
    if old:
        clear_leftovers(Scratch(scratch_parent / old.run_id))
    _check_same_start(new, record.study_folder)
    if old and record.has_progress():
        check_same_recipe(record, run)
        return old, Scratch(scratch_parent / old.run_id)
    # It holds no step, so it may give way to other settings: those are often the cure for a failed start.
    if record.folder.exists() and any(record.folder.iterdir()):
        old_id = old.run_id if old else secrets.token_hex(6)
        aside = scratch_parent / old_id / "record"
        aside.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(record.folder, aside)
    record.write_manifest(new)
    return new, Scratch(scratch_parent / new.run_id)


def keep_code(record: RunRecord, run: Run, tell: Callable[[str], None]) -> None:
    """Copies the user's code into the record, from which `replicate` can run it. A record is passed on to others."""
    check_files_unchanged(run.recipe)
    for kind, code in own_code(run.recipe).items():
        if sum(path.stat().st_size for path in code.values()) > _MOST_CODE_BYTES:
            tell(f"The record gets only the checksum of the {kind}, whose code is over {_MOST_CODE_BYTES:,} bytes.")
        elif secret := [name for name, path in code.items() if code_holds_a_secret(path.read_bytes())]:
            tell(f"The record gets only the checksum of the {kind}, since {secret[0]} seems to hold a secret.")
        else:
            copy_code(code, record.code_folder(kind))


def check_same_recipe(record: RunRecord, run: Run) -> None:
    old = record.read_manifest()
    changed = changed_since(old.config, run)
    if old.prompt != prompt_for_the_record(run.recipe.data):
        changed = [*changed, "the prompt"]
    if not changed:
        return
    is_unfinished = old.status == "unfinished"
    state = "an unfinished" if is_unfinished else "a finished"
    message = f"{record.folder} is {state} run of another recipe, which differs in: {', '.join(changed)}."
    if is_unfinished and "hardware.ranks" in changed:
        message += f" Its checkpoints are sharded for hardware.ranks={old.recipe.hardware.ranks}."
    raise InputError(
        f"{message}\nGo back to those settings, write elsewhere with results=DIR, or move {record.study_folder} away."
    )


def setup_changes(old: Manifest, new: Manifest) -> SetupChanges:
    """What has changed between two commands. That is allowed, and goes into the record."""
    changes: SetupChanges = {}
    if new.commit != old.commit:
        changes["commit"] = new.commit
    if new.hardware != old.hardware:
        changes["hardware"] = new.hardware
    if new.versions != old.versions:
        changes["versions"] = new.versions
    return changes


def copy_start(record: RunRecord, manifest: Manifest, others: Iterable[RunRecord]) -> Manifest | None:
    """Copies the starting model's answers from the first of `others` that must have got the same ones.

    Returns that run's manifest. This way a study evaluates its starting model once.
    """
    if not _start_repeats(manifest):
        return None
    for other in others:
        with contextlib.suppress(KlreproError):  # a damaged record is for verify to report
            theirs = other.read_manifest()
            start = _undisturbed_start(other)
            if start is None or _setup(theirs) != _setup(manifest) or other.changed_files(theirs):
                continue
            for split in EVALUATED_SPLITS:
                record.write_answers(split, 0, other.read_answers(split, 0))
            source = start.copied_from or theirs.run_id
            record.append_event(EpochEvaluationEvent(step=0, epoch=0, strict=start.strict, copied_from=source))
            return theirs
    return None


def _departures(run: Run, study_name: str, reasons: dict[str, str]) -> list[Departure]:
    study = load_packaged_study(study_name)
    original = load_recipe(study, run.arm if run.arm in study.arms else study.arms[0], {})
    theirs = settings_in_effect(public_recipe(original)) | {"arithmetic": arithmetic_of(original)}
    ours = settings_in_effect(public_recipe(run.recipe)) | {"arithmetic": arithmetic_of(run.recipe)}
    departures = []
    for key, value in ours.items():
        if value != theirs.get(key):
            # The study's reason is for its own value, and not for one that the user has set.
            why = "" if key in run.changes else reasons.get(key, "")
            departures.append(Departure(key=key, there=theirs.get(key), here=value, why=why))
    return departures


def _check_same_start(new: Manifest, study_folder: Path) -> None:
    """Requires the model and the problems of the study's other runs."""
    for record in filter(RunRecord.has_progress, find_records(study_folder)):
        old = record.read_manifest()
        for what, before, now in (("model", old.model, new.model), ("problems", old.dataset, new.dataset)):
            if before != now:
                raise InputError(
                    f"{record.folder} was run on other {what} files ({before.revision}, now {now.revision}). "
                    "Restore those files, or write elsewhere with results=DIR."
                )


def _start_repeats(manifest: Manifest) -> bool:
    """Whether a run's first evaluation would come out the same again. On GPUs it varies with the order of requests."""
    return manifest.hardware.device == "cpu" and not VerlConfig.of(manifest).evaluation_follows_the_seed


def _undisturbed_start(record: RunRecord) -> EpochEvaluationEvent | None:
    """A run's first evaluation, unless that was made with other settings or software than its manifest has."""
    for event in record.history().events:
        if isinstance(event, EpochEvaluationEvent):
            return event
        if isinstance(event, OutOfMemoryEvent) or (isinstance(event, RestartEvent) and event.changes):
            return None
    return None


def _setup(manifest: Manifest) -> Settings:
    """All that decides the starting model's greedy answers, down to their rounding."""
    return {
        **for_greedy_answers(VerlConfig.of(manifest)),
        **manifest.model_dump(include={"model", "dataset", "scorer_version", "grader", *MAY_CHANGE_AT_A_RESTART}),
        "stop_tokens": manifest.recipe.model.stop_tokens,
        "threads": manifest.recipe.running.threads,
    }
