"""Tables of what happened in training."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from klrepro.record.scores import SCORES, Score
from klrepro.results.analysis.runs import RunResult
from klrepro.results.analysis.summary import RunSummary
from klrepro.results.report.parts import Table
from klrepro.results.report.results import Results
from klrepro.util.wording import listed, number, percent
from klrepro.verl.metrics import HEALTH_READINGS, REFERENCE_PASS, WEIGHT_SYNC, WEIGHT_SYNC_ALERT, WHOLE_STEP

_ALERT_LABELS = {
    "guard": "a breach that the guard only observed",
    "skipped_update": "an update skipped as not finite",
    WEIGHT_SYNC_ALERT: "answers that may not be the trained weights'",
}


@dataclass(frozen=True)
class Measure:
    """A figure of training that a table or a chart shows for each arm."""

    field: str
    """Its name in a run's `Training`."""
    label: str
    style: str = ".3g"

    def values(self, runs: list[RunResult]) -> list[float]:
        values = [getattr(run.training, self.field) for run in runs]
        return [value for value in values if value is not None]

    def mean(self, runs: list[RunResult]) -> str:
        values = self.values(runs)
        return number(fmean(values) if values else None, self.style)


SPEED = Measure("tokens_per_second", "Tokens a second", ",.0f")
MEMORY = Measure("peak_memory_gb", "Peak memory in GB")
UTILISATION = Measure("gpu_utilization", "GPU utilisation", ".0%")
IDLE = Measure("gpu_idle_share", "GPUs idle", ".0%")
SATURATED = Measure("saturated_share", "Controller saturated", ".0%")
OWN_KL = Measure("mean_kl", "Mean KL by its own estimator")
KL_VARIANCE = Measure("kl_variance", "Variance of KL's changes")
_REWARD = Measure("mean_reward", "Mean reward")
_COMMON_KL = Measure("mean_reference_kl", "Mean KL to the reference")


def by_arm(measures: Sequence[Measure], results: Results) -> Table:
    rows = []
    for arm, runs in results.study.ended.items():
        rows.append([arm, *(measure.mean(runs) for measure in measures)])
    return Table(["Arm", *(measure.label for measure in measures)], rows)


def kl(results: Results) -> Table:
    means = by_arm([_REWARD, _COMMON_KL, SATURATED], results)
    rows = []
    for arm, *cells in means.rows:
        runs = results.summary.ended_runs(arm)
        alerts = sum(len(run.alerts) for run in runs)
        rollbacks = sum(run.training.rollbacks for run in runs)
        remedies = sum(len(run.training.rungs) for run in runs)
        rows.append([arm, *cells, str(alerts), str(rollbacks), str(remedies)])
    return Table([*means.header, "Alerts", "Rollbacks", "Out of memory"], rows)


def settling(results: Results) -> Table:
    rows = []
    for arm in results.settling:
        late_kl = number(arm.kl)
        if arm.interval:
            late_kl += " ({:.3g} to {:.3g})".format(*arm.interval)
        near = ", ".join(f"{run.near_target} of {run.steps}" for run in arm.runs)
        settled = f"{arm.settled} of {len(arm.runs)}"
        rows.append([arm.arm, f"{arm.target:g}", late_kl, number(arm.coefficient), near, settled])
    header = ["Arm", "Target", "Late KL", "Late coefficient", "Steps near the target, by seed", "Runs that settled"]
    return Table(header, rows)


def time(results: Results) -> Table:
    stages = {WHOLE_STEP: "Step", REFERENCE_PASS: "Reference", WEIGHT_SYNC: "Weight sync"}
    means = by_arm([SPEED, UTILISATION, MEMORY], results)
    rows = []
    for arm, *cells in means.rows:
        runs = results.summary.ended_runs(arm)
        seconds = [f"{_mean_seconds(runs, stage):.3g} s" for stage in stages]
        rows.append([arm, *seconds, *cells])
    return Table(["Arm", *stages.values(), *means.header[1:]], rows)


def groups(results: Results) -> Table:
    rows = [
        [arm, percent(share), f"{results.summary.arm(arm).epochs[-1].samples:,.0f}"]
        for arm, share in results.means("groups_without_signal").items()
    ]
    return Table(["Arm", "Groups without signal", "Samples drawn"], rows)


def stability(results: Results) -> Table:
    rows = []
    for run in results.summary.runs:
        guard = [str(run.training.rollbacks), f"{run.training.final_lr:g}"]
        curves = [_dev_curve(run, score) for score in SCORES]
        rows.append([run.counted_as, str(run.seed), *guard, *curves, _alerts(run)])
    return Table(["Arm", "Seed", "Rollbacks", "Final learning rate", "Strict dev", "Lenient dev", "Alerts"], rows)


def _mean_seconds(runs: Sequence[RunSummary], stage: str) -> float:
    """The mean time of a stage, over all the steps of these runs."""
    steps = sum(run.training.steps for run in runs)
    return sum(run.stage_seconds[stage] * run.training.steps for run in runs) / max(1, steps)


def _dev_curve(run: RunSummary, score: Score) -> str:
    return ", ".join(f"{100 * getattr(epoch, score):.0f}" for epoch in run.dev_epochs) or "-"


def _alerts(run: RunSummary) -> str:
    steps_by_cause: dict[str, list[int]] = {}
    for alert in run.alerts:
        if alert.name in HEALTH_READINGS:
            cause = f"{HEALTH_READINGS[alert.name]} over {alert.limit:g}"
        else:
            cause = _ALERT_LABELS.get(alert.name, alert.name or "an alert")
        steps_by_cause.setdefault(cause, []).append(alert.step)
    phrases = []
    for cause, steps in steps_by_cause.items():
        noun = "step" if len(steps) == 1 else "steps"
        phrases.append(f"{cause} at {noun} {listed(steps)}")
    return "; ".join(phrases) or "none"
