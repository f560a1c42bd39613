"""The section on each run's dev scores, alerts and incidents."""

from functools import partial

from matplotlib.axes import Axes

from klrepro.analysis.results import RunResult
from klrepro.analysis.study import Study
from klrepro.protocol.health import DESCRIPTIONS
from klrepro.record.history import HANDOVER_ALERT
from klrepro.record.scores import SCORES, Score
from klrepro.report.accuracy_charts import arm_styles, subject
from klrepro.report.drawing import Style, count_axis, percent_axis
from klrepro.report.incidents import mark_by_epoch, tell_incidents
from klrepro.report.names import listed
from klrepro.report.parts import Chart, Section, Table

STABILITY = "Stability"

_ALERTS = {
    "guard": "a breach that the guard only observed",
    "skipped_update": "an update skipped as not finite",
    HANDOVER_ALERT: "answers that may not be the trained weights'",
}


def stability(study: Study) -> Section:
    rule, lines = study.protocol.collapse_rule, tell_incidents(study)
    text = (
        f"Collapse is judged on {study.first.problems['dev']:,} dev problems, held out from training: either score "
        f"falls under {rule.share_of_best:.0%} of its best so far, by {100 * rule.min_drop:g} points or more. The "
        "guard watches KL at each step, and can roll a run back to a checkpoint or stop it."
    )
    text += " No run collapsed, rolled back or was stopped." * (not lines)
    charts = [
        Chart(f"dev-{score}", f"{score.capitalize()} dev accuracy of each run.", partial(_draw, study, score))
        for score in SCORES
    ]
    header = ["Arm", "Seed", "Rollbacks", "Final learning rate", "Strict dev", "Lenient dev", "Alerts"]
    caption = "Dev scores in percent, at each epoch from 0. An alert only warns, once for as long as its cause lasts."
    return Section(STABILITY, text, charts, [Table(header, [_row(run) for run in study.runs], caption)], notes=lines)


def _dev_curve(score: Score, run: RunResult) -> list[float]:
    return [scored.share(score) for scored in run.dev]


def _row(run: RunResult) -> list[str]:
    curves = (", ".join(f"{100 * share:.0f}" for share in _dev_curve(score, run)) or "-" for score in SCORES)
    guarded = [str(run.training.rollbacks), f"{run.training.final_lr:g}"]
    return [run.arm, str(run.manifest.seed), *guarded, *curves, _alerts(run)]


def _alerts(run: RunResult) -> str:
    steps: dict[str, list[str]] = {}
    for alert in run.history.of("alert"):
        name: str = alert.get("name", "an alert")
        what = f"{DESCRIPTIONS[name]} over {alert['limit']:g}" if name in DESCRIPTIONS else _ALERTS.get(name, name)
        steps.setdefault(what, []).append(str(alert["step"]))
    return "; ".join(f"{what} at step{'s' * (len(at) > 1)} {listed(at)}" for what, at in steps.items()) or "none"


def _draw(study: Study, score: Score, axes: Axes) -> None:
    styles = arm_styles(study)
    for run in study.runs:
        look: Style = styles[run.arm] | {"linewidth": 0.7, "markersize": 2, "clip_on": False}
        axes.plot(_dev_curve(score, run), label=run.arm, **look)
    mark_by_epoch(study, axes, partial(_dev_curve, score))
    axes.set_title(subject(study), fontsize=7)
    count_axis(axes, "Epoch")
    percent_axis(axes, f"{score.capitalize()} dev accuracy")
