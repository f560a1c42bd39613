"""The section for runs that were also evaluated within their epochs."""

from functools import partial

from matplotlib.axes import Axes

from klrepro.analysis.study import Study
from klrepro.record.scores import SCORES, Score
from klrepro.report.accuracy_charts import arm_styles, subject
from klrepro.report.drawing import count_axis, percent_axis
from klrepro.report.parts import Chart, Section


def by_step_sections(study: Study) -> list[Section]:
    if not any(run.mid_epoch for run in study.runs):
        return []
    text = (
        "Every evaluation, with those that eval_every adds within an epoch. One line for each run. Gains, collapses "
        "and verdicts read only the epochs."
    )
    charts = [
        Chart(f"accuracy-{score}-by-step", f"{score.capitalize()} test accuracy.", partial(_draw, study, score))
        for score in SCORES
    ]
    return [Section("Accuracy by step", text, charts)]


def _draw(study: Study, score: Score, axes: Axes) -> None:
    styles = arm_styles(study)
    for run in study.runs:
        by_step = run.test_by_step
        axes.plot(list(by_step), [scored.share(score) for scored in by_step.values()], label=run.arm, **styles[run.arm])
    axes.set_title(subject(study), fontsize=7)
    count_axis(axes, "Step")
    percent_axis(axes, f"{score.capitalize()} test accuracy")
