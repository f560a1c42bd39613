import csv
import json
import shlex
import subprocess
import sys

import pytest
from markdown_it import MarkdownIt

from klrepro.analysis.study import analyse
from klrepro.analysis.summary import find_reference, summarise
from klrepro.record.manifest import Source
from klrepro.report.content import build_report
from klrepro.report.drawing import render_chart
from klrepro.report.escaping import csv_text, latex_text
from klrepro.report.render import as_html, text_files, write_reports
from klrepro.util.terminal import printable
from klrepro.workflow.request import read_request
from records import SMALL, expect_run, write_record


def report_of(folder, reference=None):
    study = analyse(folder)
    report = build_report(study, reference)
    return report, text_files(study, report)["report.md"]


def section(report, title):
    return next(each for each in report.sections if each.title == title)


def drawn(chart):
    from matplotlib.figure import Figure

    chart.draw(axes := Figure().subplots())
    return {*axes.get_legend_handles_labels()[1], *(text.get_text() for text in axes.texts)}


def test_the_files_come_from_the_stored_answers(tmp_path):
    write_record(tmp_path, seed=10, strict=(2, 4))
    write_record(tmp_path, seed=2, strict=(2, 6))
    write_record(tmp_path, arm="grpo", strict=(2, 8), metrics=lambda step: {"training/samples": 320})
    summary, folder = write_reports(tmp_path / "mini"), tmp_path / "mini"
    assert [summary[key] for key in ("format", "study", "model", "dataset")] == [1, "mini", "mini", "generated"]
    assert [(run["arm"], run["seed"]) for run in summary["runs"]] == [("kl_ppo", 2), ("kl_ppo", 10), ("grpo", 1)]
    scores = {"epoch": 1, "n": 10, "strict": 0.6, "lenient": 0.7, "format_rate": 0.9, "truncated": 0}
    assert summary["runs"][0]["epochs"][1] == scores | {"samples": 64, "device_hours": 10 / 3600}
    assert [(arm["epochs"][1]["strict"], arm["epochs"][1]["samples"]) for arm in summary["arms"]] == [
        (0.5, 64),
        (0.8, 320),
    ]
    for name in ("report.md", "report.html"):
        text = (folder / name).read_text()
        assert (
            text.index("NOT TESTED")
            < text.rindex("What ran")
            < text.rindex("Verdicts")
            < text.index("80.0% (49.0 to 94.3)")
        )
    for chart in report_of(folder)[0].charts:
        assert (folder / f"figures/{chart.name}.png").read_bytes().startswith(b"\x89PNG")
        assert b"/Type3" not in (folder / f"figures/{chart.name}.pdf").read_bytes()
    grpo = list(csv.DictReader((folder / "tables/main.csv").read_text().splitlines()))[1]
    assert [float(grpo[key]) for key in ("strict_after", "strict_gain", "format_part")] == [0.8, 0.6, 0]
    latex = (folder / "tables/main.tex").read_text()
    assert "{PPO with KL (2 seeds)}" in latex
    assert r"Strict & 20.0\% (5.7 to 51.0) & 80.0\% (49.0 to 94.3) & +60.0 (" in latex


def test_the_format_part_may_be_negative(tmp_path):
    write_record(tmp_path, strict=(2, [lambda gold: (f"It is {gold}", "length")] * 10))
    (arm,) = analyse(tmp_path / "mini").arms.values()
    assert (arm.gain.format_part, arm.epochs[1].truncated, arm.epochs[1].format_rate) == pytest.approx((-0.9, 1, 0))


