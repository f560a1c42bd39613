"""For each sweep, the figures and the table that answer its question."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from klrepro.analysis.collapse import CollapseRisk
from klrepro.analysis.findings import describe_ratio
from klrepro.analysis.results import RunResult
from klrepro.analysis.study import Study
from klrepro.report.accuracy_charts import arm_styles
from klrepro.report.drawing import Style, named_rows, percent_axis, say_empty, styles_for
from klrepro.report.names import arm_labels
from klrepro.report.parts import Chart, Section, Table
from klrepro.util.numbers import number


@dataclass(frozen=True)
class Measure:
    field: str
    """Of a run's Training."""
    label: str
    style: str = ".3g"

    def values(self, runs: list[RunResult]) -> list[float]:
        return [value for run in runs if (value := getattr(run.training, self.field)) is not None]

    def mean(self, runs: list[RunResult]) -> str:
        return number(fmean(values) if (values := self.values(runs)) else None, self.style)


SPEED = Measure("tokens_per_second", "Tokens a second", ",.0f")
MEMORY = Measure("peak_memory_gb", "Peak memory in GB")
UTILISATION = Measure("gpu_utilization", "GPU utilisation", ".0%")
SATURATED = Measure("saturated_share", "Controller saturated", ".0%")
_MEAN_KL = Measure("mean_kl", "Mean KL to the reference")
_IDLE = Measure("gpu_idle_share", "GPUs idle", ".0%")
_VARIANCE = Measure("kl_variance", "Variance of KL's changes")
_LEADING_MEASURES = {"kl_target": _MEAN_KL, "overlap": _VARIANCE, "throughput": SPEED}


def sweep_sections(study: Study) -> list[Section]:
    build = _SWEEPS.get(study.first.study)
    return [build(study)] if build else []


def sweep_finding(study: Study) -> str:
    """The answer to a sweep's own question, for the report's opening."""
    if study.first.study == "collapse":
        return " ".join(map(_collapse_finding, study.collapse))
    measure, labels = _LEADING_MEASURES.get(study.first.study), arm_labels(study)
    means = {arm: fmean(values) for arm, runs in study.ended.items() if measure and (values := measure.values(runs))}
    if not measure or len(means) < 2:
        return ""
    low, *_, high = (f"{means[arm]:{measure.style}} ({labels[arm]})" for arm in sorted(means, key=means.__getitem__))
    return f"{measure.label} ranged from {low} to {high}."


def _collapse_finding(risk: CollapseRisk) -> str:
    low, high = risk.interval
    meaning = "is a sign that KL prevents" if low > 1 else "does not show that KL prevents"
    if high is not None and high < 1:
        meaning = "is a sign that KL raises the risk of"
    return (
        f"At learning rate {risk.lr:g}, {risk.with_kl.collapsed} of {risk.with_kl.runs} runs collapsed with KL and "
        f"{risk.without_kl.collapsed} of {risk.without_kl.runs} without, which {meaning} collapse."
    )


def collapse_table(study: Study) -> Table:
    rule, claim = study.protocol.collapse_rule, study.protocol.collapse
    rows = [
        [
            f"{risk.lr:g}",
            *(f"{rate.collapsed} of {rate.runs}" for rate in (risk.with_kl, risk.without_kl)),
            describe_ratio(risk),
            f"{risk.seeds_needed or 'very many'} (from a rate of {risk.assumed_rate:.0%})",
        ]
        for risk in study.collapse
    ]
    caption = (
        f"Collapses: a dev score under {rule.share_of_best:.0%} of its best so far and at least "
        f"{100 * rule.min_drop:g} points below it, or weights that are not finite."
    )
    header = [
        "Learning rate",
        "With KL",
        "Without KL",
        "Risk ratio",
        f"Seeds an arm to show a ratio of {claim.ratio:g}",
    ]
    return Table(header, rows, caption)


def _by_arm(title: str, text: str, measures: list[Measure], study: Study) -> Section:
    measured = [measure for measure in measures if measure.values(study.runs)]
    charts = [
        Chart(
            f"sweep-{each.field.replace('_', '-')}", f"{each.label}. Each mark is a seed.", partial(_dots, study, each)
        )
        for each in measured
    ]
    rows = [[arm, *(measure.mean(runs) for measure in measures)] for arm, runs in study.ended.items()]
    return Section(title, text, charts, [Table(["Arm", *(measure.label for measure in measures)], rows)])


def _dots(study: Study, measure: Measure, axes: Axes) -> None:
    styles = arm_styles(study)
    for row, (arm, runs) in enumerate(study.ended.items()):
        if values := measure.values(runs):
            axes.barh(row, fmean(values), 0.6, color=styles[arm]["color"], alpha=0.3)
            spread = [row + 0.4 * ((place + 0.5) / len(values) - 0.5) for place in range(len(values))]
            axes.plot(values, spread, styles[arm]["marker"], color=styles[arm]["color"], clip_on=False)
    named_rows(axes, list(study.ended) or [""], measure.label)
    axes.locator_params("x", nbins=4)
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0) if measure.style.endswith("%") else "{x:g}")


def _collapse(study: Study) -> Section:
    chart = Chart("sweep-collapse", "The share of runs that collapsed, with its interval.", partial(_rates, study))
    text = "The guard only observes, so nothing steps in. Only the recipe's own learning rate bears on the claim."
    return Section("Does KL prevent collapse?", text, [chart], [collapse_table(study)])


def _rates(study: Study, axes: Axes) -> None:
    if not study.collapse:
        return say_empty(axes, "No pair of arms has ended.")
    styles = styles_for(["with KL", "without KL"])
    for place, risk in enumerate(study.collapse):
        for (label, style), rate, shift in zip(
            styles.items(), (risk.with_kl, risk.without_kl), (-0.1, 0.1), strict=True
        ):
            axes.plot([place + shift] * 2, rate.interval, color=style["color"])
            look: Style = style | {"linestyle": "", "markersize": 4, "clip_on": False}
            axes.plot(place + shift, rate.collapsed / rate.runs, label=label, **look)
    axes.set_xticks(range(len(study.collapse)), [f"{risk.lr:g}" for risk in study.collapse])
    axes.set(xlabel="The actor's learning rate", xlim=(-0.5, len(study.collapse) - 0.5), ylim=(0, 1.02))
    percent_axis(axes, "Runs that collapsed")


_SWEEPS: dict[str, Callable[[Study], Section]] = {
    "kl_target": partial(
        _by_arm,
        "Does the KL target matter?",
        "On a saturated step KL is so far from its target that the coefficient moves at full rate.",
        [SATURATED, _MEAN_KL],
    ),
    "overlap": partial(
        _by_arm,
        "What does overlap change?",
        "Overlap is the actor's mini-batch over the critic's. Idle time is measured only on GPUs.",
        [_IDLE, _VARIANCE, SPEED],
    ),
    "collapse": _collapse,
    "throughput": partial(
        _by_arm,
        "Which engine and placement is fastest?",
        "Speed is the median step, without saving. Memory is that of the fullest GPU, or on a CPU the largest worker.",
        [SPEED, MEMORY, UTILISATION],
    ),
}
