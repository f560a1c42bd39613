"""One run's folder."""

import gzip
import json
import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from klrepro.errors import InputError, brief
from klrepro.files import digest_of_file, write_atomically, write_json
from klrepro.paths import run_folder
from klrepro.record import FORMAT
from klrepro.record.answers import Answer
from klrepro.record.manifest import Manifest

METRICS = "metrics.jsonl"
EVENTS = "events.jsonl"
_MANIFEST = "manifest.json"


@dataclass(frozen=True)
class RunRecord:
    folder: Path

    def is_finished(self) -> bool:
        return (self.folder / _MANIFEST).exists() and self.read_manifest().status != "unfinished"

    def write_manifest(self, manifest: Manifest) -> None:
        write_json(self.folder / _MANIFEST, manifest.model_dump())

    def read_manifest(self) -> Manifest:
        path = self.folder / _MANIFEST
        try:
            values = json.loads(path.read_bytes())
            if isinstance(values, dict) and values.get("format") != FORMAT:
                raise InputError(f"{path} has format {values.get('format')}, and this klrepro reads format {FORMAT}.")
            return Manifest.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
            raise InputError(f"{path} is damaged: {'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from None
        except ValueError as error:
            raise InputError(f"{path} is damaged: {error}.") from None

    def append_metrics(self, step: int, metrics: Mapping[str, Any]) -> None:
        self._append(METRICS, {"step": step} | {name: _plain(value) for name, value in metrics.items()})

    def append_event(self, step: int, event: str, **details: Any) -> None:
        self._append(EVENTS, {"step": step, "event": event, **details})

    def read_lines(self, name: str) -> list[dict[str, Any]]:
        """The lines of METRICS or EVENTS. A last line that is still being written is left out."""
        path = self.folder / name
        return _parse_lines(path, path.read_bytes().split(b"\n")[:-1]) if path.exists() else []

    def answers_file(self, split: str, epoch: int) -> Path:
        return self.folder / "answers" / f"{split}-{epoch}.jsonl.gz"

    def write_answers(self, split: str, epoch: int, answers: Sequence[Answer]) -> None:
        lines = "".join(json.dumps(asdict(answer)) + "\n" for answer in sorted(answers, key=lambda answer: answer.id))
        write_atomically(self.answers_file(split, epoch), gzip.compress(lines.encode(), mtime=0))

    def read_answers(self, split: str, epoch: int) -> list[Answer]:
        path = self.answers_file(split, epoch)
        try:
            return [Answer(**row) for row in _parse_lines(path, gzip.decompress(path.read_bytes()).splitlines())]
        except (gzip.BadGzipFile, zlib.error, EOFError, TypeError) as error:
            raise InputError(f"{path} is damaged ({brief(error)}).") from None

    def checksums(self) -> dict[str, str]:
        paths = [self.folder / METRICS, self.folder / EVENTS, *sorted(self.folder.glob("answers/*.jsonl.gz"))]
        return {str(path.relative_to(self.folder)): digest_of_file(path) for path in paths if path.exists()}

    def _append(self, name: str, line: Mapping[str, Any]) -> None:
        with (self.folder / name).open("a") as file:
            file.write(json.dumps(line, allow_nan=False) + "\n")


def find_records(study_folder: Path) -> list[RunRecord]:
    return [RunRecord(path.parent) for path in sorted(study_folder.glob(str(run_folder("*", "*") / _MANIFEST)))]


def _plain(value: Any) -> Any:
    """NumPy and torch scalars become numbers. JSON has no NaN, so those become text that float() reads back."""
    value = value.item() if hasattr(value, "item") else value
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _parse_lines(path: Path, lines: Sequence[bytes]) -> list[dict[str, Any]]:
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            rows.append(json.loads(line))
        except ValueError as error:
            raise InputError(f"{path}, line {number} is damaged: {error}.") from None
    return rows
