"""Gathers the rows into one `Tabulation`, from which every table and the figure are made."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from klrepro.results.analysis.comparisons import Comparison
from klrepro.results.claims.protocol import load_protocol
from klrepro.tasks import SCORER_VERSION
from klrepro.tools.tabulate.output import TabulatedArm, TabulatedEpoch, Tabulation, output_files
from klrepro.tools.tabulate.rows import ArmRow, against_baseline, find_baseline, find_places, read_rows
from klrepro.util.errors import InputError
from klrepro.util.files import JsonObject, write_outputs
from klrepro.util.paths import nearest_existing


def tabulate(
    arguments: Sequence[str], baseline: str | None = None, out: Path | None = None, split: str = "test"
) -> JsonObject:
    """Writes the tables and the figure into `out`, if that is given, and returns what --json prints."""
    if out and not nearest_existing(out).is_dir():
        raise InputError(f"--out needs a folder, and {nearest_existing(out)} is a file.")
    tabulation = _gather(arguments, baseline, split)
    if out:
        write_outputs(out, output_files(tabulation))
    printed = tabulation.model_dump(exclude={"comparisons": {"__all__": {"smallest_detectable"}}})
    return json.loads(json.dumps(printed))  # as it reads back: lists for tuples


def _gather(arguments: Sequence[str], baseline: str | None, split: str) -> Tabulation:
    protocol = load_protocol()
    rows, notes = read_rows(find_places(arguments), protocol, split)
    baseline_label = None
    comparisons: list[Comparison] = []
    if baseline is not None:
        baseline_row = find_baseline(rows, baseline)
        baseline_label = baseline_row.label
        comparisons, notes_on_pairing = against_baseline(rows, baseline_row, protocol)
        notes += notes_on_pairing
    return Tabulation(
        scorer_version=SCORER_VERSION,
        split=split,
        confidence=protocol.confidence,
        rows=[_tabulated(row) for row in rows],
        baseline=baseline_label,
        comparisons=comparisons,
        notes=_what_was_tested(rows) + notes,
    )


def _tabulated(row: ArmRow) -> TabulatedArm:
    first = row.first
    result = row.result
    steps = {point.epoch: point.steps for point in row.curve}
    epochs = [TabulatedEpoch(**asdict(epoch), steps=steps[epoch.epoch]) for epoch in result.epochs]
    return TabulatedArm(
        label=row.label,
        folder=str(row.folder),
        study=first.study,
        arm=result.arm,
        model=first.model.name,
        dataset=first.dataset.name,
        n=first.problems[row.split],
        split=row.split,
        cell=first.report.cell,
        problems=row.problems,
        seeds=result.seeds,
        steps=epochs[-1].steps,
        samples=epochs[-1].samples,
        epochs=epochs,
        curve=row.curve,
        gain=result.gain if first.steps else None,
    )


def _what_was_tested(rows: Sequence[ArmRow]) -> list[str]:
    labels_by_subject: dict[str, list[str]] = {}
    for row in rows:
        subject = f"The model {row.first.model.name} on {row.tested_on}"
        labels_by_subject.setdefault(subject, []).append(f"'{row.label}'")
    notes = []
    if len({row.problems for row in rows}) > 1:
        notes.append("Scores on different problems cannot be compared.")
    for subject, labels in labels_by_subject.items():
        which = ", ".join(labels) if len(labels_by_subject) > 1 else "every row"
        notes.append(f"{subject}: {which}.")
    return notes
