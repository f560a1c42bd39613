"""The post's claims, judged by the protocol that the runs were made under."""

from dataclasses import dataclass, field, replace

from klrepro.analysis import findings
from klrepro.analysis.findings import Estimate, Finding
from klrepro.analysis.study import Study
from klrepro.protocol.rules import Scope
from klrepro.protocol.scope import Setup, find_obstacle, harmless_among
from klrepro.protocol.tolerance import Verdict

MEMORY_IS_UNDEFINED = "The post does not say what was measured."
_SPEED_NEEDS_A_LOG = "It takes a log of the same workload under verl 0.2, for klrepro audit --baseline."
_UNKNOWN_PROTOCOL = "Its runs were made under a protocol that this klrepro does not have."


@dataclass(frozen=True)
class Claim:
    id: str
    verdict: Verdict
    reason: str
    observed: str | None = None
    """What a study saw that does not test the claim."""
    caveats: list[str] = field(default_factory=list)
    """Sentences on the runs behind a verdict. The reason ends with them."""
    estimates: list[Estimate] = field(default_factory=list)
    """What was held against the claim, or observed."""


def judge_claims(study: Study) -> list[Claim]:
    """Where runs were made under several protocols, a clear verdict must hold under each."""
    claims = _judge_all(study)
    for protocol in study.later_protocols:
        others = {claim.id: claim for claim in _judge_all(replace(study, protocol=protocol))}
        claims = [_agreed(claim, others.get(claim.id, claim)) for claim in claims]
    return claims


def _agreed(claim: Claim, other: Claim) -> Claim:
    if claim.verdict in (other.verdict, "not tested"):
        return claim
    if other.verdict == "not tested":
        return other
    reason = f"Its runs were made under several protocols, which disagree. {claim.reason}"
    return replace(claim, verdict="inconclusive", reason=reason)


def _judge_all(study: Study) -> list[Claim]:
    protocol = study.protocol
    accuracy = findings.find_accuracy(study, protocol.accuracy) if study.trains else findings.find_start(study)
    claims = [_judge(study, "accuracy", accuracy)]
    if study.first.study == protocol.origin_accuracy.scope.study:
        claims.append(_judge(study, "origin_accuracy", findings.find_accuracy(study, protocol.origin_accuracy)))
    return [
        *claims,
        _judge(study, "collapse", findings.find_collapse(study)),
        Claim("speed", "not tested", _SPEED_NEEDS_A_LOG),
        Claim("memory", "not tested", MEMORY_IS_UNDEFINED),
        _judge(study, "overlap_idle", findings.find_overlap_idle(study)),
        _judge(study, "overlap_variance", findings.find_overlap_variance(study)),
        _judge(study, "health", findings.find_health(study)),
    ]


def _judge(study: Study, id: str, finding: Finding | None) -> Claim:
    scope = study.protocol.scope_of(id, study.first.study)
    obstacle = why_out_of_scope(study, scope) or why_too_early(study, scope)
    if study.protocol_changed and not obstacle:
        obstacle = _UNKNOWN_PROTOCOL
    if finding is None:
        return Claim(id, "not tested", obstacle or "The records lack its measure.")
    if obstacle:
        return Claim(id, "not tested", obstacle, finding.text, estimates=finding.estimates)
    verdict, sentences, caveats = finding.verdict, [finding.text], _caveats(study, scope)
    if finding.seeds is not None and finding.seeds < scope.min_seeds:
        verdict = "inconclusive"
        sentences.append(f"A clear verdict takes {scope.min_seeds} seeds, and this rests on {finding.seeds}.")
    return Claim(id, verdict, " ".join(sentences + caveats), caveats=caveats, estimates=finding.estimates)


def _caveats(study: Study, scope: Scope) -> list[str]:
    runs = [run for run in study.runs if run.manifest.arm in scope.arms]
    caveats = [
        f"Seed {run.manifest.seed} of {run.manifest.arm} was rolled back, and went on at a learning rate of "
        f"{run.training.final_lr:g}."
        for run in runs
        if run.training.rollbacks
    ]
    if counts := sorted({len(run.manifest.hardware["gpus"]) for run in runs} - {scope.gpus}):
        caveats.append(
            f"It ran on {' and '.join(map(str, counts))} GPUs, where the post has {scope.gpus}. The protocol allows "
            "that, since the loss is the same at any number of ranks."
        )
    if allowed := harmless_among((key for run in runs for key in run.manifest.changes), study.protocol):
        caveats.append(f"Changed, as the protocol allows: {', '.join(sorted(allowed))}.")
    return caveats


def why_out_of_scope(study: "Study", scope: Scope) -> str | None:
    manifests = [study.first, *(run.manifest for run in study.runs)]
    return find_obstacle([Setup.of(manifest) for manifest in manifests], scope, study.protocol)


def why_too_early(study: "Study", scope: Scope) -> str | None:
    """Judging the seeds that happen to be done would let a study end when it looks right."""
    unfinished = [(run.manifest.arm, run.manifest.seed) for run in study.runs if not run.has_ended]
    waiting = (
        f"Seed {seed} of {arm} is unfinished." for arm, seed in unfinished + study.not_started if arm in scope.arms
    )
    return next(waiting, None)
