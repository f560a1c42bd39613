"""What a study's author makes of it, in a text file beside the records."""

import contextlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from klrepro.record.study_folder import FINDING, SUMMARY
from klrepro.results.analysis.runs import RunResult
from klrepro.util.errors import InputError
from klrepro.util.files import digest_of_value, read_json, read_text, write_json

MAX_CHARACTERS = 1500
_MAX_BYTES = 100_000
_NOTE = ".finding.json"


@dataclass(frozen=True)
class AuthorsFinding:
    text: str
    written_for: str
    """A digest of the runs as they were when a report first showed this text."""
    is_outdated: bool
    """Whether runs have been added, replaced or trained further since."""


def read_finding(folder: Path, runs: Sequence[RunResult]) -> AuthorsFinding | None:
    text = _text_of(folder / FINDING)
    if not text:
        return None
    runs_now = digest_of_value(sorted((run.manifest.run_id, len(run.test)) for run in runs))[:12]
    written_for = _runs_when_first_shown(text, folder) or runs_now
    return AuthorsFinding(text, written_for, is_outdated=written_for != runs_now)


def note_finding(folder: Path, finding: AuthorsFinding) -> None:
    """Keeps what the summary says of the finding, since Snakemake deletes the summary before it is written again."""
    write_json(folder / _NOTE, {"finding": asdict(finding)})


def _text_of(path: Path) -> str:
    if not path.is_file():
        return ""
    too_long = InputError(f"{path} is too long. A finding is a few sentences, of up to {MAX_CHARACTERS:,} characters.")
    if path.stat().st_size > _MAX_BYTES:
        raise too_long
    text = " ".join(read_text(path).split())
    if len(text) > MAX_CHARACTERS:
        raise too_long
    return text


def _runs_when_first_shown(text: str, folder: Path) -> str | None:
    for name in (SUMMARY, _NOTE):
        with contextlib.suppress(OSError, InputError):  # a missing or damaged file is about to be written again
            shown = read_json(folder / name).get("finding")
            if isinstance(shown, dict) and shown.get("text") == text:
                return shown.get("written_for")
    return None
