"""For a study of the claim's model that tests no claim: its scores, the post's and other people's, in one table."""

from klrepro.analysis.study import Study
from klrepro.evidence.findings import is_qwen_7b
from klrepro.evidence.ledger import Ledger, model_name
from klrepro.report.parts import Link, Section, Table
from klrepro.util.numbers import number, percent


def beside_the_claim_sections(study: Study, ledger: Ledger) -> list[Section]:
    if "beside_the_claim" not in study.first.report.sections:
        return []
    claim = study.protocol.accuracy
    ours = [
        [
            "Measured here",
            model_name(study.first.model.name),
            f"{arm.arm}, on {study.first.dataset.name}",
            *(percent(end.strict, end.strict_interval) for end in (arm.epochs[0], arm.epochs[-1])),
        ]
        for arm in study.arms.values()
    ]
    claimed = ["The post's claim", model_name(claim.scope.model), "PPO", number(claim.start, ".0%"), f"{claim.end:.0%}"]
    others = [
        [
            Link("Another's run", entry.source.url),
            *(text or "not stated" for text in (entry.model, entry.algorithm)),
            *(number(score, ".1%") for score in (entry.start, entry.end)),
        ]
        for entry in filter(is_qwen_7b, ledger.entries)
    ]
    text = (
        "This study's recipe is not the post's, so it tests no claim. Only the rows that say so were measured here, "
        "by the strict score. The others' runs differ in recipe, and some in scoring: see Others' runs."
    )
    table = Table(["Source", "Model", "Training", "Start", "End"], [*ours, claimed, *others])
    return [Section("Beside the claim", text, tables=[table])]
