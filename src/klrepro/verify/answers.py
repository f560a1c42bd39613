"""One file of answers, against its own checks and the packaged ids and golds."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from klrepro.data.golds import gold_digest
from klrepro.record.answers import answers_in, read_answer_rows


def answer_faults(path: Path, golds: Mapping[str, str]) -> Iterator[str]:
    first_lines: dict[str, int] = {}
    rows = read_answer_rows(path)
    for number, (row, answer) in enumerate(zip(rows, answers_in(path, rows), strict=True), 1):
        place = f"{path}, line {number} ({answer.id})"
        if first_lines.setdefault(answer.id, number) != number:
            yield f"{place}: the problem is doubled; line {first_lines[answer.id]} has it too."
        elif answer.id not in golds:
            yield f"{place}: this is not one of the study's problems."
        elif gold_digest(answer.id, answer.gold) != golds[answer.id]:
            yield f"{place}: the gold was changed; {answer.gold[:40]!r} is not the data set's."
        elif row.get("check") != answer.check:
            yield f"{place}: the answer was changed."
    yield from (f"{path}: the problem {id} is missing." for id in golds if id not in first_lines)
