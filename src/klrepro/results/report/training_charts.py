"""Charts of what happened from step to step: KL, its coefficient, reward, length, entropy and time."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import fmean

from matplotlib.axes import Axes

from klrepro.record.events import AlertEvent, PhaseEvent
from klrepro.record.history import Step
from klrepro.record.manifest import Manifest
from klrepro.results.analysis.kl import Settling
from klrepro.results.analysis.runs import RunResult
from klrepro.results.analysis.study import Study
from klrepro.results.report.accuracy_charts import arm_styles
from klrepro.results.report.drawing import (
    COLOURS,
    GREY,
    Style,
    count_axis,
    log_axis,
    named_rows,
    panels_in,
    say_empty,
    thinner,
)
from klrepro.results.report.incidents import mark_by_step
from klrepro.spec.schedules import MAX_KL_ERROR
from klrepro.util.terminal import printable
from klrepro.verl.config.resolved import VerlConfig
from klrepro.verl.metrics import (
    COMMON_KL,
    KL_COEFFICIENT,
    KL_LOSS,
    KL_LOSS_COEFFICIENT,
    LOSS_METRIC,
    REFERENCE_KL,
    RESPONSE_LENGTH,
    REWARD,
    REWARD_PART,
    STAGES,
    entropy_per_token,
    timer,
)

_WIDE_RANGE = 1.0  # a KL above this would flatten every healthy run on a linear axis
_PHASE_LABELS = {"stable": "stable", "acceleration": "accel."}

_Reading = Callable[[Step, Manifest], float]
"""Reads a chart's value off a step. NaN leaves a gap in the line."""


def has_common_kl(study: Study) -> bool:
    """Whether every step has KL by k3. Some stored runs have only their arm's own estimator."""
    return all(COMMON_KL in step.metrics for step in _steps_of(study.runs))


def reward_parts(study: Study) -> list[str]:
    """The names of the numbers that a user's reward returns beside its score."""
    return _names_after(REWARD_PART, study)


def loss_metrics(study: Study) -> list[str]:
    """The names of the metrics that a user's loss returns."""
    return _names_after(LOSS_METRIC, study)


def draw_reward(study: Study, axes: Axes) -> None:
    _draw_with_incidents(study, _metric(REWARD), "Mean reward", axes)


def draw_length(study: Study, axes: Axes) -> None:
    _draw_with_incidents(study, _metric(RESPONSE_LENGTH), "Tokens a response", axes)


def draw_entropy(study: Study, axes: Axes) -> None:
    def read(step: Step, manifest: Manifest) -> float:
        return _finite_or_nan(entropy_per_token(step, VerlConfig.of(manifest)))

    _draw_with_incidents(study, read, "Entropy per token", axes)


def draw_reward_part(study: Study, part: str, axes: Axes) -> None:
    _draw_with_incidents(study, _metric(REWARD_PART + part), printable(part), axes)


def draw_loss_metric(study: Study, name: str, axes: Axes) -> None:
    _draw_with_incidents(study, _metric(LOSS_METRIC + name), printable(name), axes)


def draw_kl(study: Study, axes: Axes) -> None:
    read = _metric(COMMON_KL if has_common_kl(study) else REFERENCE_KL)
    _draw_with_incidents(study, read, "KL per token", axes)
    for run in study.runs:
        _draw_abandoned_steps(run, read, axes)
        _mark_alerts(run, read, axes)
    terms = [run.manifest.recipe.kl for run in study.runs]
    targets = {term.target for term in terms if term.schedule == "phased" and term.placement == "reward"}
    if len(targets) == 1:  # of several lines, none would say whose it is
        axes.axhline(*targets, color="black", linewidth=0.7, linestyle=(0, (1, 2)), label="target")
    if axes.get_ylim()[1] > _WIDE_RANGE:
        log_axis(axes, linear_below=0.01)
        axes.set_ylim(bottom=0)
    _mark_phases(study, axes)


def draw_kl_against_target(study: Study, settling: Sequence[Settling], axes: Axes) -> None:
    """Gives each arm with a controller a panel, with the KL that the controller reads and its own target."""
    styles = arm_styles(study)
    figure = axes.figure
    panels = panels_in(axes, len(settling))
    for panel, arm in zip(panels, settling, strict=True):
        band = (arm.target * (1 - MAX_KL_ERROR), arm.target * (1 + MAX_KL_ERROR))
        panel.axhspan(*band, color=GREY, alpha=0.25, linewidth=0)
        panel.axhline(arm.target, color="black", linewidth=0.7, linestyle=(0, (1, 2)))
        for run in study.ended[arm.arm]:
            kls = [_metric(REFERENCE_KL)(step, run.manifest) for step in run.steps]
            panel.plot([step.number for step in run.steps], kls, color=styles[arm.arm]["color"], linewidth=0.8)
        panel.set_title(f"{printable(arm.arm)}\ntarget {arm.target:g}", fontsize=7)
        count_axis(panel, "")
    lowest = min(arm.target for arm in settling) / 8  # KL starts at 0, for which a log axis has no place
    panels[0].set_ylim(lowest, max(panels[0].get_ylim()[1], 2 * lowest))
    log_axis(panels[0])
    figure.supxlabel("Step", fontsize=8)
    figure.supylabel("KL per token", fontsize=8)


