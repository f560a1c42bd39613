"""`klrepro evidence`: the ledger and its findings, for people and for programs."""

from dataclasses import asdict
from typing import Any

from klrepro.evidence.findings import RULE, find_all
from klrepro.evidence.ledger import Facts, Ledger
from klrepro.protocol.rules import Protocol
from klrepro.util.numbers import number
from klrepro.util.terminal import table

NOT_OURS = "These are other people's runs. None is the post's recipe, and none changes a verdict of ours."


def evidence_as_object(ledger: Ledger, protocol: Protocol) -> dict[str, Any]:
    return {
        "entries": [entry.as_object() for entry in ledger.entries],
        "scores": [score.model_dump() for score in ledger.scores],
        "claims": [asdict(finding) for finding in find_all(ledger.entries, protocol)],
        "rule": RULE,
    }


def evidence_as_text(ledger: Ledger, protocol: Protocol) -> str:
    lines = [NOT_OURS]
    for entry in ledger.entries:
        lines += [
            f"\n{entry.id}: {entry.model}, {entry.algorithm}. {describe_scores(entry)}, from a {entry.read_from}.",
            f"  Differs from the post: {'; '.join(entry.differences)}. {entry.note}".rstrip(),
            f"  {entry.source.url} (licence: {entry.licence})",
        ]
    rows = [[score.model, f"{score.score:.1%}", score.what, score.url] for score in ledger.scores]
    lines += ["\nOther published scores:", table(("Model", "Score", "What", "Source"), rows), f"\nThe rule: {RULE}"]
    for each in find_all(ledger.entries, protocol):
        lines += [f'\n{each.id}: {each.finding.upper()}. "{protocol.claims[each.id]}"', f"  {each.reason}"]
    return "\n".join(lines)


def describe_scores(run: Facts) -> str:
    return f"Start {number(run.start, '.1%')}, end {number(run.end, '.1%')}, steps {number(run.steps, ',')}"
