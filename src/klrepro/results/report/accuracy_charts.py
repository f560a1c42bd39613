"""Charts of accuracy: before training, after it, by epoch and by cost, and its gain."""

from collections.abc import Mapping
from functools import partial
from typing import Literal

from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, PercentFormatter

from klrepro.record.scores import Score
from klrepro.results.analysis.curves import scores_by_epoch
from klrepro.results.analysis.runs import RunResult
from klrepro.results.analysis.study import Study
from klrepro.results.analysis.summary import Summary
from klrepro.results.analysis.verdicts import why_out_of_scope
from klrepro.results.report.drawing import (
    COLOURS,
    GREY,
    Style,
    count_axis,
    named_rows,
    percent_axis,
    say_empty,
    styles_for,
    thinner,
)
from klrepro.results.report.incidents import RunCurve, mark_by_epoch
from klrepro.results.report.phrases import problems_label
from klrepro.results.report.results import by_arm, interval_of, mean_pass_at, share_of, start_scores
from klrepro.spec.recipe import TINY_MODEL
from klrepro.util.terminal import printable

_MOST_MARKERS = 10
_SCORE_MARKS: dict[Score, tuple[float, str, str]] = {
    "strict": (-0.15, COLOURS[6], "o"),
    "lenient": (0.15, COLOURS[4], "s"),
}
"""Each score's shift from its row, colour and marker."""


def arm_styles(study: Study) -> dict[str, Style]:
    return styles_for(run.arm for run in study.runs)


def draw_by_epoch(study: Study, reference: Summary | None, score: Score, axes: Axes) -> None:
    """Draws each run as a thin line, and each arm's mean with its interval."""
    curve = partial(_curve_of_run, "test", score)
    styles = arm_styles(study)
    for run in study.runs:
        axes.plot(*curve(run), color=styles[run.arm]["color"], linewidth=0.4)
        if not run.has_ended:
            axes.plot([], [], color=styles[run.arm]["color"], linewidth=0.4, label=f"{run.arm} (unfinished)")
    _draw_arms(study, "epoch", score, axes)
    if reference:
        _draw_reference(reference, score, styles, axes)
    if score == "strict":
        _draw_claimed_scores(study, axes)
    mark_by_epoch(study, axes, curve)
    _name_the_subject(study, axes)
    count_axis(axes, "Epoch")
    percent_axis(axes, f"{score.capitalize()} test accuracy")


def draw_by_cost(study: Study, cost: Literal["samples", "device_hours"], axes: Axes) -> None:
    if not study.arms:
        say_empty(axes, "No run has ended.")
        return
    _draw_arms(study, cost, "strict", axes)
    _name_the_subject(study, axes)
    axes.locator_params("x", nbins=5)
    if cost == "samples":
        axes.set_xlabel("Training samples generated")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    else:
        device = "GPU" if study.first.hardware.gpus else "CPU rank"
        axes.set_xlabel(f"{device}-hours of training steps")
    percent_axis(axes, "Strict test accuracy")


def draw_final(study: Study, axes: Axes) -> None:
    """Gives each arm a row, for a study whose curves would have only their two ends."""
    if not study.arms:
        say_empty(axes, "No run has ended.")
        return
    styles = arm_styles(study)
    for row, (name, arm) in enumerate(study.arms.items()):
        colour = styles[name]["color"]
        seeds = [run.test[-1].share("strict") for run in study.ended[name]]
        axes.plot(arm.epochs[-1].strict_interval, [row] * 2, color=colour)
        axes.plot(seeds, [row] * len(seeds), "|", color=colour, markersize=6)
        axes.plot(arm.epochs[-1].strict, row, "o", color=colour, markersize=4, clip_on=False)
        before: Style = {"color": GREY, "fillstyle": "none", "markersize": 4, "clip_on": False}
        axes.plot(arm.epochs[0].strict, row, "s", label="before training", **before)
    if study.baseline:
        label = f"untrained, {study.baseline.shots}-shot"
        axes.axvline(study.baseline.strict, color="black", linewidth=0.7, linestyle=(0, (1, 2)), label=label)
    named_rows(axes, list(study.arms), "Strict test accuracy")
    axes.set_xlim(0, min(1, max(0.05, axes.get_xlim()[1])))
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    _name_the_subject(study, axes)


def draw_gains(study: Study, axes: Axes) -> None:
    if not study.arms:
        say_empty(axes, "No run has ended.")
        return
    for score, (shift, colour, marker) in _SCORE_MARKS.items():
        for row, arm in enumerate(study.arms.values()):
            gain = getattr(arm.gain, score)
            axes.plot([100 * end for end in gain.interval], [row + shift] * 2, color=colour)
            axes.plot(100 * gain.difference, row + shift, marker, color=colour, markersize=4, label=score)
    axes.axvline(0, color=GREY, linewidth=0.7)
    named_rows(axes, list(study.arms), "Gain in points")