def test_a_troubled_study_says_so_at_the_top_and_in_its_figures(tmp_path):
    trouble = [(1, "alert", {}), (2, "rollback", {"to_step": 0, "lr": 1e-5}), (3, "stopped", {})]
    nan = {"actor/reward_kl_penalty": float("nan"), "actor/entropy": float("inf")}
    write_record(
        tmp_path, strict=(2, 3, 0), dev=(8, 8, 0), status="stopped", epochs=4, events=trouble, metrics=lambda step: nan
    )
    write_record(
        tmp_path, seed=2, strict=(2,), epochs=4, status="unfinished", model=Source(name="earlier", revision="1")
    )
    expect_run(tmp_path / "mini", "grpo", 1)
    summary, (report, markdown) = write_reports(tmp_path / "mini"), report_of(tmp_path / "mini")
    assert (summary["model"], summary["arms"][0]["seeds"], summary["not_started"]) == (
        "mini",
        [1],
        [{"arm": "grpo", "seed": 1}],
    )
    assert [caution.split(",")[0] for caution in report.cautions] == [
        "2 of 3 runs: unfinished",
        "1 of 3 runs: stopped by the guard",
        "1 of 3 runs: collapsed",
        "1 of 3 runs: rolled back by the guard",
    ]
    assert [caution.partition("(")[2] for caution in report.cautions[:2]] == [
        "kl_ppo seed 2; grpo seed 1).",
        "kl_ppo seed 1).",
    ]
    assert "| kl_ppo | 1 | stopped, collapsed | 2 of 4 |" in markdown
    assert "| 1 | 1e-05 |" in markdown
    assert {"alert", "target", "stable"} <= drawn(section(report, "KL").charts[0])
    for title in ("Accuracy", "Stability", "KL", "Length and entropy"):
        marks = {f"{mark}: kl_ppo seed 1" for mark in ("collapsed", "rollback", "stopped")}
        assert marks <= drawn(section(report, title).charts[0])


def test_a_study_without_one_step_still_gets_a_report(tmp_path):
    write_record(tmp_path, strict=(), epochs=4, steps=4, status="unfinished")
    assert write_reports(tmp_path / "mini")["arms"] == []


@pytest.mark.parametrize(
    ("study", "settings", "shown"), [("paper", "", True), ("paper", "actor.lr=1e-5", False), ("mini", SMALL, False)]
)
def test_the_claimed_scores_are_drawn_only_where_the_claim_applies(tmp_path, study, settings, shown):
    write_record(tmp_path, study, settings=settings)
    labels = drawn(section(report_of(tmp_path / study)[0], "Accuracy").charts[0])
    assert ({"claimed 36%", "claimed 56%"} <= labels) == shown


@pytest.mark.parametrize(
    ("sweep", "arms", "cell", "opening"),
    [
        ("kl_target", ["target_0.015", "target_0.02"], "| target_0.02 | 50% |", "Mean KL to the reference ranged from"),
        ("overlap", ["overlap_0.1"], "| overlap_0.1 | - | 0.000481 | 100 |", "PPO with KL, overlap 0.1, took"),
        (
            "collapse",
            ["kl_ppo_lr_x10", "no_kl_lr_x10"],
            "| 0.001 | 0 of 1 | 0 of 1 | undefined (0 to infinity) | 23 ",
            "At learning rate 0.001, 0 of 1 runs collapsed with KL and 0 of 1 without, which does not show",
        ),
        ("throughput", ["separate_groups"], "| separate_groups | 100 | - | - |", "PPO with KL, separate groups, took"),
    ],
)
def test_each_sweep_has_its_own_answer(tmp_path, sweep, arms, cell, opening):
    for arm in arms:
        write_record(
            tmp_path,
            sweep,
            arm,
            strict=[2] * 5,
            metrics=lambda step: {"actor/reward_kl_penalty": [0.02, 0.001][step % 2]},
        )
    report, markdown = report_of(tmp_path / sweep)
    assert cell in markdown
    assert report.finding.startswith(opening)
    assert render_chart(report.sections[2].charts[0], ["png"])["png"].startswith(b"\x89PNG")


