"""Runs one attempt in a process of its own, under a watchdog, and finds out why it ended."""

import contextlib
import json
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import psutil

from klrepro.machine.hardware import Machine
from klrepro.machine.processes import contained, end_session, files_mapped_by, remove_files
from klrepro.record.store import EVENTS, METRICS, RunRecord
from klrepro.record.upgrade import upgrade_launch_note
from klrepro.results.claims.protocol import load_protocol
from klrepro.run.supervisor.attempts import Failure, classify, lacks_kv_cache, with_vllms_cause
from klrepro.run.supervisor.progress import Progress
from klrepro.spec.own_files import check_files_unchanged
from klrepro.spec.secrets import variables_named_by
from klrepro.tasks.prepare import data_folder
from klrepro.util.errors import InputError
from klrepro.util.files import JsonObject, read_text, write_json
from klrepro.util.terminal import duration, progress_bar, say
from klrepro.verl.config.backends import backend_of
from klrepro.verl.config.run import Run
from klrepro.verl.launch import (
    CAUSE_FILE,
    CONFIG_FILE,
    FOLDER_PREFIX,
    REWARD_FAILURE_FILE,
    STAGE_FILE,
    driver_environment,
    launch_config,
    launch_folder,
    log_header,
    worker_variables,
)
from klrepro.verl.scratch import Scratch
from klrepro.verl.trainer_settings import Attempt, note_end_of

_POLL_SECONDS = 1
_POLLS_BETWEEN_LOOKS = 3  # at /dev/shm, while vLLM starts
_SECONDS_TO_END = 60
_LOG_TAIL_BYTES = 1_000_000
_NOTE = "launched.json"


@dataclass(frozen=True)
class _LaunchNote:
    """What the next command must clear away, should this one be killed."""

    session: int
    folder: str
    shared_files: list[str]


