"""What a newcomer is told: the links, each run's incidents, and the notes."""

import re

import pytest
from markdown_it import MarkdownIt
from matplotlib.figure import Figure

from klrepro.record.archive import opened
from klrepro.results.analysis.study import analyse
from klrepro.results.claims.published_runs import load_published_runs
from klrepro.results.report.content import build_report, make_section
from klrepro.results.report.parts import Link, Opening, Report, Section, Table
from klrepro.results.report.phrases import POST_URL
from klrepro.results.report.render import as_html, section_as_markdown, text_files
from klrepro.results.report.results import Results
from klrepro.verl.metrics import PPO_KL
from records import SMALL, write_record
from workspace import ROOT


@pytest.fixture(scope="module")
def collapse():
    with opened(ROOT / "tests/fixtures/released/collapse.zip") as folder:
        study = analyse(folder)
        yield study, build_report(study, None)


def section_of(name, folder):
    return make_section(name, Results.of(analyse(folder)))


def figures_in(text):
    return re.findall(r"[-+]?\d+(?:[.,]\d+)*(?:e-\d+)?", text)


def test_the_real_collapse_is_named_told_and_marked_where_it_fell(collapse):
    study, report = collapse
    assert report.sections[0].tables[0].rows[0][1:3] == ["1 of 10", "0 of 10"]
    assert [figures_in(caution) for caution in report.opening.cautions] == [["1", "20", "3", "9"]]
    section = make_section("stability", Results.of(study))
    assert [figures_in(note) for note in section.notes] == [["9", "3", "1", "64", "28", "47"]]
    strict, lenient, alerts = section.tables[0].rows[8][4:]
    assert strict == "22, 28, 44, 41, 47"
    assert lenient == "64, 28, 44, 41, 47"
    assert re.fullmatch(r".*ppo_kl.* 0\.01 at step 1; KL to the reference.* 0\.005 at step 2", alerts)
    axes = Figure().subplots()
    section.charts[1].draw(axes)
    (mark,) = [line for line in axes.lines if line.get_label().startswith("collapsed")]
    assert mark.get_xydata().tolist() == [[1, 18 / 64]]


@pytest.mark.quick
def test_each_act_of_the_guard_is_told_with_its_cause(tmp_path):
    def breach(step, value):
        return step, "breach", {"metric": PPO_KL, "value": value, "limit": 0.05}

    back = {"to_step": 1, "lr": 1e-5}
    events = [breach(2, 0.07), (2, "rollback", back), breach(2, float("nan")), (2, "fallback", back)]
    write_record(tmp_path, status="stopped", epochs=4, events=[*events, breach(3, -0.2), (3, "stopped", {})])
    write_record(tmp_path, seed=2, events=[(1, "export", {"finite": False})])
    guarded, broken = sorted(section_of("stability", tmp_path / "mini").notes)
    assert " ".join(figures_in(guarded)) == "1 2 0.07 0.05 1 1e-05 2 1 1e-05 3 -0.2 0.05 1 4"
    assert re.search("rolled .* not finite.* under GRPO .* stopped", guarded)
    assert figures_in(broken) == ["2", "1"]
    assert "not finite" in broken


def test_both_reports_link_to_the_post_every_source_and_every_section(collapse):
    study, report = collapse
    published = load_published_runs()
    sources = {entry.source.url for entry in published.entries} | {score.url for score in published.scores}
    assert POST_URL in sources
    markdown = MarkdownIt().enable("table").render(text_files(study, report)["report.md"])
    for page in (markdown, as_html(report, {}, None)):
        links = re.findall(r'<a href="([^"]*)"', page)
        assert links[0] == POST_URL
        assert sources <= set(links)
        assert "this is the s" not in page
    anchors = re.findall(r'href="#([^"]*)"', markdown)
    assert len(anchors) == len(report.sections)
    assert {"collapses", "others-runs"} <= set(anchors)


@pytest.mark.quick
def test_a_link_leads_only_to_the_web_and_stays_one_link():
    cells = [Link("a", "javascript:alert(1)"), Link("[b](c) <i>", 'https://example.org/a) "b"|<c>')]
    section = Section("Links", "", tables=[Table(["One", "Two"], [cells])])
    opening = Opening("", "", "", "", "", Table([], []), [])
    markdown = MarkdownIt().enable("table").render(section_as_markdown(section))
    for page in (markdown, as_html(Report("", opening, [section], lists_contents=False), {}, None)):
        assert re.findall(r'<a href="([^"]*)"[^>]*>([^<]*)<', page) == [
            ("https://example.org/a%29%20%22b%22%7C%3Cc%3E", "[b](c) &lt;i&gt;")
        ]


