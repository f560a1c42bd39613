"""The verdicts, for a reader who does not know the packaged studies."""

from collections.abc import Sequence
from dataclasses import replace

from klrepro.analysis.study import Study
from klrepro.analysis.verdicts import Claim, judge_claims, why_out_of_scope
from klrepro.report.names import model_label, problems_label
from klrepro.report.templates import phrase

_WITHOUT_A_STUDY = ("speed", "memory")


def claims_in_plain_words(study: Study, claims: Sequence[Claim] | None = None) -> list[Claim]:
    """A claim that belongs to another study says what that study is, which its name does not tell a newcomer."""

    def reworded(claim: Claim) -> Claim:
        if claim.verdict != "not tested" or claim.id in _WITHOUT_A_STUDY:
            return claim
        scope = study.protocol.scope_of(claim.id, study.first.study)
        is_elsewhere = (scope.study, scope.base) != (study.first.study, study.first.base)
        if not (is_elsewhere and claim.reason == why_out_of_scope(study, scope)):
            return claim
        reason = phrase("another_experiment", scope, model_label(scope.model), problems_label(scope.dataset))
        return replace(claim, reason=reason)

    return [reworded(claim) for claim in claims or judge_claims(study)]