def test_departures_and_the_command_follow_the_record(tmp_path):
    write_record(
        tmp_path,
        "collapse",
        "no_kl_lr_x10",
        3,
        settings=f"{SMALL} actor.lr=2e-5 kl.target=0.5 +verl.data.mm_processor_kwargs.b=[1,2]",
    )
    report = report_of(tmp_path / "collapse")[0]
    rows = {row[0]: row[1:3] for row in section(report, "Departures from the post").tables[0].rows}
    assert (rows["kl.target"], rows["actor.lr"], rows["verl.data.mm_processor_kwargs.b"]) == (
        ["0.02", "0.5"],
        ["not given", "0.0002"],
        ["not given", "[1,2]"],
    )
    assert "kl.coef" not in rows
    request = read_request(dict(word.split("=", 1) for word in shlex.split(section(report, "Provenance").command)[6:]))
    assert (request.study, request.settings["arms"], request.settings["first_seed"]) == ("collapse", "no_kl_lr_x10", 3)
    assert (request.settings["actor.lr"], request.settings["+verl.data.mm_processor_kwargs.b"]) == (2e-5, [1, 2])


@pytest.mark.parametrize(("revision", "is_shown"), [("1", True), ("other problems", False)])
def test_a_reference_result_is_shown_beside_the_same_study(tmp_path, monkeypatch, revision, is_shown):
    monkeypatch.setattr("klrepro.analysis.summary.REFERENCE_RESULTS", reference := tmp_path / "reference")
    write_record(reference, strict=(2, 9), dataset=Source(name="generated", revision=revision))
    (reference / "mini/summary.json").write_text(json.dumps(summarise(analyse(reference / "mini"), None)))
    write_record(tmp_path)
    report, markdown = report_of(tmp_path / "mini", find_reference(analyse(tmp_path / "mini"), tmp_path / "mini"))
    assert ("| kl_ppo | 60.0% (31.3 to 83.2) | 90.0% (" in markdown) == is_shown
    assert ("reference result" in drawn(section(report, "Accuracy").charts[0])) == is_shown
    assert find_reference(analyse(reference / "mini"), reference / "mini") is None


def test_names_stay_text(tmp_path):
    name = "<script>x</script> | [a](b) *c* _d_ `e` &amp;"
    write_record(tmp_path, model=Source(name=name, revision="1"))
    report, markdown = report_of(tmp_path / "mini")
    assert "<script>" not in as_html(report, {}, None)
    rendered = MarkdownIt().enable("table").render(markdown)
    assert "<td>&lt;script&gt;x&lt;/script&gt; | [a](b) *c* _d_ `e` &amp;amp;</td>" in rendered
    assert printable("a\x1b[2J\r\n") == "a\\x1b[2J\\r\n"
    assert (csv_text("\t=1+1"), latex_text("\\input{a}%")) == ("'=1+1", r"\textbackslash{}input\{a\}\%")


def test_planning_and_reporting_import_neither_torch_nor_verl(tmp_path):
    write_record(tmp_path)
    program = (
        "import pathlib, sys; from klrepro.report.render import *; from klrepro.plan.runs import *;"
        "build_report(analyse(pathlib.Path('mini')), None); make_plan('mini');"
        "print({'torch', 'verl', 'ray'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True) == "set()\n"


def test_the_method_is_described_from_the_records(tmp_path):
    (reward := tmp_path / "mine.py").write_text("def by_length(**_):\n    return 0.0\n")
    ours = f"verl.reward.custom_reward_function.path={reward} verl.reward.custom_reward_function.name=by_length"
    sampled = "verl.actor_rollout_ref.rollout.val_kwargs.temperature=0.7"
    write_record(tmp_path, settings=f"data.test=10 data.dev=10 data.shots=1 {ours} {sampled}")
    write_record(tmp_path, arm="grpo", settings="data.test=10 data.dev=10 format_score=0.1")
    text = " ".join(section.text for section in build_report(analyse(tmp_path / "mini"), None).sections)
    assert "Sampled at temperature 0.7, 1-shot (kl_ppo) and Greedy, zero-shot (grpo) answers" in text
    assert "64 answers to 64 prompts (kl_ppo) and 320 answers to 64 prompts (grpo)" in text
    assert "the function by_length of mine.py (kl_ppo) and the strict score, or 0.1 for a wrong number" in text
