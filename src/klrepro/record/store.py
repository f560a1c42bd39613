"""Reads and writes one run's folder: its manifest, its steps, its events, its answers and the user's code."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from klrepro.record.answers import Answer, read_answers, write_answers
from klrepro.record.documents import as_stored, parse_as, parse_document, parse_lines
from klrepro.record.events import EVENT_TYPES, EpochEvaluationEvent, EvaluationEvent, Event, ExportEvent
from klrepro.record.history import History, Step
from klrepro.record.manifest import Manifest
from klrepro.record.upgrade import upgrade_manifest
from klrepro.tasks.problems import EVALUATED_SPLITS
from klrepro.util.errors import InputError
from klrepro.util.files import (
    JsonObject,
    append_lines,
    digest_of_file,
    read_json,
    visible,
    write_atomically,
    write_json,
)

METRICS = "metrics.jsonl"
EVENTS = "events.jsonl"
MANIFEST = "manifest.json"
CODE = "code"


@dataclass(frozen=True)
class RunRecord:
    folder: Path

    def exists(self) -> bool:
        return (self.folder / MANIFEST).exists()

    @property
    def study_folder(self) -> Path:
        return self.folder.parents[1]

    @property
    def lock(self) -> Path:
        """The file that is locked for as long as the run trains."""
        return self.folder.with_name(f".{self.folder.name}.lock")

    def is_finished(self) -> bool:
        return self.exists() and self.read_manifest().status != "unfinished"

    def has_progress(self) -> bool:
        return self.is_finished() or bool(self._raw_lines(METRICS))

    def write_manifest(self, manifest: Manifest) -> None:
        write_json(self.folder / MANIFEST, manifest.model_dump())

    def read_manifest(self) -> Manifest:
        path = self.folder / MANIFEST
        return parse_document(path, upgrade_manifest(read_json(path)), Manifest)

    def write_step(self, step: int, metrics: Mapping[str, object]) -> None:
        """Adds the step's line, or replaces it.

        A step that saves is written twice: at its checkpoint, and again with its evaluation's metrics.
        """
        line = {"step": step} | as_stored(metrics)
        if self._ends_with(step):
            self._rewrite(METRICS, [*self.read_lines(METRICS)[:-1], line])
        else:
            self._append(METRICS, line)

    def append_event(self, event: Event) -> None:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        self._append(EVENTS, {"step": event.step, "event": event.event, "time": now} | as_stored(event.details()))

    def read_lines(self, name: str) -> list[JsonObject]:
        """The lines of METRICS or EVENTS, abandoned ones too. A last line that is still being written is left out."""
        lines = parse_lines(self.folder / name, self._raw_lines(name))
        required = ("event", "time") if name == EVENTS else ()
        for number, line in enumerate(lines, 1):
            if not isinstance(line.get("step"), int) or any(key not in line for key in required):
                raise InputError(f"{self.folder / name}, line {number} is damaged: a field is missing.")
        return lines

    def steps(self) -> list[Step]:
        """The steps that no rollback or resume has abandoned."""
        return [step for step in self.all_steps() if not step.abandoned]

    def all_steps(self) -> list[Step]:
        return [Step.from_line(line) for line in self.read_lines(METRICS)]

    def history(self) -> History:
        path = self.folder / EVENTS
        events = []
        for number, line in enumerate(self.read_lines(EVENTS), 1):
            events.append(parse_as(_event_type(line), line, f"{path}, line {number}"))
        return History(events)

    def rewind(self, step: int) -> None:
        """Marks all that came after `step` as abandoned. If this is cut short, calling it again finishes it."""
        self._abandon(EVENTS, lambda line: line["step"] > step and _event_type(line).belongs_to_its_step)
        self._abandon(METRICS, lambda line: line["step"] > step)
        self._set_aside_abandoned_answers()

    def abandon_export(self) -> None:
        self._abandon(EVENTS, lambda line: _event_type(line) is ExportEvent)

    def answers_file(self, split: str, epoch: int) -> Path:
        return self.folder / "answers" / f"{split}-{epoch}.jsonl.gz"

    def mid_epoch_answers_file(self, split: str, step: int) -> Path:
        return self.folder / "answers" / f"{split}-step-{step}.jsonl.gz"

    def answers_of(self, split: str, evaluation: EvaluationEvent) -> Path:
        if isinstance(evaluation, EpochEvaluationEvent):
            return self.answers_file(split, evaluation.epoch)
        return self.mid_epoch_answers_file(split, evaluation.step)

    def write_answers(self, split: str, epoch: int, answers: Sequence[Answer]) -> None:
        write_answers(self.answers_file(split, epoch), answers)

    def read_answers(self, split: str, epoch: int) -> list[Answer]:
        return read_answers(self.answers_file(split, epoch))

    def code_folder(self, kind: str) -> Path:
        """Where the record has its copy of one kind of the user's code, such as 'loss'."""
        return self.folder / CODE / kind

    def changed_files(self, manifest: Manifest) -> list[str]:
        """The names of the files that were changed, added or removed since the run ended."""
        present = {} if manifest.status == "unfinished" else self.checksums()
        return sorted(name for name in manifest.files | present if manifest.files.get(name) != present.get(name))

    def checksums(self) -> dict[str, str]:
        paths = [self.folder / METRICS, self.folder / EVENTS, *visible(self.folder, "answers/**/*.jsonl.gz")]
        paths += visible(self.folder, f"{CODE}/**/*.py")
        return {str(path.relative_to(self.folder)): digest_of_file(path) for path in paths if path.exists()}

    def _ends_with(self, step: int) -> bool:
        """Whether the last line of the metrics is this step's, and has not been abandoned."""
        lines = parse_lines(self.folder / METRICS, self._raw_lines(METRICS)[-1:])
        return bool(lines) and lines[0]["step"] == step and not lines[0].get("abandoned")

    def _abandon(self, name: str, is_undone: Callable[[JsonObject], bool]) -> None:
        lines = self.read_lines(name)
        for line in lines:
            if is_undone(line):
                line["abandoned"] = True
        self._rewrite(name, lines)

    def _set_aside_abandoned_answers(self) -> None:
        kept: set[Path] = set()
        for evaluation in self.history().evaluations:
            kept.update(self.answers_of(split, evaluation) for split in EVALUATED_SPLITS)
        aside = self.folder / "answers" / "abandoned"
        for path in visible(self.folder, "answers/*.jsonl.gz"):
            if path not in kept:
                aside.mkdir(exist_ok=True)
                name = path.name.removesuffix(".jsonl.gz")
                number = len(list(aside.glob(f"{name}.*"))) + 1
                path.rename(aside / f"{name}.{number}.jsonl.gz")

    def _raw_lines(self, name: str) -> list[bytes]:
        path = self.folder / name
        return path.read_bytes().split(b"\n")[:-1] if path.exists() else []

    def _append(self, name: str, line: JsonObject) -> None:
        append_lines(self.folder / name, _as_line(line))

    def _rewrite(self, name: str, lines: Sequence[JsonObject]) -> None:
        write_atomically(self.folder / name, "".join(map(_as_line, lines)))


def _event_type(line: JsonObject) -> type[Event]:
    """The class of a line. An event that a later release may add is read as a plain one."""
    return EVENT_TYPES.get(str(line["event"]), Event)


def _as_line(values: JsonObject) -> str:
    return json.dumps(values, allow_nan=False) + "\n"
