"""The report's files, tables and charts follow the records."""

import csv
import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from markdown_it import MarkdownIt
from matplotlib.figure import Figure

from klrepro.record.manifest import Source
from klrepro.results.analysis.study import analyse
from klrepro.results.analysis.summary import find_reference, summarise
from klrepro.results.report.content import build_report
from klrepro.results.report.drawing import render_chart
from klrepro.results.report.render import as_html, headline, text_files, write_reports
from klrepro.results.verify.study import verify_study
from klrepro.run.plan.runs import make_plan
from klrepro.spec.load import parse_settings
from klrepro.spec.request import read_request
from klrepro.tasks import SCORER_VERSION
from klrepro.util.errors import InputError
from klrepro.util.files import read_json
from klrepro.verl.config.resolved import VerlConfig
from klrepro.verl.metrics import entropy_per_token
from records import SMALL, expect_run, write_record


def report_of(folder, reference=None):
    study = analyse(folder)
    report = build_report(study, reference)
    return report, text_files(study, report)["report.md"]


def section(report, name):
    return next(section for section in report.sections if section.name == name)


def drawn(chart):
    axes = Figure().subplots()
    chart.draw(axes)
    return {*axes.get_legend_handles_labels()[1], *(text.get_text() for text in axes.texts)}


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    results = tmp_path_factory.mktemp("reported")
    write_record(results, seed=10, strict=(2, 4))
    write_record(results, seed=2, strict=(2, 6))
    write_record(results, arm="grpo", strict=(2, 8), metrics=lambda step: {"training/samples": 320})
    write_reports(results / "mini")
    return results / "mini"


def test_the_summary_comes_from_the_stored_answers(reported):
    summary = read_json(reported / "summary.json")
    about = {"format": 1, "study": "mini", "model": "mini", "dataset": "generated"}
    assert {key: summary[key] for key in about} == about
    assert [(run["arm"], run["seed"]) for run in summary["runs"]] == [("kl_ppo", 2), ("kl_ppo", 10), ("grpo", 1)]
    scores = {"epoch": 1, "n": 10, "strict": 0.6, "lenient": 0.7, "format_rate": 0.9, "truncated": 0}
    assert summary["runs"][0]["epochs"][1] == scores | {"samples": 64, "device_hours": 10 / 3600}
    assert [arm["epochs"][1]["strict"] for arm in summary["arms"]] == [0.5, 0.8]
    assert [arm["epochs"][1]["samples"] for arm in summary["arms"]] == [64, 320]


@pytest.mark.parametrize("name", ["report.md", "report.html"])
def test_a_report_gives_the_verdict_then_the_scores_then_what_ran(reported, name):
    text = (reported / name).read_text()
    assert text.index("NOT TESTED") < text.index("80.0% (49.0 to 94.3)") < text.rindex("What ran")


def test_every_chart_is_written_as_a_png_and_as_a_pdf_that_journals_take(reported):
    report, _ = report_of(reported)
    for chart in report.charts:
        assert (reported / f"figures/{chart.name}.png").read_bytes().startswith(b"\x89PNG")
        assert b"/Type3" not in (reported / f"figures/{chart.name}.pdf").read_bytes()


def test_the_main_table_is_written_as_csv_and_latex(reported):
    _, grpo = csv.DictReader((reported / "tables/main.csv").read_text().splitlines())
    expected = {"strict_after": 0.8, "strict_gain": 0.6, "format_part": 0.133333}
    assert {key: float(grpo[key]) for key in expected} == expected
    latex = (reported / "tables/main.tex").read_text()
    assert "{PPO with KL (2 seeds)}" in latex
    assert r"Strict & 20.0\% (5.7 to 51.0) & 80.0\% (49.0 to 94.3) & +60.0 (" in latex


def test_a_troubled_study_says_so_at_the_top_and_in_its_figures(tmp_path):
    alert = {"name": "skipped_update", "value": 1}
    trouble = [(1, "alert", alert), (2, "rollback", {"to_step": 0, "lr": 1e-5}), (3, "stopped", {})]
    nan = {"actor/reward_kl_penalty": float("nan"), "actor/entropy": float("inf")}
    write_record(
        tmp_path, strict=(2, 3, 0), dev=(8, 8, 0), status="stopped", epochs=4, events=trouble, metrics=lambda step: nan
    )
    write_record(
        tmp_path, seed=2, strict=(2,), epochs=4, status="unfinished", model=Source(name="earlier", revision="1")
    )
    expect_run(tmp_path / "mini", "grpo", 1)
    summary = write_reports(tmp_path / "mini")
    assert summary["model"] == "mini"
    assert summary["arms"][0]["seeds"] == [1]
    assert summary["not_started"] == [{"arm": "grpo", "seed": 1}]

    report, markdown = report_of(tmp_path / "mini")
    unfinished, stopped, collapsed, rolled_back = report.opening.cautions
    assert re.search(r"2 of 3.*unfinished.*\(kl_ppo seed 2; grpo seed 1\)", unfinished)
    assert re.search(r"1 of 3.*stopped.*\(kl_ppo seed 1\)", stopped)
    assert re.search("1 of 3.*collapsed", collapsed)
    assert re.search("1 of 3.*rolled back", rolled_back)
    assert "| kl_ppo | 1 | stopped, collapsed | 2 of 4 |" in markdown
    assert "| 1 | 1e-05 |" in markdown
    assert {"alert", "target", "stable"} <= drawn(section(report, "kl").charts[0])
    for name in ("accuracy", "stability", "kl", "behaviour"):
        marks = {f"{mark}: kl_ppo seed 1" for mark in ("collapsed", "rollback", "stopped")}
        assert marks <= drawn(section(report, name).charts[0])


