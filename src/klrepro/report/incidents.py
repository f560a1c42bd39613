"""What went wrong in a run: when, how far, and what the guard did. Told in words, and marked in charts."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes

from klrepro.analysis.results import RunResult
from klrepro.analysis.study import Study
from klrepro.protocol.collapse import has_fallen
from klrepro.protocol.rules import CollapseRule
from klrepro.record.history import ANSWERS_TO_A_BREACH, PPO_KL, REFERENCE_KL, Line
from klrepro.record.scores import SCORES
from klrepro.report.drawing import Style

_MARKS = {
    "collapsed": ("v", "collapsed"),
    "rollback": ("x", "rollback"),
    "fallback": ("d", "to GRPO"),
    "stopped": ("s", "stopped"),
}
_METRICS = {PPO_KL: "ppo_kl", REFERENCE_KL: "KL to the reference"}


@dataclass(frozen=True)
class Incident:
    kind: str
    step: int
    text: str


def incidents_of(run: RunResult, rule: CollapseRule) -> list[Incident]:
    """The guard's acts in their order, and then the collapses of what survived them."""
    return [*_acts_of_the_guard(run), *_collapses(run, rule)]


def tell_incidents(study: Study) -> list[str]:
    """A line for each run that had any."""
    lines = []
    for run in study.runs:
        if incidents := incidents_of(run, study.protocol.collapse_rule):
            sentences = [incident.text for incident in incidents]
            if all(incident.kind == "collapsed" for incident in incidents):
                sentences.append(_why_the_guard_did_nothing(run))
            lines.append(f"Seed {run.manifest.seed} of {run.arm}: {' '.join(sentences)}")
    return lines


def describe_breach(event: Line) -> str:
    name, value = _METRICS.get(event["metric"], event["metric"]), float(event["value"])
    return f"{name} was {value:.3g} (limit {event['limit']:g})" if math.isfinite(value) else f"{name} was not finite"


def mark_by_epoch(study: Study, axes: Axes, curve: Callable[[RunResult], list[float]]) -> None:
    """On each run's own line. What came after its last evaluation is marked at that one."""

    def place(run: RunResult, step: int) -> tuple[float, float]:
        epochs = range(len(run.test))
        epoch = float(np.interp(step, [event["step"] for event in run.history.of("evaluation")], epochs))
        return epoch, float(np.interp(epoch, epochs, curve(run)))

    _mark(study, axes, place, {})


def mark_by_step(study: Study, axes: Axes) -> None:
    """On the top edge, since a breach may have had no finite value."""
    _mark(study, axes, lambda run, step: (step, 1), {"transform": axes.get_xaxis_transform()})


def _mark(study: Study, axes: Axes, place: Callable[[RunResult, int], tuple[float, float]], where: Style) -> None:
    found = [(run, each) for run in study.runs if run.test for each in incidents_of(run, study.protocol.collapse_rule)]
    for kind, (marker, label) in _MARKS.items():
        marks = [(run, incident.step) for run, incident in found if incident.kind == kind]
        names = dict.fromkeys(f"{run.arm} seed {run.manifest.seed}" for run, _ in marks)
        for run, step in marks:
            whose = f": {run.arm} seed {run.manifest.seed}" * (len(names) == 1)  # more would crowd the legend
            look: Style = {"color": "black", "markersize": 4, "clip_on": False, "zorder": 4} | where
            axes.plot(*place(run, step), marker, label=label + whose, **look)


def _acts_of_the_guard(run: RunResult) -> Iterator[Incident]:
    cause = ""
    for event in run.history.of("breach", *ANSWERS_TO_A_BREACH):
        if (kind := event["event"]) == "breach":
            cause = f"{describe_breach(event)}, so "
            continue
        if kind == "stopped":
            act = f"stopped it. It counts at epoch {len(run.test) - 1} of {run.manifest.epochs}"
        else:
            act = f"rolled it back to step {event['to_step']}, to go on{' under GRPO' * (kind == 'fallback')}"
            act += f" at a learning rate of {event['lr']:g}"
        yield Incident(kind, event["step"], f"At step {event['step']}, {cause}the guard {act}.")
        cause = ""


def _collapses(run: RunResult, rule: CollapseRule) -> Iterator[Incident]:
    for score in SCORES:
        curve = [scored.share(score) for scored in run.dev]
        if epoch := next((epoch for epoch in range(len(curve)) if has_fallen(curve[: epoch + 1], rule)), None):
            fall = f"its {score} dev score fell from {max(curve[:epoch]):.0%} to {curve[epoch]:.0%}"
            end = f", and ended at {curve[-1]:.0%}" * (epoch < len(curve) - 1)
            step = run.history.of("evaluation")[epoch]["step"]
            yield Incident("collapsed", step, f"It collapsed at epoch {epoch}: {fall}{end}.")
    if (export := run.history.last("export")) and not export["finite"]:
        text = f"It collapsed: the weights of step {export['step']} are not finite."
        yield Incident("collapsed", export["step"], text)


def _why_the_guard_did_nothing(run: RunResult) -> str:
    guard = run.manifest.config["recipe"]["guard"]
    seen = next((alert for alert in run.history.of("alert") if alert.get("name") == "guard"), None)
    saw = f"at step {seen['step']}, {describe_breach(seen)}" if seen else "it saw no breach"
    if guard["mode"] == "observe":
        return f"The guard was set only to observe, and {saw}."
    return f"The guard watches KL and not scores, and {saw}."
