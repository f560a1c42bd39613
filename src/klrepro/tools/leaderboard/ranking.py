"""Ranks the entries, and words the table. An entry is above another only where a paired test tells them apart."""

import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import combinations
from pathlib import Path

from klrepro.results.analysis.comparisons import Comparison, compare_pairs
from klrepro.results.claims.protocol import load_protocol
from klrepro.spec.tasks import TASKS
from klrepro.tools.leaderboard.entries import AdmittedArm, BenchmarkScores, admit
from klrepro.tools.leaderboard.rules import BenchmarkRules
from klrepro.util.errors import InputError
from klrepro.util.terminal import table
from klrepro.util.wording import counted, listed, paragraph, percent


@dataclass(frozen=True)
class BenchmarkFacts:
    study: str
    model: str
    problems: int
    seeds: list[int]
    samples: int
    k: int
    """The k of pass@k."""
    transfer_task: str | None


@dataclass(frozen=True)
class RankedEntry(BenchmarkScores):
    name: str
    arm: str
    label: str | None
    folder: str
    yours: bool
    by_seed: list[float]
    places: tuple[int, int]
    """The best and the worst place that it could have, given the entries that are clearly above and below it."""
    not_apart_from: list[str]
    minutes: float
    machines: list[str]
    cannot_repeat: str | None


@dataclass(frozen=True)
class RefusedEntry:
    name: str
    arm: str
    folder: str
    yours: bool
    reasons: list[str]
    fails: bool


@dataclass(frozen=True)
class Leaderboard:
    """What --json prints."""

    ok: bool
    benchmark: BenchmarkFacts
    confidence: float
    untrained: BenchmarkScores | None
    entries: list[RankedEntry]
    """By falling score."""
    comparisons: list[Comparison]
    refused: list[RefusedEntry]
    notes: list[str]


def make_leaderboard(folders: Sequence[Path], rules: BenchmarkRules) -> Leaderboard:
    protocol = load_protocol()
    admissions = admit(folders, rules, protocol.confidence)
    if not (admissions.admitted or admissions.refused):
        raise InputError(" ".join([f"There is no entry of '{rules.study}' to show.", *admissions.notes]))
    admitted = list(admissions.admitted.values())
    best_first = sorted(admitted, key=lambda entry: -entry.trained.score)

    pairs = list(combinations([entry.final for entry in best_first], 2))
    comparisons = [comparison for comparison in compare_pairs(pairs, protocol) if comparison.score == "strict"]
    apart = set()
    for comparison in comparisons:
        if comparison.p_holm is not None and comparison.p_holm < 1 - protocol.confidence:
            apart.add((comparison.a, comparison.b))

    names = [entry.final.arm for entry in best_first]
    refused = [
        RefusedEntry(
            name=refusal.study.name_of(refusal.arm),
            arm=refusal.arm,
            folder=str(refusal.study.path),
            yours=not refusal.study.is_reference,
            reasons=refusal.reasons,
            fails=refusal.fails,
        )
        for refusal in admissions.refused.values()
    ]
    return Leaderboard(
        ok=not any(refusal.fails for refusal in refused),
        benchmark=_facts_of(rules),
        confidence=protocol.confidence,
        untrained=admitted[0].untrained if admitted else None,
        entries=[_ranked(entry, names, apart) for entry in best_first],
        comparisons=comparisons,
        refused=refused,
        notes=admissions.notes,
    )


def describe_leaderboard(board: Leaderboard) -> str:
    facts = board.benchmark
    opening = (
        f"Study '{facts.study}': {facts.model} after {counted(facts.samples, 'training sample')}.\n"
        f"The score is strict, on {counted(facts.problems, 'test problem')}: the mean of seeds {listed(facts.seeds)}, "
        f"with its {board.confidence:.0%} interval."
    )
    parts = [opening]
    if board.entries:
        parts += [_table(board), _how_to_read(board)]
    else:
        parts.append("No arm is an entry.")
    if board.refused:
        parts.append(_refusals(board.refused))
    if board.notes:
        parts.append("\n".join(map(paragraph, board.notes)))
    return "\n\n".join(parts)


def _facts_of(rules: BenchmarkRules) -> BenchmarkFacts:
    recipe = rules.recipe
    return BenchmarkFacts(
        study=rules.study,
        model=recipe.model.name,
        problems=recipe.data.test,
        seeds=rules.seeds,
        samples=rules.samples,
        k=recipe.running.samples,
        transfer_task=recipe.transfer_task,
    )


def _ranked(entry: AdmittedArm, names: Sequence[str], apart: set[tuple[str, str]]) -> RankedEntry:
    """`apart` has the pairs of names that are clearly apart, each with the better one first."""
    name = entry.final.arm
    above = [other for other in names if (other, name) in apart]
    below = [other for other in names if (name, other) in apart]
    return RankedEntry(
        **asdict(entry.trained),
        name=name,
        arm=entry.arm,
        label=entry.label,
        folder=str(entry.study.path),
        yours=not entry.study.is_reference,
        by_seed=[scored.share("strict") for scored in entry.final.by_seed.values()],
        places=(1 + len(above), len(names) - len(below)),
        not_apart_from=[other for other in names if other not in (name, *above, *below)],
        minutes=entry.minutes,
        machines=entry.machines,
        cannot_repeat=entry.cannot_repeat,
    )


