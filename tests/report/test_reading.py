"""What a newcomer is told: the finding, the links, each run's incidents, and the notes."""

import re

import pytest
from markdown_it import MarkdownIt
from matplotlib.figure import Figure

from klrepro.analysis.study import analyse
from klrepro.evidence.ledger import load_ledger
from klrepro.record.archive import opened
from klrepro.record.history import PPO_KL
from klrepro.report.content import build_report
from klrepro.report.context_sections import departures
from klrepro.report.parts import Link, Report, Section, Table
from klrepro.report.render import as_html, section_as_markdown, text_files
from klrepro.report.signal import signal_sections
from klrepro.report.sources import POST_URL
from klrepro.report.stability import stability
from records import SMALL, write_record
from workspace import ROOT


@pytest.fixture(scope="module")
def collapse():
    with opened(ROOT / "tests/fixtures/released/collapse.zip") as folder:
        study = analyse(folder)
        yield study, build_report(study, None)


def answers(right, misformatted):
    forms = ["#### {}"] * right + ["It is {}."] * misformatted + ["#### 9{}"] * (40 - right - misformatted)
    return [lambda gold, form=form: (form.format(gold), "stop") for form in forms]


@pytest.mark.parametrize(
    ("before", "after", "said", "lenient"),
    [
        ((4, 16), (22, 0), "The gain is mostly answer format.", "50.0% to 55.0%: no clear change."),
        ((4, 2), (30, 0), "The gain is not mostly answer format.", "15.0% to 75.0%: a clear gain."),
        ((4, 30), (20, 0), "The gain is all answer format.", "85.0% to 50.0%: a clear loss."),
        ((4, 0), (5, 20), "That is no clear change.", "10.0% to 62.5%: a clear gain."),
        ((30, 0), (4, 26), "That is a loss.", "75.0% to 75.0%: no clear change."),
    ],
)
def test_the_finding_says_what_the_gain_is_made_of(tmp_path, before, after, said, lenient):
    write_record(tmp_path, strict=(answers(*before), answers(*after)), settings="data.test=40 data.dev=10")
    finding = build_report(analyse(tmp_path / "mini"), None).finding
    scores = f"from {before[0] / 40:.1%} to {after[0] / 40:.1%} on 40 generated word problems (not GSM8K)"
    assert finding.startswith(f"PPO with KL took a tiny Qwen2 (the miniature) {scores}, with one seed. {said}")
    assert f"{lenient} The post's claim" in finding
    assert "NOT TESTED. That takes another experiment: Qwen2.5-7B on GSM8K with 8 GPUs (study=paper)." in finding


@pytest.mark.parametrize(
    ("ends", "said"),
    [
        ((9, 10, 9), "93.3% (GRPO). GRPO clearly beat PPO with KL."),
        ((1, 9, 2), "40.0% (GRPO); no arm is clearly better"),
        ((9,), "90.0% (GRPO); these seeds allow no test"),
    ],
)
def test_the_finding_calls_an_arm_better_only_when_the_test_does(tmp_path, ends, said):
    for seed, end in enumerate(ends, 1):
        write_record(tmp_path, seed=seed, strict=(2, 3))
        write_record(tmp_path, arm="grpo", seed=seed, strict=(2, end))
    assert said in build_report(analyse(tmp_path / "mini"), None).finding


def test_the_real_collapse_is_named_told_and_marked_where_it_fell(collapse):
    study, report = collapse
    assert report.finding.startswith("At learning rate 0.0003, 1 of 10 runs collapsed with KL and 0 of 10 without")
    assert report.cautions == ["1 of 20 runs: collapsed, and counted as they are (kl_ppo_lr_x3 seed 9)."]
    section = stability(study)
    assert section.notes == [
        "Seed 9 of kl_ppo_lr_x3: It collapsed at epoch 1: its lenient dev score fell from 64% to 28%, and ended at "
        "47%. The guard was set only to observe, and it saw no breach."
    ]
    assert section.tables[0].rows[8][4:] == [
        "22, 28, 44, 41, 47",
        "64, 28, 44, 41, 47",
        "mean ppo_kl in the warm-up over 0.01 at step 1; KL to the reference over 0.005 at step 2",
    ]
    section.charts[1].draw(axes := Figure().subplots())
    (mark,) = [line for line in axes.lines if line.get_label().startswith("collapsed")]
    assert mark.get_xydata().tolist() == [[1, 18 / 64]]