@dataclass
class Launcher:
    """Calling it makes one attempt, and returns its failure, if it had one."""

    label: str
    run: Run
    record: RunRecord
    scratch: Scratch
    model: Path
    stop_token_ids: Sequence[int]
    machine: Machine
    cluster: str | None = None
    patience: int = 1
    """A factor on the time limits. It doubles with each stall, so that a machine that is only slow gets through."""
    explain_start: Callable[[float], str | None] = field(default=lambda strict: None, kw_only=True)
    began: float = field(default_factory=time.time, kw_only=True)
    """When the work for the next launch began."""
    save_seconds: float | None = None
    """What a save took in a similar run."""
    _shared_files: set[str] = field(default_factory=set, init=False)

    def __call__(self, attempt: Attempt) -> Failure | None:
        attempt = replace(attempt, save_seconds=self.save_seconds)
        check_files_unchanged(self.run.recipe)
        with self._launch_folder() as folder, self.scratch.log.open("ab") as log:
            log.write(log_header(self.run, attempt, self.machine).encode(errors="backslashreplace"))
            log.flush()
            log_start = log.tell()
            write_json(folder / CONFIG_FILE, self._config(attempt, folder))
            check_files_unchanged(self.run.recipe)  # again, so that what was copied is what was planned
            note_end_of("began", folder, self.began)
            note_end_of("checks", folder)

            command = [sys.executable, "-P", "-m", "klrepro.verl.runtime.driver", str(folder)]
            with contained(command, driver_environment(self.run, self.machine, folder, self.cluster), log) as driver:
                self._write_note(driver, folder)
                with progress_bar(self.label, self.run.steps) as show:
                    progress = Progress(self.label, self.run, self.record, attempt, show, self.explain_start)
                    stall = self._watch(driver, folder, progress)

            self.began = time.time()
            remove_files(self._shared_files)  # of a vLLM that died earlier
            (self.scratch.folder / _NOTE).unlink()
            if stall:
                return _failure_of_users_function(folder) or stall
            if driver.returncode:
                return self._failure(driver.returncode, folder, log_start)
            return None

    def _launch_folder(self) -> contextlib.AbstractContextManager[Path]:
        self.scratch.folder.mkdir(parents=True, exist_ok=True)
        if self.run.recipe.running.profile_steps:
            self.scratch.profiles.mkdir(exist_ok=True)
        links = {
            "model": self.model,
            "data": data_folder(self.run.recipe.data),
            "record": self.record.folder,
            "scratch": self.scratch.folder,
        }
        return launch_folder(links, self.scratch.folder if self.cluster else None)

    def _config(self, attempt: Attempt, folder: Path) -> JsonObject:
        gpus = []
        cluster = None
        if self.cluster:  # which cards Ray will choose is not known, so none is sampled
            cluster = {
                "address": self.cluster,
                "variables": worker_variables(self.run, self.machine, folder),
                "passed_on": list(variables_named_by(self.run.recipe.verl)),
            }
        else:
            gpus = [gpu.uuid for gpu in self.machine.gpus_for(self.run.recipe.hardware)]
        manifest = self.record.read_manifest()
        limits = load_protocol().health.alert_limits(manifest.model.name, manifest.hardware)
        return launch_config(
            self.run, attempt, self.stop_token_ids, folder, gpus, cluster, manifest.scorer_version, limits
        )

    def _write_note(self, driver: subprocess.Popen[bytes], folder: Path) -> None:
        note = _LaunchNote(driver.pid, str(folder), sorted(self._shared_files))
        write_json(self.scratch.folder / _NOTE, asdict(note))

    def _note_shared_files(self, driver: subprocess.Popen[bytes], folder: Path) -> None:
        if new := files_mapped_by(psutil.Process().children(recursive=True)) - self._shared_files:
            self._shared_files |= new
            self._write_note(driver, folder)

    def _watch(self, driver: subprocess.Popen[bytes], folder: Path, progress: Progress) -> Failure | None:
        """Reports the driver's progress until it ends, or returns a stall if it makes none."""
        uses_shared_memory = backend_of(self.run.recipe).uses_shared_memory
        last_state = None
        last_change = time.monotonic()
        polls = 0
        while driver.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                driver.wait(_POLL_SECONDS)
            stage = _stage(folder)
            state = (stage, self.scratch.growth(), self._record_sizes())
            has_moved = state != last_state

            is_time_to_look = polls % _POLLS_BETWEEN_LOOKS == 0 if stage == "start" else has_moved
            if uses_shared_memory and is_time_to_look:
                self._note_shared_files(driver, folder)
            polls += 1

            limit = self._limit_seconds(stage)
            if (folder / REWARD_FAILURE_FILE).exists():  # the other ranks may wait for ever for the one that failed
                limit = min(limit, _SECONDS_TO_END)
            if has_moved:
                last_state = state
                last_change = time.monotonic()
                for line in progress.new_lines():
                    say(line)
            elif driver.returncode is None and time.monotonic() - last_change > limit:
                self.patience *= 2
                return Failure("stall", stage, f"There was no progress for {duration(limit)}.")
        return None

    def _record_sizes(self) -> list[int]:
        paths = [self.record.folder / METRICS, self.record.folder / EVENTS]
        return [path.stat().st_size for path in paths if path.exists()]

    def _limit_seconds(self, stage: str) -> float:
        running = self.run.recipe.running
        minutes = running.stall_minutes if stage == "training" else running.start_minutes
        return 60 * self.patience * minutes

    def _failure(self, exit_code: int, folder: Path, log_start: int) -> Failure:
        if failure := _failure_of_users_function(folder):
            return failure
        cause = _cause(folder, exit_code)
        if exit_code == InputError.exit_code:
            return Failure("bad input", _stage(folder), cause)
        # Ray passes workers' output on with a delay, so their last words may be only in its own files.
        worker_logs = list(folder.glob("ray/session_latest/logs/worker-*"))
        output = "\n".join([cause, _tail(self.scratch.log, log_start), *map(_tail, worker_logs)])
        self._keep_rays_errors(folder)
        stage = "kv cache" if lacks_kv_cache(output) else _stage(folder)
        return Failure(classify(output, self.run.recipe.hardware.device), stage, with_vllms_cause(cause, output))

    def _keep_rays_errors(self, folder: Path) -> None:
        with contextlib.suppress(OSError):  # the disk may be full
            (self.scratch.folder / "ray").mkdir(exist_ok=True)
            for path in folder.glob("ray/session_latest/logs/*.err"):
                shutil.copy(path, self.scratch.folder / "ray")


def clear_leftovers(scratch: Scratch) -> None:
    """Ends what a killed command has left. Some of Ray's processes outlive kill -9, and could write to the run."""
    path = scratch.folder / _NOTE
    if not path.exists():
        return
    note = _LaunchNote(**upgrade_launch_note(json.loads(path.read_text())))
    folder = Path(note.folder)
    # On a shared scratch, the note may be about another machine's temporary folder.
    if folder.name.startswith(FOLDER_PREFIX) and (folder / "scratch").resolve() == scratch.folder.resolve():
        end_session(note.session, folder)
        remove_files(note.shared_files)
        shutil.rmtree(folder, ignore_errors=True)
    path.unlink()


def _failure_of_users_function(folder: Path) -> Failure | None:
    note = folder / REWARD_FAILURE_FILE
    return Failure("bad input", _stage(folder), read_text(note)) if note.exists() else None


def _stage(folder: Path) -> str:
    return read_text(folder / STAGE_FILE) if (folder / STAGE_FILE).exists() else "start"


def _tail(path: Path, start: int = 0) -> str:
    with path.open("rb") as file:
        file.seek(max(start, path.stat().st_size - _LOG_TAIL_BYTES))
        return file.read().decode(errors="replace")


def _cause(folder: Path, exit_code: int) -> str:
    if (folder / CAUSE_FILE).exists():
        return read_text(folder / CAUSE_FILE)
    if exit_code == -signal.SIGKILL:
        return "The trainer was killed, which most often means that the machine ran out of memory."
    ending = f"signal {-exit_code}" if exit_code < 0 else f"exit code {exit_code}"
    return f"The trainer ended with {ending}."
