"""What the report says, in order. HTML, Markdown and W&B all show this, so they cannot differ."""

from klrepro.analysis.study import Study
from klrepro.analysis.summary import Summary
from klrepro.evidence.ledger import load_ledger
from klrepro.record.history import COMMON_KL
from klrepro.report import context_sections, opening, result_sections
from klrepro.report.beside_the_claim import beside_the_claim_sections
from klrepro.report.by_step import by_step_sections
from klrepro.report.examples import example_sections
from klrepro.report.further import further_sections
from klrepro.report.others import others_runs, published_scores
from klrepro.report.parts import Report, Section, Table
from klrepro.report.signal import group_sections, signal_sections
from klrepro.report.sources import study_sources
from klrepro.report.stability import stability
from klrepro.report.start import start_section
from klrepro.report.sweeps import MEMORY, SATURATED, SPEED, UTILISATION, Measure, sweep_sections
from klrepro.report.training_charts import behaviour_charts, kl_charts, stage_seconds, time_chart


def build_report(study: Study, reference: Summary | None) -> Report:
    claims, first = opening.claims_in_plain_words(study), study.first
    ledger = load_ledger()
    sections = [
        context_sections.what_ran(study),
        result_sections.verdicts(study, claims),
        *beside_the_claim_sections(study, ledger),
        *(_training_sections(study, reference) if study.trains else [start_section(study, ledger)]),
        *further_sections(study),
        others_runs(ledger, study.protocol),
        published_scores(ledger),
        context_sections.provenance(study),
    ]
    title = f"Study {first.study}{f' over {first.base}' if first.base else ''}: {first.purpose}"
    return Report(title, opening.finding(study, claims), opening.cautions(study), sections, study_sources(study))


def _training_sections(study: Study, reference: Summary | None) -> list[Section]:
    return [
        *sweep_sections(study),
        *signal_sections(study),
        result_sections.accuracy(study, reference),
        *by_step_sections(study),
        result_sections.cost(study),
        result_sections.strict_against_lenient(study),
        *example_sections(study),
        result_sections.comparisons(study),
        stability(study),
        _kl(study),
        *group_sections(study),
        Section(
            "Length and entropy", "On each step's training samples. One line for each run.", behaviour_charts(study)
        ),
        _time(study),
        *context_sections.departures_from_study(study),
        context_sections.departures(study),
    ]


def _kl(study: Study) -> Section:
    how = (
        "by k3" if all(COMMON_KL in line for run in study.runs for line in run.steps) else "from the same line of verl"
    )
    text = (
        f"On each step's training samples, {how} in every arm. One line for each run. The warm-up ends where the "
        "stable phase is marked."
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
