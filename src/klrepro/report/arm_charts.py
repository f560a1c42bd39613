"""Charts with a mark for each arm or seed."""

from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from klrepro.analysis.kl_pull import last_epoch_kl
from klrepro.analysis.study import Study
from klrepro.report.accuracy_charts import arm_styles
from klrepro.report.drawing import Style, named_rows, percent_axis, say_empty, styles_for
from klrepro.report.tables.training import Measure


def draw_measure(study: Study, measure: Measure, axes: Axes) -> None:
    styles = arm_styles(study)
    for row, (arm, runs) in enumerate(study.ended.items()):
        if values := measure.values(runs):
            axes.barh(row, fmean(values), 0.6, color=styles[arm]["color"], alpha=0.3)
            spread = [row + 0.4 * ((place + 0.5) / len(values) - 0.5) for place in range(len(values))]
            axes.plot(values, spread, styles[arm]["marker"], color=styles[arm]["color"], clip_on=False)
    named_rows(axes, list(study.ended) or [""], measure.label)
    axes.locator_params("x", nbins=4)
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0) if measure.style.endswith("%") else "{x:g}")


def draw_collapse_rates(study: Study, axes: Axes) -> None:
    if not study.collapse:
        return say_empty(axes, "No pair of arms has ended.")
    styles = styles_for(["with KL", "without KL"])
    for place, risk in enumerate(study.collapse):
        for label, rate, shift in (("with KL", risk.with_kl, -0.1), ("without KL", risk.without_kl, 0.1)):
            axes.plot([place + shift] * 2, rate.interval, color=styles[label]["color"])
            look: Style = styles[label] | {"linestyle": "", "markersize": 4, "clip_on": False}
            axes.plot(place + shift, rate.collapsed / rate.runs, label=label, **look)
    axes.set_xticks(range(len(study.collapse)), [f"{risk.lr:g}" for risk in study.collapse])
    axes.set(xlabel="The actor's learning rate", xlim=(-0.5, len(study.collapse) - 0.5), ylim=(0, 1.02))
    percent_axis(axes, "Runs that collapsed")


def draw_kl_against_accuracy(study: Study, axes: Axes) -> None:
    if not study.ended:
        return say_empty(axes, "No run has ended.")
    for arm, runs in study.ended.items():
        marks = [(kl, run.test[-1].share("strict")) for run in runs if (kl := last_epoch_kl(run)) is not None]
        look: Style = arm_styles(study)[arm] | {"linestyle": "", "markersize": 5, "clip_on": False}
        axes.plot([kl for kl, _ in marks], [share for _, share in marks], label=arm, **look)
    axes.set_xlabel("KL to the reference in the last epoch, by k3")
    axes.set_xlim(left=0)
    percent_axis(axes, "Strict test accuracy")
