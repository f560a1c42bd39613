"""What the report says, in order. HTML, Markdown and W&B all show this, so they cannot differ."""

from collections.abc import Sequence

from klrepro.analysis.study import Study
from klrepro.analysis.summary import Summary
from klrepro.analysis.verdicts import Claim, judge_claims
from klrepro.evidence.ledger import load_ledger
from klrepro.record.history import HANDOVER_ALERT
from klrepro.report import context_sections, result_sections
from klrepro.report.others import others_runs, published_scores
from klrepro.report.parts import Report, Section, Table
from klrepro.report.start import start_section
from klrepro.report.sweeps import MEMORY, SATURATED, SPEED, UTILISATION, Measure, sweep_sections
from klrepro.report.training_charts import behaviour_charts, kl_charts, stage_seconds, time_chart


def build_report(study: Study, reference: Summary | None, claims: Sequence[Claim] | None = None) -> Report:
    claims, first = claims or judge_claims(study), study.first
    ledger = load_ledger()
    sections = [
        context_sections.what_ran(study),
        result_sections.verdicts(study, claims),
        *(_training_sections(study, reference) if study.trains else [start_section(study, ledger)]),
        others_runs(ledger, study.protocol),
        published_scores(ledger),
        context_sections.provenance(study),
    ]
    title = f"Study {first.study}{f' over {first.base}' if first.base else ''}: {first.purpose}"
    return Report(title, _finding(study, claims), _cautions(study), sections)


def _training_sections(study: Study, reference: Summary | None) -> list[Section]:
    return [
        *sweep_sections(study),
        result_sections.accuracy(study, reference),
        result_sections.cost(study),
        result_sections.strict_against_lenient(study),
        result_sections.comparisons(study),
        _kl(study),
        Section(
            "Length and entropy", "On each step's training samples. One line for each run.", behaviour_charts(study)
        ),
        _time(study),
        context_sections.departures(study),
    ]


def _finding(study: Study, claims: Sequence[Claim]) -> str:
    accuracy, *others = claims
    judged = [accuracy, *(claim for claim in others if claim.verdict != "not tested")]
    sentences = [
        f"The claim '{study.protocol.claims[claim.id]}' is {claim.verdict.upper()}. {claim.reason}" for claim in judged
    ]
    is_evidence = any(claim.verdict != "not tested" for claim in claims)
    return " ".join(sentences + ["Nothing below is a verdict on the post."] * (not is_evidence))


def _cautions(study: Study) -> list[str]:
    runs, total = study.runs, len(study.runs) + len(study.not_started)
    counts = {
        "unfinished, and left out of the means": sum(not run.has_ended for run in runs) + len(study.not_started),
        "stopped by the guard, and counted at their last evaluated epoch": sum(
            run.manifest.status == "stopped" for run in runs
        ),
        "collapsed, and counted as they are": sum(run.has_collapsed(study.protocol.collapse_rule) for run in runs),
        "continued under GRPO, and shown apart": sum(run.arm != run.manifest.arm for run in runs),
        "answers may not have come from the trained weights; see the alerts in events.jsonl": sum(
            any(alert.get("name") == HANDOVER_ALERT for alert in run.history.of("alert")) for run in runs
        ),
    }
    cautions = [f"{count} of {total} runs: {what}." for what, count in counts.items() if count]
    return cautions + ["The protocol has changed since these runs were made."] * study.protocol_changed


def _kl(study: Study) -> Section:
    text = (
        "On each step's training samples, from the same line of verl in every arm. One line for each run. The warm-up "
        "ends where the stable phase is marked."
    )
    measures = (
        Measure("mean_reward", "Mean reward"),
        Measure("mean_reference_kl", "Mean KL to the reference"),
        SATURATED,
    )
    rows = [
        [
            arm,
            *(measure.mean(runs) for measure in measures),
            *(str(sum(len(run.history.of(kind)) for run in runs)) for kind in ("alert", "rollback", "out_of_memory")),
        ]
        for arm, runs in study.ended.items()
    ]
    header = ["Arm", *(measure.label for measure in measures), "Alerts", "Rollbacks", "Out of memory"]
    return Section("KL", text, kl_charts(study), [Table(header, rows)])


def _time(study: Study) -> Section:
    text = (
        "An arm without a KL term makes the reference pass only so that KL can be measured. The hand-over gives the "
        "actor's weights to the rollout."
    )
    measures, stages = (SPEED, UTILISATION, MEMORY), {"step": "Step", "ref": "Reference", "update_weights": "Hand-over"}
    rows = [
        [arm, *(f"{stage_seconds(runs, stage):.3g} s" for stage in stages), *(each.mean(runs) for each in measures)]
        for arm, runs in study.ended.items()
    ]
    table = Table(["Arm", *stages.values(), *(measure.label for measure in measures)], rows)
    return Section("Time", text, [time_chart(study)], [table])