def draw_dev(study: Study, score: Score, axes: Axes) -> None:
    curve = partial(_curve_of_run, "dev", score)
    styles = arm_styles(study)
    for run in study.runs:
        axes.plot(*curve(run), label=run.arm, clip_on=False, **thinner(styles[run.arm]))
    mark_by_epoch(study, axes, curve)
    _name_the_subject(study, axes)
    count_axis(axes, "Epoch")
    percent_axis(axes, f"{score.capitalize()} dev accuracy")


def draw_pass_at(study: Study, axes: Axes) -> None:
    styles = arm_styles(study)
    counts = range(1, min(row["samples"] for row in study.sampled) + 1)
    for arm, rows in by_arm(study.sampled).items():
        look: Style = styles[arm] if arm else {"color": GREY, "marker": "o"}
        axes.plot(counts, [mean_pass_at(rows, "lenient", k) for k in counts], label=arm or "before training", **look)
    count_axis(axes, "k")
    percent_axis(axes, "Lenient pass@k")


def draw_start(study: Study, axes: Axes) -> None:
    starts = start_scores(study)
    if not starts:
        say_empty(axes, "The evaluation has not ended.")
        return
    for score, (shift, colour, marker) in _SCORE_MARKS.items():
        for row, start in enumerate(starts):
            axes.plot(interval_of(start.scores, score), [row + shift] * 2, color=colour)
            share = share_of(start.scores, score)
            axes.plot(share, row + shift, marker, color=colour, markersize=4, label=score, clip_on=False)
    claim = study.protocol.accuracy
    if claim.start and not why_out_of_scope(study, study.protocol.scope_of("accuracy", study.first.study)):
        band = (claim.start - claim.tolerance, claim.start + claim.tolerance)
        axes.axvspan(*band, color=GREY, alpha=0.2, linewidth=0, label="what the claim needs")
    named_rows(axes, [f"{start.shots}-shot" for start in starts], "Test accuracy")
    axes.set_xlim(0, 1)
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    _name_the_subject(study, axes)


def _curve_of_run(split: str, score: Score, run: RunResult) -> RunCurve:
    scores = scores_by_epoch(run, split)
    return list(scores), [scored.share(score) for scored in scores.values()]


def _draw_arms(study: Study, across: Literal["epoch", "samples", "device_hours"], score: Score, axes: Axes) -> None:
    """Draws each arm's mean at every evaluation, and a band for its interval."""
    styles = arm_styles(study)
    for arm, curve in study.curves.items():
        places = [getattr(point, across) for point in curve]
        low, high = zip(*(interval_of(point, score) for point in curve), strict=True)
        axes.fill_between(places, low, high, color=styles[arm]["color"], alpha=0.1, linewidth=0)
        shares = [share_of(point, score) for point in curve]
        marked = max(1, len(curve) // _MOST_MARKERS)
        axes.plot(places, shares, label=arm, clip_on=False, markevery=marked, **styles[arm])


def _draw_reference(reference: Summary, score: Score, styles: Mapping[str, Style], axes: Axes) -> None:
    for arm in reference["arms"]:
        if style := styles.get(arm["arm"]):
            curve = [epoch[score] for epoch in arm["epochs"]]
            axes.plot(curve, linestyle="", marker=style["marker"], markersize=3, color=style["color"], alpha=0.5)
            axes.plot([], [], "o", markersize=3, color=GREY, alpha=0.5, label="reference result")


def _draw_claimed_scores(study: Study, axes: Axes) -> None:
    place: Style = {"xycoords": ("axes fraction", "data"), "ha": "right", "va": "bottom", "fontsize": 7}
    for claim in (study.protocol.accuracy, study.protocol.origin_accuracy):
        if why_out_of_scope(study, claim.scope):
            continue
        for level in (claim.start, claim.end):
            if level:
                axes.axhline(level, color="black", linewidth=0.7, linestyle=(0, (1, 2)))
                axes.annotate(f"claimed {100 * level:.3g}%", (1, level), **place)


def _name_the_subject(study: Study, axes: Axes) -> None:
    """Names the model and the problems in the picture, so that a copy of a small study's cannot pass for the claim."""
    model = study.first.model.name
    dataset = study.first.dataset.name
    who = "The tiny model" if model == TINY_MODEL else printable(model.rpartition("/")[2])
    problems = "generated problems, not GSM8K" if dataset == "generated" else problems_label(dataset)
    axes.figure.suptitle(f"{who} on {problems}", fontsize=7)