def test_a_note_stands_only_beside_the_settings_that_it_explains(tmp_path):
    def notes(study):
        return {row[0]: row[3] for row in section_of("departures", tmp_path / study).tables[0].rows}

    write_record(tmp_path, "paper", settings="")
    write_record(tmp_path)
    write_record(tmp_path, arm="no_kl", settings=f"{SMALL} actor.lr=1e-6")
    sized = ["data.train", "critic.mini_batch", "critic.lr", "packing"]
    paper = notes("paper")
    mini = notes("mini")
    assert [key for key in sized if paper[key]] == sized
    assert [key for key in sized if mini[key]] == []
    assert mini["actor.lr"].startswith("For no_kl: ")
    assert "small studies" in mini["verl.algorithm.kl_ctrl.horizon"]


def with_samples_a_step(results, of_grpo):
    """PPO draws 10 samples a step. Each arm's reward is a tenth of the step's number."""
    for arm, samples, strict in (("kl_ppo", 10, (2, 3, 4, 5, 6)), ("grpo", of_grpo, (2, 6, 9, 10, 10))):

        def metrics(step, samples=samples):
            return {"training/samples": samples, "critic/score/mean": step / 10}

        write_record(results, "algorithms", arm, strict=strict, metrics=metrics)
    return Results.of(analyse(results / "algorithms"))


@pytest.mark.quick
def test_arms_are_compared_where_they_have_drawn_equal_samples(tmp_path):
    results = with_samples_a_step(tmp_path, of_grpo=20)
    (pair,) = results.summary.equal_samples
    assert pair.tested_at == 40
    assert pair.comparisons[0].difference == pytest.approx(0.9 - 0.6)
    assert pair.trained_at == 20
    assert pair.training.reward == 0.2
    assert pair.training_against.reward == 0.3
    assert [row[3] for row in make_section("equal_samples", results).tables[0].rows] == ["40", "40"]


@pytest.mark.quick
def test_arms_that_never_drew_equal_samples_are_not_compared(tmp_path):
    results = with_samples_a_step(tmp_path, of_grpo=25)
    (pair,) = results.summary.equal_samples
    assert pair.tested_at is None
    assert pair.trained_at is None
    assert make_section("equal_samples", results).tables[0].rows == []


def test_each_terms_pull_is_its_kl_minus_that_without_a_term(tmp_path):
    for seed in (1, 2, 3):
        for arm, kl in (("no_kl", 0.06), ("kl_ppo", 0.059 + seed / 2000), ("k1_in_reward", 0.015 + seed / 2000)):
            write_record(tmp_path, "estimators", arm, seed, metrics=lambda _, kl=kl: {"kl/reference_k3": kl})
    pulls = {pull.arm: pull.interval for pull in Results.of(analyse(tmp_path / "estimators")).summary.kl_pull}
    assert pulls["kl_ppo"] == pytest.approx((-0.00124, 0.00124), abs=1e-5)
    assert pulls["k1_in_reward"] == pytest.approx((-0.04524, -0.04276), abs=1e-5)


@pytest.mark.quick
def test_collapses_are_counted_by_other_rules_too(tmp_path):
    write_record(tmp_path, "collapse", "kl_ppo_strong_lr_x4", strict=(8, 1), dev=(8, 5))
    write_record(tmp_path, "collapse", "no_kl_lr_x4", strict=(8, 8), dev=(8, 1))
    section = section_of("collapse", tmp_path / "collapse")
    assert [row[-2][0] + row[-1][0] for row in section.tables[1].rows] == ["01", "01", "10", "11"]


@pytest.mark.quick
def test_the_strong_kl_arm_is_held_against_no_kl_at_its_rate(tmp_path):
    write_record(tmp_path, "collapse", "kl_ppo_strong_lr_x4")
    write_record(tmp_path, "collapse", "no_kl_lr_x4")
    (risk,) = analyse(tmp_path / "collapse").collapse
    assert risk.with_kl.arm == "kl_ppo_strong_lr_x4"
    assert risk.without_kl.arm == "no_kl_lr_x4"
