"""A study's start and end beyond one greedy score: sampled, and on a second test set."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from klrepro.analysis.results import RunResult
from klrepro.protocol.sampled import SampledScores
from klrepro.record.evaluations import START, StoredEvaluation, export_name, further_name
from klrepro.record.scores import scorer_version_of


def read_further(kind: str, folder: Path, runs: Sequence[RunResult], confidence: float) -> list[dict[str, Any]]:
    """The starting model's row comes first, and has no arm and no seed."""
    ended, rows = [run for run in runs if run.has_ended], []
    start: SampledScores | None = None
    subjects: list[tuple[str, str, dict[str, Any]]] = [
        (START, run.manifest.start_id, {"arm": None, "seed": None}) for run in ended[:1]
    ]
    for run in ended:
        name = export_name(run.manifest.arm, run.manifest.seed)
        subjects.append((name, run.manifest.run_id, {"arm": run.arm, "seed": run.manifest.seed}))
    for name, id, about in subjects:
        if (stored := StoredEvaluation(folder, further_name(kind, name))).is_of(id):
            note, scores = stored.read_note(), SampledScores.of(stored.read_answers(), scorer_version_of(folder))
            change = scores.change_from(start, confidence) if start else None
            about |= {"epoch": note.epoch, "temperature": note.temperature, "change": change}
            rows.append(about | scores.figures(confidence))
            start = scores if name == START else start
    return rows
