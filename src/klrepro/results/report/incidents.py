"""What went wrong in a run: when, how far, and what the guard did. Told in words, and marked in charts."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes

from klrepro.record.events import AlertEvent, BreachEvent, EpochEvaluationEvent, ExportEvent, GuardAction
from klrepro.record.scores import SCORES
from klrepro.results.analysis.runs import RunResult
from klrepro.results.analysis.study import Study
from klrepro.results.claims.protocol import CollapseRule, has_fallen
from klrepro.results.report.drawing import Style
from klrepro.results.report.phrases import phrase
from klrepro.verl.metrics import PPO_KL, REFERENCE_KL

_MARKS = {
    "collapsed": ("v", "collapsed"),
    "rollback": ("x", "rollback"),
    "fallback": ("d", "to GRPO"),
    "stopped": ("s", "stopped"),
}
"""The marker and the legend's label, by kind of incident."""
_METRIC_LABELS = {PPO_KL: "ppo_kl", REFERENCE_KL: "KL to the reference"}

RunCurve = tuple[list[float], list[float]]
"""The epochs of a run's evaluations, and its scores there."""


@dataclass(frozen=True)
class Incident:
    kind: str
    step: int
    text: str


def tell_incidents(study: Study) -> list[str]:
    """Returns a line for each run that had any incident."""
    lines = []
    for run in study.runs:
        if incidents := _incidents_of(run, study.protocol.collapse_rule):
            sentences = [incident.text for incident in incidents]
            if all(incident.kind == "collapsed" for incident in incidents):
                sentences.append(_why_the_guard_did_nothing(run))
            lines.append(phrase("incidents", run.arm, run.manifest.seed, sentences))
    return lines


def epoch_of_collapse(run: RunResult, rule: CollapseRule) -> int | None:
    steps = [incident.step for incident in _collapses(run, rule)]
    return math.ceil(min(steps) / run.steps_per_epoch) if steps else None


def mark_by_epoch(study: Study, axes: Axes, curve: Callable[[RunResult], RunCurve]) -> None:
    """Marks each incident on its run's own line. One after the run's last evaluation is marked at that evaluation."""

    def place(run: RunResult, step: int) -> tuple[float, float]:
        epochs = range(len(run.test))
        epoch = float(np.interp(step, [event.step for event in run.history.of(EpochEvaluationEvent)], epochs))
        return epoch, float(np.interp(epoch, *curve(run)))

    _mark(study, axes, place, {})


def mark_by_step(study: Study, axes: Axes) -> None:
    """Marks each incident on the top edge, since a breach may have had no finite value."""
    _mark(study, axes, lambda run, step: (step, 1), {"transform": axes.get_xaxis_transform()})


def _mark(study: Study, axes: Axes, place: Callable[[RunResult, int], tuple[float, float]], where: Style) -> None:
    marks: dict[str, list[tuple[RunResult, int]]] = {kind: [] for kind in _MARKS}
    for run in study.runs:
        if run.test:
            for incident in _incidents_of(run, study.protocol.collapse_rule):
                marks[incident.kind].append((run, incident.step))
    look: Style = {"color": "black", "markersize": 4, "clip_on": False, "zorder": 4} | where
    for kind, (marker, label) in _MARKS.items():
        names = {f"{run.arm} seed {run.manifest.seed}" for run, _ in marks[kind]}
        if len(names) == 1:  # more would crowd the legend
            label += f": {names.pop()}"
        for run, step in marks[kind]:
            axes.plot(*place(run, step), marker, label=label, **look)


def _incidents_of(run: RunResult, rule: CollapseRule) -> list[Incident]:
    """The guard's acts in their order, and then the collapses of what survived them."""
    return [*_acts_of_the_guard(run), *_collapses(run, rule)]


def _acts_of_the_guard(run: RunResult) -> Iterator[Incident]:
    cause = None
    for event in run.history.of(BreachEvent, GuardAction):
        if isinstance(event, BreachEvent):
            cause = _describe_breach(event)
            continue
        text = phrase("act_of_the_guard", event, cause, len(run.test) - 1, run.manifest.epochs)
        yield Incident(event.event, event.step, text)
        cause = None


def _collapses(run: RunResult, rule: CollapseRule) -> Iterator[Incident]:
    for score in SCORES:
        curve = [scored.share(score) for scored in run.dev]
        for epoch in range(1, len(curve)):
            if has_fallen(curve[: epoch + 1], rule):
                step = run.history.of(EpochEvaluationEvent)[epoch].step
                yield Incident("collapsed", step, phrase("fall", score, curve, epoch))
                break
    export = run.history.last(ExportEvent)
    if export and not export.finite:
        yield Incident("collapsed", export.step, phrase("weights_not_finite", export.step))


def _why_the_guard_did_nothing(run: RunResult) -> str:
    mode = run.manifest.recipe.guard.mode
    for alert in run.history.of(AlertEvent):
        if alert.name == "guard":
            return phrase("idle_guard", mode, alert.step, _describe_breach(alert))
    return phrase("idle_guard", mode, None, None)


def _describe_breach(event: BreachEvent | AlertEvent) -> str:
    name = _METRIC_LABELS.get(event.metric or "", event.metric)
    value = event.value if math.isfinite(event.value) else None
    return phrase("breach", name, value, event.limit)