def test_a_study_without_one_step_still_gets_a_report(tmp_path):
    write_record(tmp_path, strict=(), epochs=4, steps=4, status="unfinished")
    assert write_reports(tmp_path / "mini")["arms"] == []


@pytest.mark.parametrize(
    ("study", "settings", "shown"), [("paper", "", True), ("paper", "actor.lr=1e-5", False), ("mini", SMALL, False)]
)
def test_the_claimed_scores_are_drawn_only_where_the_claim_applies(tmp_path, study, settings, shown):
    write_record(tmp_path, study, settings=settings)
    (chart,) = [chart for chart in report_of(tmp_path / study)[0].charts if chart.name == "accuracy-strict"]
    labels = drawn(chart)
    assert ({"claimed 36%", "claimed 56%"} <= labels) == shown


@pytest.mark.parametrize(
    ("sweep", "arms", "cell"),
    [
        ("kl_target", ["target_0.015", "target_0.02"], "| target_0.02 | 50% |"),
        ("overlap", ["overlap_0.1"], "| overlap_0.1 | - | 0.000481 | 100 |"),
        (
            "collapse",
            ["kl_ppo_lr_x10", "no_kl_lr_x10"],
            "| 0.001 | 0 of 1 | 0 of 1 | undefined (0 to infinity) | 23 ",
        ),
        ("throughput", ["separate_groups"], "| separate_groups | 100 | - | - |"),
    ],
)
def test_each_sweep_has_its_own_section_and_figure(tmp_path, sweep, arms, cell):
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
    first = report.sections[0]
    assert first.name == sweep
    assert not first.folded
    assert first.charts[0] == report.figure
    assert render_chart(report.figure, ["png"])["png"].startswith(b"\x89PNG")


@pytest.mark.quick
def test_departures_and_the_command_follow_the_record(tmp_path):
    write_record(
        tmp_path,
        "collapse",
        "no_kl_lr_x10",
        3,
        settings=f"{SMALL} actor.lr=2e-5 kl.target=0.5 +verl.data.mm_processor_kwargs.b=[1,2]",
    )
    report = report_of(tmp_path / "collapse")[0]
    rows = {row[0]: row[1:3] for row in section(report, "departures").tables[0].rows}
    assert rows["kl.target"] == ["0.02", "0.5"]
    assert rows["actor.lr"] == ["not given", "0.0002"]
    assert rows["verl.data.mm_processor_kwargs.b"] == ["not given", "[1,2]"]
    assert "kl.coef" not in rows

    _, _, config = section(report, "provenance").command.partition(" --config ")
    request = read_request(dict(word.split("=", 1) for word in shlex.split(config)))
    assert request.study == "collapse"
    assert request.settings["arms"] == "no_kl_lr_x10"
    assert request.settings["first_seed"] == 3
    assert request.settings["actor.lr"] == 2e-5
    assert request.settings["+verl.data.mm_processor_kwargs.b"] == [1, 2]


@pytest.mark.parametrize(("revision", "is_shown"), [("1", True), ("other problems", False)])
def test_a_reference_result_is_shown_beside_the_same_study(tmp_path, monkeypatch, revision, is_shown):
    reference = tmp_path / "reference"
    monkeypatch.setattr("klrepro.results.analysis.summary.REFERENCE_RESULTS", reference)
    write_record(reference, strict=(2, 9), dataset=Source(name="generated", revision=revision))
    (reference / "mini/summary.json").write_text(json.dumps(summarise(analyse(reference / "mini"), None)))
    write_record(tmp_path)
    report, markdown = report_of(tmp_path / "mini", find_reference(analyse(tmp_path / "mini"), tmp_path / "mini"))
    assert ("| kl_ppo | 60.0% (31.3 to 83.2) | 90.0% (" in markdown) == is_shown
    assert ("reference result" in drawn(section(report, "accuracy").charts[1])) == is_shown
    copy = shutil.copytree(reference / "mini", tmp_path / "copy")
    assert find_reference(analyse(reference / "mini"), reference / "mini") is None
    assert find_reference(analyse(copy), copy) is None


