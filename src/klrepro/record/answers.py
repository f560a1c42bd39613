"""A model's answers to one split at one epoch."""

import gzip
import json
import zlib
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from klrepro.record.documents import parse_lines
from klrepro.util.errors import InputError, KlreproError, brief
from klrepro.util.files import write_atomically

_FIELDS = ("id", "gold", "output", "finish_reason")


@dataclass(frozen=True)
class Answer:
    id: str
    gold: str
    output: str
    finish_reason: Literal["stop", "length"]

    @property
    def check(self) -> str:
        """Stored with the answer, so that an edit can be traced to its line, and not only to its file."""
        return f"{zlib.crc32(json.dumps([self.id, self.gold, self.output, self.finish_reason]).encode()):08x}"


def write_answers(path: Path, answers: Sequence[Answer]) -> None:
    rows = (vars(answer) | {"check": answer.check} for answer in sorted(answers, key=lambda answer: answer.id))
    write_atomically(path, gzip.compress("".join(json.dumps(row) + "\n" for row in rows).encode(), mtime=0))


def read_answer_rows(path: Path) -> list[dict[str, Any]]:
    try:
        return parse_lines(path, gzip.decompress(path.read_bytes()).splitlines())
    except FileNotFoundError:
        raise InputError(f"{path} is missing.") from None
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise InputError(f"{path} is damaged ({brief(error)}).") from None


def read_answers(path: Path) -> list[Answer]:
    return answers_in(path, read_answer_rows(path))


def answers_in(path: Path, rows: Sequence[dict[str, Any]]) -> list[Answer]:
    for number, row in enumerate(rows, 1):
        for field in _FIELDS:
            if not isinstance(row.get(field), str):
                raise InputError(f"{path}, line {number} is damaged: its {field} is missing or is not text.")
    return [Answer(*(row[field] for field in _FIELDS)) for row in rows]


def check_answers(answers: Sequence[Answer], expected_ids: Collection[str], place: str) -> None:
    """Every problem is answered exactly once. verl would count a missing answer as a wrong one."""
    counts = Counter(answer.id for answer in answers)
    faults = {
        "missing": sorted(set(expected_ids) - set(counts)),
        "doubled": sorted(id for id, count in counts.items() if count > 1),
        "unexpected": sorted(set(counts) - set(expected_ids)),
    }
    found = [f"{len(ids)} {kind} (first: {ids[0]})" for kind, ids in faults.items() if ids]
    if found:
        raise KlreproError(f"The answers of {place} are not whole: {', '.join(found)}.")
