"""The post's claims, judged by the protocol."""

from dataclasses import dataclass

from klrepro.analysis import findings
from klrepro.analysis.findings import Finding, Verdict
from klrepro.analysis.protocol import Scope
from klrepro.analysis.scope import why_out_of_scope, why_too_early
from klrepro.analysis.study import Study

MEMORY_IS_UNDEFINED = "The post does not say what was measured."
_SPEED_NEEDS_A_LOG = "It takes a log of the same workload under verl 0.2, for klrepro audit --baseline."


@dataclass(frozen=True)
class Claim:
    id: str
    verdict: Verdict
    reason: str
    observed: str | None = None
    """What a study saw that does not test the claim."""


def judge_claims(study: Study) -> list[Claim]:
    protocol = study.protocol

    def judge(id: str, finding: Finding | None) -> Claim:
        scope: Scope = getattr(protocol, id).scope
        obstacle = why_out_of_scope(study, scope) or why_too_early(study, scope)
        if obstacle or finding is None:
            return Claim(
                id, "not tested", obstacle or "The records lack its measure.", finding.text if finding else None
            )
        return Claim(id, finding.verdict, finding.text)

    claims = [judge("accuracy", findings.find_accuracy(study, protocol.accuracy))]
    if study.first.study == protocol.origin_accuracy.scope.study:
        claims.append(judge("origin_accuracy", findings.find_accuracy(study, protocol.origin_accuracy)))
    return [
        *claims,
        judge("collapse", findings.find_collapse(study)),
        Claim("speed", "not tested", _SPEED_NEEDS_A_LOG),
        Claim("memory", "not tested", MEMORY_IS_UNDEFINED),
        judge("overlap_idle", findings.find_overlap_idle(study)),
        judge("overlap_variance", findings.find_overlap_variance(study)),
        judge("health", findings.find_health(study)),
    ]
