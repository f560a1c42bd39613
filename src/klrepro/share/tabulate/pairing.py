"""Each row's final scores against the baseline's, paired by seed and by problem."""

from collections.abc import Sequence

from klrepro.analysis.comparisons import ArmScores, Comparison, compare_pairs
from klrepro.protocol.rules import Protocol
from klrepro.share.tabulate.rows import Row
from klrepro.util.errors import InputError


def find_baseline(rows: Sequence[Row], name: str) -> Row:
    """By its label, or by its arm if only one row has that."""
    name = " ".join(name.split())
    found = [row for row in rows if row.label == name] or [row for row in rows if row.result.arm == name]
    if len(found) != 1:
        choices = ", ".join(f"'{row.label}'" for row in found or rows)
        raise InputError(f"--baseline '{name}' names {len(found) or 'no'} rows. Choose from: {choices}.")
    return found[0]


def against_baseline(rows: Sequence[Row], baseline: Row, protocol: Protocol) -> tuple[list[Comparison], list[str]]:
    """Holm's correction is over the rows, for each score. Also returns what a reader must be told."""
    others = [row for row in rows if row is not baseline]
    if not others:
        raise InputError(f"'{baseline.label}' is the only row, so nothing can be compared with it.")
    for row in others:
        if row.problems != baseline.problems:
            raise InputError(
                f"'{row.label}' and '{baseline.label}' cannot be paired, as they were tested on different problems: "
                f"{row.tested_on}, and {baseline.tested_on}. Leave out that row, or --baseline."
            )
    paired = [row for row in others if set(row.result.seeds) & set(baseline.result.seeds)]
    if not paired:
        raise InputError(f"No row shares a seed with '{baseline.label}', so nothing can be paired with it.")
    found = compare_pairs([(_finals(baseline), _finals(row)) for row in paired], protocol)
    unpaired = {row.label for row in others} - {row.label for row in paired}
    notes = [
        f"'{row.label}' shares no seed with the baseline, and is not paired." for row in others if row.label in unpaired
    ]
    notes += [
        f"'{row.label}' starts from another model than the baseline, so its difference is not training's alone."
        for row in paired
        if row.first.model != baseline.first.model
    ]
    return found, notes + list(dict.fromkeys(each.note for each in found if each.note))


def _finals(row: Row) -> ArmScores:
    return ArmScores.at_the_end(row.label, row.runs)
