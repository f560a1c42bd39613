"""Test accuracy: by epoch, by cost, and strict against lenient."""

from functools import partial

from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter

from klrepro.analysis.study import Study
from klrepro.analysis.summary import Summary
from klrepro.analysis.verdicts import why_out_of_scope
from klrepro.recipe.schema import MINI_MODEL
from klrepro.record.scores import SCORES, Score
from klrepro.report.drawing import COLOURS, GREY, Style, count_axis, named_rows, percent_axis, say_empty, styles_for
from klrepro.report.incidents import mark_by_epoch
from klrepro.report.parts import Chart
from klrepro.util.terminal import printable

SCORE_MARKS = {"strict": (-0.15, COLOURS[6], "o"), "lenient": (0.15, COLOURS[4], "s")}
"""Each score's shift from its row, colour and marker."""


def arm_styles(study: Study) -> dict[str, Style]:
    return styles_for(run.arm for run in study.runs)


def by_epoch(study: Study, reference: Summary | None) -> list[Chart]:
    return [
        Chart(f"accuracy-{score}", f"{score.capitalize()} test accuracy.", partial(_by_epoch, study, reference, score))
        for score in SCORES
    ]


def by_cost(study: Study) -> list[Chart]:
    device = "GPU" if study.first.hardware["gpus"] else "CPU rank"
    costs = {"samples": "Training samples generated", "device_hours": f"{device}-hours of training steps"}
    return [
        Chart(f"accuracy-by-{cost.replace('_', '-')}", f"{label}.", partial(_by_cost, study, cost, label))
        for cost, label in costs.items()
    ]


def gains_chart(study: Study) -> Chart:
    return Chart("gains", "Gain in test accuracy under each score, with its interval.", partial(_gains, study))


def _by_epoch(study: Study, reference: Summary | None, score: Score, axes: Axes) -> None:
    styles = arm_styles(study)
    for run in study.runs:
        axes.plot([scored.share(score) for scored in run.test], color=styles[run.arm]["color"], linewidth=0.4)
        if not run.has_ended:
            axes.plot([], [], color=styles[run.arm]["color"], linewidth=0.4, label=f"{run.arm} (unfinished)")
    for name, arm in study.arms.items():
        low, high = zip(*(getattr(epoch, f"{score}_interval") for epoch in arm.epochs), strict=True)
        axes.fill_between(range(len(low)), low, high, color=styles[name]["color"], alpha=0.1, linewidth=0)
        axes.plot([getattr(epoch, score) for epoch in arm.epochs], label=name, clip_on=False, **styles[name])
    for arm_then in reference["arms"] if reference else []:
        if style := styles.get(arm_then["arm"]):
            curve = [epoch[score] for epoch in arm_then["epochs"]]
            axes.plot(curve, linestyle="", marker=style["marker"], markersize=5, color=style["color"], fillstyle="none")
            axes.plot([], [], "o", markersize=5, color=GREY, fillstyle="none", label="reference result")
    for claim in (study.protocol.accuracy, study.protocol.origin_accuracy) if score == "strict" else ():
        for level in filter(None, (claim.start, claim.end)) if not why_out_of_scope(study, claim.scope) else ():
            axes.axhline(level, color="black", linewidth=0.7, linestyle=(0, (1, 2)))
            place: Style = {"xycoords": ("axes fraction", "data"), "ha": "right", "va": "bottom", "fontsize": 7}
            axes.annotate(f"claimed {100 * level:.3g}%", (1, level), **place)
    mark_by_epoch(study, axes, lambda run: [scored.share(score) for scored in run.test])
    axes.set_title(subject(study), fontsize=7)
    count_axis(axes, "Epoch")
    percent_axis(axes, f"{score.capitalize()} test accuracy")


def subject(study: Study) -> str:
    """In the picture itself, so that a small study's curve cannot pass for the claim's when it is copied."""
    model, dataset = study.first.model.name, study.first.dataset.name
    who = "The miniature" if model == MINI_MODEL else printable(model.rpartition("/")[2])
    return f"{who} on {'GSM8K' if dataset == 'gsm8k' else 'generated problems, not GSM8K'}"


def _by_cost(study: Study, cost: str, label: str, axes: Axes) -> None:
    if not study.arms:
        return say_empty(axes, "No run has ended.")
    styles = arm_styles(study)
    for name, arm in study.arms.items():
        spent = [getattr(epoch, cost) for epoch in arm.epochs]
        low, high = zip(*(epoch.strict_interval for epoch in arm.epochs), strict=True)
        axes.fill_between(spent, low, high, color=styles[name]["color"], alpha=0.1, linewidth=0)
        axes.plot(spent, [epoch.strict for epoch in arm.epochs], label=name, clip_on=False, **styles[name])
    axes.set_title(subject(study), fontsize=7)
    axes.set_xlabel(label)
    axes.locator_params("x", nbins=5)
    if cost == "samples":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    percent_axis(axes, "Strict test accuracy")


def _gains(study: Study, axes: Axes) -> None:
    if not study.arms:
        return say_empty(axes, "No run has ended.")
    for score, (shift, colour, marker) in SCORE_MARKS.items():
        for row, arm in enumerate(study.arms.values()):
            gain = getattr(arm.gain, score)
            axes.plot([100 * end for end in gain.interval], [row + shift] * 2, color=colour)
            axes.plot(100 * gain.difference, row + shift, marker, color=colour, markersize=4, label=score)
    axes.axvline(0, color=GREY, linewidth=0.7)
    named_rows(axes, list(study.arms), "Gain in points")