def test_each_act_of_the_guard_is_told_with_its_cause(tmp_path):
    def breach(step, value):
        return step, "breach", {"metric": PPO_KL, "value": value, "limit": 0.05}

    back = {"to_step": 1, "lr": 1e-5}
    events = [breach(2, 0.07), (2, "rollback", back), breach(2, float("nan")), (2, "fallback", back)]
    write_record(tmp_path, status="stopped", epochs=4, events=[*events, breach(3, -0.2), (3, "stopped", {})])
    write_record(tmp_path, seed=2, events=[(1, "export", {"finite": False})])
    assert sorted(stability(analyse(tmp_path / "mini")).notes) == [
        "Seed 1 of kl_ppo+grpo: At step 2, ppo_kl was 0.07 (limit 0.05), so the guard rolled it back to step 1, to go "
        "on at a learning rate of 1e-05. At step 2, ppo_kl was not finite, so the guard rolled it back to step 1, to "
        "go on under GRPO at a learning rate of 1e-05. At step 3, ppo_kl was -0.2 (limit 0.05), so the guard stopped "
        "it. It counts at epoch 1 of 4.",
        "Seed 2 of kl_ppo: It collapsed: the weights of step 1 are not finite. The guard watches KL and not scores, "
        "and it saw no breach.",
    ]


def test_both_reports_link_to_the_post_every_source_and_every_section(collapse):
    (study, report), ledger = collapse, load_ledger()
    sources = {entry.source.url for entry in ledger.entries} | {score.url for score in ledger.scores}
    assert POST_URL in sources
    markdown = MarkdownIt().enable("table").render(text_files(study, report)["report.md"])
    for page in (markdown, as_html(report, {}, None)):
        links = re.findall(r'<a href="([^"]*)"', page)
        assert (links[0], sources - set(links)) == (POST_URL, set())
        assert "this is the s" not in page
    anchors = re.findall(r'href="#([^"]*)"', markdown)
    assert (len(anchors), {"does-kl-prevent-collapse", "others-runs"} - set(anchors)) == (len(report.sections), set())


def test_a_link_leads_only_to_the_web_and_stays_one_link():
    cells = [Link("a", "javascript:alert(1)"), Link("[b](c) <i>", 'https://example.org/a) "b"|<c>')]
    section = Section("Links", "", tables=[Table(["One", "Two"], [cells])])
    markdown = MarkdownIt().enable("table").render(section_as_markdown(section))
    for page in (markdown, as_html(Report("", "", [], [section], lists_contents=False), {}, None)):
        assert re.findall(r'<a href="([^"]*)"[^>]*>([^<]*)<', page) == [
            ("https://example.org/a%29%20%22b%22%7C%3Cc%3E", "[b](c) &lt;i&gt;")
        ]


def test_a_note_stands_only_beside_the_settings_that_it_explains(tmp_path):
    def notes(study):
        return {row[0]: row[3] for row in departures(analyse(tmp_path / study)).tables[0].rows}

    write_record(tmp_path, "paper", settings="")
    write_record(tmp_path)
    write_record(tmp_path, arm="no_kl", settings=f"{SMALL} actor.lr=1e-6")
    sized = ["data.train", "critic.mini_batch", "critic.lr", "packing"]
    paper, mini = notes("paper"), notes("mini")
    assert ([key for key in sized if paper[key]], [key for key in sized if mini[key]]) == (sized, [])
    assert mini["actor.lr"] == "For no_kl: At full size, verl's default."
    assert "small studies" in mini["verl.algorithm.kl_ctrl.horizon"]


def test_algorithms_are_compared_where_each_has_first_drawn_the_cheapest_runs_samples(tmp_path):
    for arm, samples, strict in (("kl_ppo", 10, (2, 4, 8)), ("grpo", 50, (2, 6, 10))):
        metrics = {"training/samples": samples}
        write_record(tmp_path, "algorithms", arm, strict=strict, metrics=lambda _, metrics=metrics: metrics)
    study = analyse(tmp_path / "algorithms")
    (section,), size = signal_sections(study), study.first.problems["test"]
    assert [row[:2] for row in section.tables[0].rows] == [["kl_ppo", "20"], ["grpo", "50"]]
    assert section.tables[0].rows[1][3] == f"{-200 / size:+.1f}"


def test_the_strong_kl_arm_is_held_against_no_kl_at_its_rate(tmp_path):
    write_record(tmp_path, "collapse", "kl_ppo_strong_lr_x4")
    write_record(tmp_path, "collapse", "no_kl_lr_x4")
    (risk,) = analyse(tmp_path / "collapse").collapse
    assert (risk.with_kl.arm, risk.without_kl.arm) == ("kl_ppo_strong_lr_x4", "no_kl_lr_x4")
