"""The answers that go into report.html, compressed a file at a time so that the page opens only those on show."""

import base64
import gzip
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from klrepro.record.golds import golds_of
from klrepro.results.analysis.runs import RunResult
from klrepro.results.analysis.study import Study
from klrepro.results.report.incidents import epoch_of_collapse

_BUDGET_BYTES = 20_000_000
_HEAD_CHARACTERS = 3000
_TAIL_CHARACTERS = 1000


@dataclass(frozen=True)
class Chunk:
    """One run's test answers at one epoch."""

    arm: str
    seed: int
    epoch: int
    compressed: str
    state: str
    """What went wrong in the run, as in 'collapsed at epoch 2 and stopped after epoch 3'."""


@dataclass(frozen=True)
class Browser:
    chunks: list[Chunk]
    questions: str
    """The questions by id, compressed as the answers are."""
    rescored: str
    """Likewise a row for each answer that the newest scorer reads otherwise: arm, seed, epoch, id and both scores."""
    has_rescored: bool
    omissions: str
    """The sentences that tell a reader what is left out."""


def build_browser(study: Study, questions: Mapping[str, str], budget: int = _BUDGET_BYTES) -> Browser:
    """Takes as many of the test evaluations as fit in `budget` bytes."""
    groups = _evaluations_by_priority(study)
    chunks: list[Chunk] = []
    for run, epochs in groups:
        state = _state(run, study)
        group = [Chunk(run.arm, run.manifest.seed, epoch, compress(page_rows(run, epoch)), state) for epoch in epochs]
        budget -= sum(len(chunk.compressed) for chunk in group)
        if budget < 0:
            break
        chunks += group
    wanted = sum(len(epochs) for _, epochs in groups)

    longest = _HEAD_CHARACTERS + _TAIL_CHARACTERS
    omissions = [f"Dev answers are left out, and so is the middle of any answer over {longest:,} characters."]
    if len(chunks) < wanted:
        omissions.append(
            f"To keep this file small, it holds {len(chunks)} of the {wanted} test evaluations: each run's first "
            "and last before any other. The records hold them all."
        )
    ids = golds_of(study.first, "test")
    questions = {id: question for id, question in questions.items() if id in ids}
    if not questions:
        omissions.append("The questions were not at hand.")
    return Browser(chunks, compress(questions), compress(_rescored(study)), bool(study.rescored), " ".join(omissions))


def page_rows(run: RunResult, epoch: int) -> list[list[Any]]:
    """`answer_rows`, and whether each answer is in format. The pages of report versions 1 and 2 lack that column."""
    return [[*row, bool(flag)] for row, flag in zip(answer_rows(run, epoch), run.test[epoch].in_format, strict=True)]


def answer_rows(run: RunResult, epoch: int) -> list[list[Any]]:
    """A row for each test answer: its id, gold and output, its two scores, and whether it was truncated."""
    answers = sorted(run.record.read_answers("test", epoch), key=lambda answer: answer.id)
    scored = run.test[epoch]
    rows = []
    for answer, strict, lenient in zip(answers, scored.strict, scored.lenient, strict=True):
        is_truncated = answer.finish_reason == "length"
        rows.append([answer.id, answer.gold, _shortened(answer.output), bool(strict), bool(lenient), is_truncated])
    return rows


def compress(value: object) -> str:
    """Compresses a value for browser.js: as JSON, gzipped, in base64."""
    return base64.b64encode(gzip.compress(json.dumps(value).encode(), compresslevel=6, mtime=0)).decode()


def decompress(compressed: str) -> Any:
    return json.loads(gzip.decompress(base64.b64decode(compressed)))


def _evaluations_by_priority(study: Study) -> list[tuple[RunResult, list[int]]]:
    """Each run's first and last epoch, which go in together or not at all, seed by seed. Then the epochs between."""
    if study.hides_test:
        return []
    ends = []
    between = []
    for run in sorted(study.runs, key=lambda run: run.manifest.seed):
        if run.test:
            last = len(run.test) - 1
            ends.append((run, sorted({0, last})))
            between += [(run, [epoch]) for epoch in range(1, last)]
    return ends + between


def _rescored(study: Study) -> list[list[object]]:
    rows: list[list[object]] = []
    for run in study.runs:
        for epoch in range(len(run.test)):
            if both := study.rescored.get((run.manifest.run_id, epoch)):
                ids = sorted(answer.id for answer in run.record.read_answers("test", epoch))
                for place in np.flatnonzero(both.differs):
                    newest = [bool(both.newest.strict[place]), bool(both.newest.lenient[place])]
                    rows.append([run.arm, run.manifest.seed, epoch, ids[place], *newest])
    return rows


def _state(run: RunResult, study: Study) -> str:
    states: list[str] = []
    collapsed_at = epoch_of_collapse(run, study.protocol.collapse_rule)
    if collapsed_at is not None:
        states.append(f"collapsed at epoch {collapsed_at}")
    if run.manifest.status == "stopped":
        states.append(f"stopped after epoch {len(run.test) - 1}")
    elif run.manifest.status != "complete":
        states.append(run.manifest.status)
    return " and ".join(states)


def _shortened(text: str) -> str:
    excess = len(text) - _HEAD_CHARACTERS - _TAIL_CHARACTERS
    if excess <= 0:
        return text
    return f"{text[:_HEAD_CHARACTERS]}\n[{excess:,} characters left out]\n{text[-_TAIL_CHARACTERS:]}"