@pytest.mark.quick
def test_names_stay_text(tmp_path):
    name = "<script>x</script> | [a](b) *c* _d_ `e` &amp;"
    write_record(tmp_path, model=Source(name=name, revision="1"))
    report, markdown = report_of(tmp_path / "mini")
    assert "<script>" not in as_html(report, {}, None)
    rendered = MarkdownIt().enable("table").render(markdown)
    assert "<td>&lt;script&gt;x&lt;/script&gt; | [a](b) *c* _d_ `e` &amp;amp;</td>" in rendered


def modules_after(program, folder):
    listing = "import json, sys; print(json.dumps(list(sys.modules)))"
    return set(json.loads(subprocess.check_output([sys.executable, "-c", f"{program}\n{listing}"], cwd=folder)))


def test_planning_and_reporting_import_neither_torch_nor_verl(tmp_path):
    write_record(tmp_path)
    program = """
from pathlib import Path
from klrepro.results.report.render import analyse, build_report
from klrepro.run.plan.runs import make_plan
build_report(analyse(Path("mini")), None)
make_plan("mini")
"""
    assert modules_after(program, tmp_path) & {"torch", "verl", "ray"} == set()


def test_what_quick_commands_and_training_jobs_import_from_here_loads_nothing_slow(tmp_path):
    program = "import klrepro.results.report.phrases, klrepro.tools.share.client, klrepro.tools.share.live"
    slow = {"klrepro.results.analysis", "matplotlib", "pandas", "scipy", "wandb"}
    assert modules_after(program, tmp_path) & slow == set()


@pytest.mark.quick
def test_the_method_is_described_from_the_records(tmp_path):
    reward = tmp_path / "mine.py"
    reward.write_text("def by_length(**_):\n    return 0.0\n")
    ours = f"verl.reward.custom_reward_function.path={reward} verl.reward.custom_reward_function.name=by_length"
    sampled = "verl.actor_rollout_ref.rollout.val_kwargs.temperature=0.7"
    write_record(tmp_path, settings=f"data.test=10 data.dev=10 data.shots=1 {ours} {sampled}")
    write_record(tmp_path, arm="grpo", settings="data.test=10 data.dev=10 format_score=0.1")
    text = " ".join(section.text for section in build_report(analyse(tmp_path / "mini"), None).sections)
    assert "temperature 0.7, 1-shot (kl_ppo)" in text
    assert "Greedy, zero-shot (grpo)" in text
    assert "64 answers to 64 prompts (kl_ppo)" in text
    assert "320 answers to 64 prompts (grpo)" in text
    assert "by_length of mine.py (kl_ppo)" in text
    assert re.search(r"strict score, or 0\.1 [^(]*\(grpo\)", text)


def test_a_users_own_study_is_not_about_the_post_and_its_command_plans_the_same_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my work").mkdir()
    (tmp_path / "my work/own.yaml").write_text("purpose: mine\nbase: mini\narms: [grpo]\nseeds: 1\n")
    record = write_record(tmp_path, "my work/own.yaml", "grpo", settings=f"{SMALL} actor.lr=2e-5")
    report, markdown = report_of(tmp_path / "own")
    assert re.findall(r"(?i)\bpost\b|claim|36%|GSM8K(?!\))", markdown) == []
    assert "claim" not in headline(write_reports(tmp_path / "own"))
    what_ran = dict(section(report, "what_ran").tables[0].rows)
    assert what_ran["Changed settings"] == "actor.lr=2e-05, data.dev=10, data.test=10"

    _, _, study, *flags = shlex.split(section(report, "provenance").command)
    settings = [
        value if flag == "--set" else f"{flag[2:]}={value}" for flag, value in zip(flags[::2], flags[1::2], strict=True)
    ]
    (run,) = make_plan(study, parse_settings(settings)).runs
    assert run.config == record.read_manifest().config


@pytest.mark.quick
def test_a_study_that_trains_nothing_lists_no_training_problems(tmp_path):
    write_record(tmp_path, "start", "untrained", strict=(2,))
    rows = dict(section(report_of(tmp_path / "start")[0], "what_ran").tables[0].rows)
    assert rows["Problems"] == "gsm8k: 10 dev, 10 test"
    assert rows["Scorer"] == f"number, version {SCORER_VERSION}"


@pytest.mark.quick
def test_entropy_is_per_token_however_verl_sums_it(tmp_path):
    logged = {"actor/entropy": 0.5 * 20 / 32, "response_length/mean": 20}
    write_record(tmp_path, arm="dr_grpo", metrics=lambda step: logged)
    (run,) = analyse(tmp_path / "mini").runs
    assert entropy_per_token(run.steps[0], VerlConfig.of(run.manifest)) == pytest.approx(0.5)


def test_seeds_of_different_recipes_are_never_averaged(tmp_path):
    write_record(tmp_path)
    write_record(tmp_path, seed=2, settings=f"{SMALL} micro_batch=16")
    write_reports(tmp_path / "mini")
    write_record(tmp_path, seed=3, settings=f"{SMALL} actor.lr=0.5")
    with pytest.raises(InputError, match=r"actor\.lr is 0\.0001 and 0\.5"):
        write_reports(tmp_path / "mini")
    assert "actor.lr" in verify_study(tmp_path / "mini").faults[0]