def draw_coefficient(study: Study, axes: Axes) -> None:
    def read(step: Step, manifest: Manifest) -> float:
        name = KL_LOSS_COEFFICIENT if KL_LOSS in step.metrics else KL_COEFFICIENT
        return _metric(name)(step, manifest) or math.nan  # a log axis has no place for 0

    if not _draw_curves(study, read, axes):
        say_empty(axes, "No step had a KL term.")
        return
    axes.set_ylabel("KL coefficient")
    log_axis(axes)
    _mark_phases(study, axes)


def draw_time_by_stage(study: Study, axes: Axes) -> None:
    if not study.ended:
        say_empty(axes, "No run has ended.")
        return
    for row, runs in enumerate(study.ended.values()):
        steps = _steps_of(runs)
        left = 0.0
        for (stage, label), colour in zip(STAGES.items(), COLOURS, strict=True):
            seconds = fmean(step.metrics.get(timer(stage), 0) for step in steps) if steps else 0.0
            axes.barh(row, seconds, 0.6, left, color=colour, edgecolor="white", linewidth=0.3, label=label)
            left += seconds
    named_rows(axes, list(study.ended), "Seconds a step")


def _names_after(prefix: str, study: Study) -> list[str]:
    names: dict[str, float] = {}
    for step in _steps_of(study.runs):
        names |= step.metrics
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]


def _steps_of(runs: list[RunResult]) -> list[Step]:
    return [step for run in runs for step in run.steps]


def _metric(name: str) -> _Reading:
    return lambda step, _: _finite_or_nan(float(step.metrics.get(name, math.nan)))


def _finite_or_nan(value: float) -> float:
    return value if math.isfinite(value) else math.nan


def _draw_with_incidents(study: Study, read: _Reading, label: str, axes: Axes) -> None:
    if not _draw_curves(study, read, axes):
        say_empty(axes, "No step has been made.")
    mark_by_step(study, axes)
    axes.set_ylabel(label)


def _draw_curves(study: Study, read: _Reading, axes: Axes) -> bool:
    """Draws a line for each run, and returns whether there was anything to draw."""
    styles = arm_styles(study)
    has_drawn = False
    for run in study.runs:
        values = [read(step, run.manifest) for step in run.steps]
        if not all(map(math.isnan, values)):
            look: Style = thinner(styles[run.arm]) | {"markevery": max(1, len(values) // 4)}
            axes.plot([step.number for step in run.steps], values, label=run.arm, **look)
            has_drawn = True
    count_axis(axes, "Step")
    return has_drawn


def _draw_abandoned_steps(run: RunResult, read: _Reading, axes: Axes) -> None:
    for before, step in pairwise(run.all_steps):
        if step.abandoned and step.number == before.number + 1:
            heights = [read(before, run.manifest), read(step, run.manifest)]
            axes.plot([before.number, step.number], heights, color=GREY, linewidth=0.6)


def _mark_alerts(run: RunResult, read: _Reading, axes: Axes) -> None:
    heights = {step.number: read(step, run.manifest) for step in run.steps}
    look: Style = {"color": "black", "fillstyle": "none", "markersize": 5, "markeredgewidth": 0.6}
    for alert in run.history.of(AlertEvent):
        axes.plot(alert.step, heights.get(alert.step, math.nan), "^", label="alert", **look)


def _mark_phases(study: Study, axes: Axes) -> None:
    starts: set[tuple[int, str]] = set()
    for run in study.runs:
        starts |= {(event.step, event.phase) for event in run.history.of(PhaseEvent)}
    place: Style = {"xycoords": ("data", "axes fraction"), "xytext": (0, 4), "textcoords": "offset points"}
    for step, phase in sorted(starts):
        if phase in _PHASE_LABELS:
            axes.axvline(step - 0.5, color=GREY, linewidth=0.5)
            axes.annotate(_PHASE_LABELS[phase], (step - 0.5, 1), color=GREY, fontsize=7, **place)