def _table(board: Leaderboard) -> str:
    machines = _machines_of(board)
    rows = []
    for entry in board.entries:
        minutes = f"{entry.minutes:.1f}"
        if len(machines) > 1:
            minutes += "".join(f" [{machines.index(machine) + 1}]" for machine in entry.machines)
        name = f"{entry.name} (yours)" if entry.yours else entry.name
        rows.append(
            {
                "Place": _places(entry),
                "Entry": f"{name}\n  {entry.label}" if entry.label else name,
                "Score": percent(entry.score, entry.interval),
                **_further_scores(entry, board.benchmark),
                "Minutes": minutes,
            }
        )
    columns = ["Place", "Entry", "Score", f"pass@{board.benchmark.k}", "transfer", "Minutes"]
    header = [column for column in columns if any(column in row for row in rows)]
    cells = [[row.get(column, "-") for column in header] for row in rows]
    return table(header, cells if sys.stdout.isatty() else [header, *cells])  # bare numbers need it in a pipe too


def _places(entry: RankedEntry) -> str:
    best, worst = entry.places
    return str(best) if best == worst else f"{best}-{worst}"


def _further_scores(scores: BenchmarkScores, facts: BenchmarkFacts) -> dict[str, str]:
    """Words those that were recorded, by their names."""
    further = {f"pass@{facts.k}": scores.pass_at_k, "transfer": scores.transfer}
    return {name: percent(share) for name, share in further.items() if share is not None}


def _machines_of(board: Leaderboard) -> list[str]:
    return list(dict.fromkeys(machine for entry in board.entries for machine in entry.machines))


def _how_to_read(board: Leaderboard) -> str:
    lines = []
    if board.untrained:
        scores = [percent(board.untrained.score, board.untrained.interval)]
        scores += [f"{name} {share}" for name, share in _further_scores(board.untrained, board.benchmark).items()]
        lines.append(f"Untrained: {', '.join(scores)}.")
    if board.benchmark.transfer_task and any(entry.transfer is not None for entry in board.entries):
        lines.append(f"Transfer is the score on {TASKS[board.benchmark.transfer_task].title}, which no run trained on.")
    machines = [paragraph(machine) for machine in _machines_of(board)]
    if len(machines) == 1:
        lines.append(f"Minutes are the median run's, on {machines[0]}.")
    else:
        numbered = "; ".join(f"[{number}] {machine}" for number, machine in enumerate(machines, 1))
        lines.append(f"Minutes are the median run's, and compare only on one machine: {numbered}.")
    repeating = [entry.name for entry in board.entries if not entry.cannot_repeat]
    which = "every entry" if len(repeating) == len(board.entries) else listed(repeating) or "no entry"
    lines.append(f"On other processors, `klrepro replicate` repeats {which} to the bit.")
    if board.comparisons:
        lines += ["", *_what_is_apart(board)]
    return "\n".join(lines)


def _what_is_apart(board: Leaderboard) -> list[str]:
    method = f"paired by problem and seed, with Holm's correction for {counted(len(board.comparisons), 'pair')}"
    groups = _groups_not_apart(board.entries)
    if not groups:
        return [f"All entries are clearly apart ({method})."]
    return [
        f"Not clearly apart ({method}):",
        *(f"  {' ~ '.join(group)}" for group in groups),
        "Their order may be chance, so a place is a range.",
    ]


def _groups_not_apart(entries: Sequence[RankedEntry]) -> list[list[str]]:
    """Gives the largest groups in which no two entries are clearly apart. An entry can be in several."""
    names = [entry.name for entry in entries]
    groups = {frozenset(names)}
    for first, second in combinations(entries, 2):
        if second.name in first.not_apart_from:
            continue
        holding_both = {group for group in groups if {first.name, second.name} <= group}
        groups -= holding_both
        for group in holding_both:
            groups |= {group - {first.name}, group - {second.name}}
        groups = {group for group in groups if not any(group < other for other in groups)}
    places = sorted(sorted(map(names.index, group)) for group in groups if len(group) > 1)
    return [[names[place] for place in group] for group in places]


def _refusals(refused: Sequence[RefusedEntry]) -> str:
    """Lists the refused arms. Those with the same reasons share them."""
    names_by_reasons: dict[tuple[str, ...], list[str]] = {}
    for refusal in refused:
        name = f"{refusal.name} (yours)" if refusal.yours else refusal.name
        names_by_reasons.setdefault(tuple(refusal.reasons), []).append(name)
    lines = ["Refused:"]
    for reasons, names in names_by_reasons.items():
        lines.append(f"  {paragraph(', '.join(names))}")
        lines += [f"    {reason}".replace("\n", " ") for reason in reasons]
    return "\n".join(lines)
