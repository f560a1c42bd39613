"""Every chart, by the name under which the templates ask for it. That is also its files' name."""

from collections.abc import Callable
from functools import partial

from matplotlib.axes import Axes

from klrepro.evidence.ledger import load_ledger
from klrepro.record.scores import SCORES
from klrepro.report import accuracy_charts, arm_charts, grid_charts, training_charts
from klrepro.report.others import draw_others_runs
from klrepro.report.parts import Chart
from klrepro.report.results import Results
from klrepro.report.tables import training

_MEASURES = (
    *(training.SATURATED, training.OWN_KL, training.KL_VARIANCE),
    *(training.IDLE, training.SPEED, training.MEMORY, training.UTILISATION),
)


def make_chart(name: str, results: Results, caption: str) -> Chart:
    study = results.study
    charts: dict[str, Callable[[Axes], None]] = {
        "start": partial(accuracy_charts.draw_start, study),
        "accuracy-by-samples": partial(accuracy_charts.draw_by_cost, study, "samples"),
        "accuracy-by-device-hours": partial(accuracy_charts.draw_by_cost, study, "device_hours"),
        "gains": partial(accuracy_charts.draw_gains, study),
        "pass-at-k": partial(accuracy_charts.draw_pass_at, study),
        "kl": partial(training_charts.draw_kl, study),
        "kl-coefficient": partial(training_charts.draw_coefficient, study),
        "length": partial(training_charts.draw_length, study),
        "entropy": partial(training_charts.draw_entropy, study),
        "time-by-stage": partial(training_charts.draw_time_by_stage, study),
        "kl-against-accuracy": partial(arm_charts.draw_kl_against_accuracy, study),
        "sweep-collapse": partial(arm_charts.draw_collapse_rates, study),
        "others-runs": lambda axes: draw_others_runs(load_ledger().entries, study.protocol, axes),
    }
    for score in SCORES:
        charts[f"accuracy-{score}"] = partial(accuracy_charts.draw_by_epoch, study, results.summary.reference, score)
        charts[f"accuracy-{score}-by-step"] = partial(accuracy_charts.draw_by_step, study, score)
        charts[f"dev-{score}"] = partial(accuracy_charts.draw_dev, study, score)
    if name.startswith("reward-part-"):  # numbered, since a part's name may be no file's
        part = training_charts.reward_parts(study)[int(name.rpartition("-")[2]) - 1]
        return Chart(name, caption, partial(training_charts.draw_reward_part, study, part))
    charts["grid"] = partial(grid_charts.draw_curve, results.summary.choice)
    for arm in grid_charts.arms_of(results.summary.choice):
        charts[f"grid-{arm}"] = partial(grid_charts.draw_heat_map, results.summary.choice, arm)
    for measure in _MEASURES:
        charts[f"sweep-{measure.field.replace('_', '-')}"] = partial(arm_charts.draw_measure, study, measure)
    return Chart(name, caption, charts[name])
