"""Figures show what was measured."""

import io
from collections import defaultdict

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.image import imread

from klrepro.record.archive import opened
from klrepro.results.analysis.study import analyse
from klrepro.results.report.accuracy_charts import arm_styles
from klrepro.results.report.content import build_report
from klrepro.results.report.drawing import render_chart
from klrepro.tools.tabulate.command import tabulate
from klrepro.util.paths import REFERENCE_RESULTS
from records import write_record


def chart_of(study, name):
    return next(chart for chart in build_report(study, None).charts if chart.name == name)


def test_curves_pass_through_the_evaluations_within_an_epoch():
    with opened(REFERENCE_RESULTS / "algorithms") as folder:
        axes = Figure().subplots()
        chart_of(analyse(folder), "accuracy-by-samples").draw(axes)
        arms = [str(folder / arm) for arm in ("kl_ppo", "grpo")]
        on_test, on_dev = (tabulate(arms, split=split)["rows"] for split in ("test", "dev"))
    drawn = {line.get_label(): dict(line.get_xydata()) for line in axes.lines}
    assert drawn["kl_ppo"][960] - drawn["grpo"][960] == pytest.approx(0.037, abs=5e-4)
    for row, dev_row in zip(on_test, on_dev, strict=True):
        assert {point["samples"]: point["strict"] for point in row["curve"]} == drawn[row["arm"]]
        assert [point["steps"] for point in dev_row["curve"]] == [0, 3, 4, 6, 8, 9, 12, 15, 16]
        assert dev_row["curve"][1]["strict"] != row["curve"][1]["strict"]


def test_each_arms_kl_is_drawn_against_its_own_target(tmp_path):
    for arm in ("k1_target_0.015", "k1_target_0.025", "no_kl"):
        write_record(tmp_path, "kl_target", arm, strict=[2] * 5, metrics=lambda step: {"actor/reward_kl_penalty": step})
    report = build_report(analyse(tmp_path / "kl_target"), None)
    figure = Figure()
    report.figure.draw(figure.subplots())
    targets = {panel.get_title().split()[0]: panel.lines[0].get_ydata()[0] for panel in figure.axes}
    assert targets == {"k1_target_0.015": 0.015, "k1_target_0.025": 0.025}
    assert list(figure.axes[0].lines[1].get_ydata()) == [1, 2, 3, 4]


@pytest.mark.parametrize("name", ["accuracy-strict", "accuracy-by-samples", "dev-strict", "length"])
def test_no_arm_hides_under_another_with_the_same_curve(tmp_path, name):
    for arm in ("kl_ppo", "no_kl", "grpo", "rloo", "dr_grpo"):
        write_record(tmp_path, arm=arm, strict=(2, 5, 6))
    study = analyse(tmp_path / "mini")
    picture = imread(io.BytesIO(render_chart(chart_of(study, name), ["png"])["png"]))
    above_the_legend = picture[:380, :, :3]
    for arm, style in arm_styles(study).items():
        has_its_colour = np.abs(above_the_legend - to_rgb(style["color"])).max(axis=2) < 0.1
        assert has_its_colour.sum() > 10, arm


def test_one_label_has_one_value_for_an_arm(tmp_path):
    def metrics(step):
        return {"actor/reward_kl_penalty": step / 100, "kl/reference_k3": step / 50}

    write_record(tmp_path, "kl_target", "k1_target_0.02", strict=range(2, 9), metrics=metrics)
    values = defaultdict(set)
    for table in build_report(analyse(tmp_path / "kl_target"), None).tables:
        if table.header[0] == "Arm" and not {"Seed", "Epoch"} & set(table.header):
            for label, cell in zip(table.header, table.rows[0], strict=True):
                values[label].add(cell)
    assert len([label for label in values if "KL" in label]) == 3
    assert {label: cells for label, cells in values.items() if len(cells) > 1} == {}
