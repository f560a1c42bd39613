"""The post's claims, judged by the protocol."""

from dataclasses import dataclass
from typing import Literal

from klrepro.analysis.protocol import Accuracy, Protocol
from klrepro.analysis.results import RunResult, average_arms, representative

Verdict = Literal["reproduced", "not reproduced", "inconclusive", "not tested"]


@dataclass(frozen=True)
class Claim:
    id: str
    verdict: Verdict
    reason: str


def judge_claims(runs: list[RunResult], protocol: Protocol) -> list[Claim]:
    untested = [Claim(id, "not tested", reason) for id, reason in protocol.not_tested.items()]
    return [Claim("accuracy", *_judge_accuracy(runs, protocol)), *untested]


def _judge_accuracy(runs: list[RunResult], protocol: Protocol) -> tuple[Verdict, str]:
    claim = protocol.accuracy
    if obstacle := _why_not_tested(runs, claim):
        return "not tested", obstacle
    (arm,) = average_arms([run for run in runs if run.manifest.arm == claim.arm], protocol.confidence)
    verdicts, findings = set(), []
    for when, claimed, score in (("Before", claim.start, arm.epochs[0]), ("After", claim.end, arm.epochs[-1])):
        low, high = score.strict_interval
        verdicts.add(_compare(low, high, claimed - claim.tolerance, claimed + claim.tolerance))
        findings.append(
            f"{when} training: {score.strict:.1%} ({low:.1%} to {high:.1%}) against {claimed:.0%}; "
            f"lenient {score.lenient:.1%}."
        )
    if len(arm.seeds) == 1:
        findings.append("With one seed, the intervals cover the choice of problems only.")
    worst_first: tuple[Verdict, ...] = ("not reproduced", "inconclusive", "reproduced")
    return next(verdict for verdict in worst_first if verdict in verdicts), " ".join(findings)


def _compare(low: float, high: float, floor: float, ceiling: float) -> Verdict:
    if floor <= low and high <= ceiling:
        return "reproduced"
    return "not reproduced" if high < floor or low > ceiling else "inconclusive"


def _why_not_tested(runs: list[RunResult], claim: Accuracy) -> str | None:
    any_run = representative(runs)
    if (any_run.study, any_run.model.name, any_run.dataset.name) != (claim.study, claim.model, claim.dataset):
        return (
            f"The claim is about {claim.model} on {claim.dataset}, in the study '{claim.study}'. "
            f"This is the study '{any_run.study}', with the model {any_run.model.name} "
            f"on {any_run.dataset.name} problems."
        )
    manifests = [run.manifest for run in runs if run.manifest.arm == claim.arm]
    if not manifests:
        return f"The arm {claim.arm} was not run."
    for manifest in manifests:
        if manifest.changes:
            return f"The recipe was changed: {', '.join(manifest.changes)}."
        if (manifest.epochs, manifest.problems["test"]) != (claim.epochs, claim.test_problems):
            return f"The claim needs {claim.epochs} epochs and all {claim.test_problems:,} test problems."
        if manifest.status != "complete":
            return f"Seed {manifest.seed} of {claim.arm} is {manifest.status}."
    return None
