"""Sees one run through: opens its record, watches the driver, and closes the record only if it is whole."""

import contextlib
import shutil
import signal
import subprocess
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

from klrepro.analysis.protocol import protocol_hash
from klrepro.data.models import PreparedModel, check_prompt_lengths, load_tokenizer, stop_token_ids
from klrepro.data.problems import EVALUATED_SPLITS, Splits, digest_of_splits, read_splits
from klrepro.errors import InputError, KlreproError
from klrepro.files import digest_of_value, read_text
from klrepro.hardware import Machine, detect_machine
from klrepro.paths import Folders
from klrepro.recipe.plan import Plan, Run, data_folder
from klrepro.record.answers import check_answers
from klrepro.record.manifest import Manifest, Source
from klrepro.record.provenance import current_commit, hardware_used, installed_versions
from klrepro.record.store import METRICS, RunRecord, find_records
from klrepro.terminal import duration, say
from klrepro.train.launch import CAUSE_FILE, driver_environment, launch_folder
from klrepro.train.processes import contained
from klrepro.train.progress import Progress

_POLL_SECONDS = 1


def train_run(plan: Plan, run: Run, model: PreparedModel, folders: Folders) -> None:
    record = RunRecord(folders.results / run.study / run.folder)
    scratch = folders.scratch / run.study / run.folder
    label = f"run {plan.runs.index(run) + 1}/{len(plan.runs)} {run.arm} seed {run.seed}"
    data, machine = data_folder(run.recipe.data), detect_machine()

    splits, tokenizer = read_splits(data), load_tokenizer(model.folder)
    check_prompt_lengths(tokenizer, splits, run.verl["data"]["max_prompt_length"])
    stop_ids = stop_token_ids(model.folder, tokenizer, run.recipe.model.stop_tokens)
    manifest = _open_manifest(plan, run, model, splits, machine)
    _check_same_start(manifest, folders.results / run.study)

    (scratch / "checkpoints").mkdir(parents=True, exist_ok=True)
    _set_aside_unfinished(record, scratch)
    record.write_manifest(manifest)
    log, started = scratch / "verl.log", time.monotonic()
    say(f"{label}  starting verl; its log is {log}")
    links = {"model": model.folder, "data": data, "record": record.folder, "checkpoints": scratch / "checkpoints"}
    try:
        with launch_folder(run, stop_ids, links) as folder:
            _watch_driver(folder, driver_environment(run, machine, folder), log, Progress(label, run, record))
        check_whole(record, run, splits)
    except KlreproError as error:
        raise type(error)(f"{label} failed. {error}\nThe log is {log}") from error

    seconds = round(time.monotonic() - started, 1)
    ending = {"status": "complete", "seconds": seconds, "files": record.checksums()}
    record.write_manifest(manifest.model_copy(update=ending))
    say(f"{label}  complete in {duration(seconds)}")


def check_whole(record: RunRecord, run: Run, splits: Splits) -> None:
    steps = [line["step"] for line in record.read_lines(METRICS)]
    if steps != list(range(1, run.steps + 1)):
        raise KlreproError(f"The record has {len(steps)} steps, and should have each of {run.steps} once.")
    for split in EVALUATED_SPLITS:
        for epoch in range(run.epochs + 1):
            answers = record.read_answers(split, epoch) if record.answers_file(split, epoch).exists() else []
            check_answers(answers, [problem.id for problem in splits[split]], f"{split} at epoch {epoch}")


def _open_manifest(plan: Plan, run: Run, model: PreparedModel, splits: Splits, machine: Machine) -> Manifest:
    return Manifest(
        study=run.study,
        purpose=plan.purpose,
        arm=run.arm,
        seed=run.seed,
        status="unfinished",
        steps=run.steps,
        epochs=run.epochs,
        problems={split: len(problems) for split, problems in splits.items()},
        model=Source(name=run.recipe.model.public_name(), revision=model.revision),
        dataset=Source(name=run.recipe.data.name, revision=f"sha256:{digest_of_splits(splits)}"),
        config=run.config,
        config_hash=digest_of_value(run.config),
        changes=run.changes,
        protocol_hash=protocol_hash(),
        versions=installed_versions(),
        hardware=hardware_used(machine, run.recipe.hardware),
        commit=current_commit(),
        started=datetime.now(UTC).isoformat(timespec="seconds"),
    )


def _check_same_start(new: Manifest, study_folder: Path) -> None:
    for record in find_records(study_folder):
        old = record.read_manifest()
        for what, before, now in (("model", old.model, new.model), ("problems", old.dataset, new.dataset)):
            if old.status != "unfinished" and before != now:
                raise InputError(
                    f"{record.folder} was run on other {what} files ({before.revision}, now {now.revision}), so the "
                    f"two runs could not be compared. Restore those files, or write elsewhere with results=DIR."
                )


def _set_aside_unfinished(record: RunRecord, scratch: Path) -> None:
    if not record.folder.exists() or not any(record.folder.iterdir()):
        return
    attempt = scratch / f"attempt-{len(list(scratch.glob('attempt-*'))) + 1}"
    shutil.move(record.folder, attempt)
    say(f"An unfinished attempt at this run was moved to {attempt}. The run starts again.")


def _watch_driver(folder: Path, environment: dict[str, str], log: Path, progress: Progress) -> None:
    command = [sys.executable, "-m", "klrepro.train.driver", str(folder)]
    with log.open("ab") as output, contained(command, environment, output) as driver:
        while driver.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                driver.wait(_POLL_SECONDS)
            for line in progress.new_lines():
                say(line)
    if driver.returncode == 0:
        return
    # Ray passes workers' output on with a delay, so their last words may be only in its own files.
    for worker_log in folder.glob("ray/session_latest/logs/*.err"):
        (log.parent / "ray").mkdir(exist_ok=True)
        shutil.copy(worker_log, log.parent / "ray")
    kind = InputError if driver.returncode == InputError.exit_code else KlreproError
    raise kind(_cause(folder, driver.returncode))


def _cause(folder: Path, exit_code: int) -> str:
    if (folder / CAUSE_FILE).exists():
        return read_text(folder / CAUSE_FILE)
    if exit_code == -signal.SIGKILL:
        return "The trainer was killed, which most often means that the machine ran out of memory."
    ending = f"signal {-exit_code}" if exit_code < 0 else f"exit code {exit_code}"
    return f"The trainer ended with {ending}."
