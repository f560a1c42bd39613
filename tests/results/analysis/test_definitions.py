"""The format part, a KL that has settled, and labels that the newest scorer reads otherwise."""

import pytest

import klrepro
from klrepro.record.manifest import ReportNotes
from klrepro.results.analysis.study import analyse
from klrepro.results.report.content import make_section
from klrepro.results.report.results import Results
from klrepro.util.files import read_json
from klrepro.util.paths import REFERENCE_RESULTS
from records import write_record

pytestmark = pytest.mark.quick


def answers(right, misformatted):
    forms = ["#### {}"] * right + ["It is {}."] * misformatted + ["#### 9{}"] * (10 - right - misformatted)
    return [lambda gold, form=form: (form.format(gold), "stop") for form in forms]


@pytest.mark.parametrize(
    ("before", "after", "part"),
    [
        ((2, 4), (6, 0), 0.4),  # only the format changes
        ((2, 6), (1, 3), 0),  # right answers are lost, in and out of format alike
        ((2, 0), (8, 0), 0),
        ((1, 3), (8, 0), 0.45),  # three quarters more are in format, at a mean lenient score of 0.6
        ((6, 0), (2, 4), -0.4),
        ((0, 0), (5, 2), 0),
        ((2, 2), (0, 0), 0),
    ],
)
def test_the_format_part_is_what_the_share_in_format_adds(tmp_path, before, after, part):
    write_record(tmp_path, strict=(answers(*before), answers(*after)))
    (arm,) = analyse(tmp_path / "mini").arms.values()
    assert arm.gain.format_part == pytest.approx(part)


def test_a_random_reward_teaches_no_format():
    gains = {arm["arm"]: arm["gain"] for arm in read_json(REFERENCE_RESULTS / "controls/summary.json")["arms"]}
    assert gains["grpo_random_reward"]["format_part"] == pytest.approx(-0.008, abs=5e-4)


@pytest.mark.parametrize(
    ("late_kls", "row"),
    [
        ([0.023, 0.017, 0.02, 0.021, 0.03], ["4 of 5", "1 of 1"]),
        ([0.01, 0.03, 0.02, 0.01, 0.03], ["1 of 5", "0 of 1"]),  # its mean is the target
        ([0.025] * 5, ["0 of 5", "0 of 1"]),
    ],
)
def test_kl_has_settled_if_it_stays_near_the_target(tmp_path, late_kls, row):
    """Of 12 steps, 2 to 11 are adaptive."""
    kl = dict(enumerate(late_kls, 7))
    write_record(
        tmp_path,
        "kl_target",
        "k1_target_0.02",
        strict=[2] * 13,
        metrics=lambda step: {"actor/reward_kl_penalty": kl.get(step, 0.5)},
    )
    settling, _ = make_section("kl_target", Results.of(analyse(tmp_path / "kl_target"))).tables
    assert settling.rows[0][-2:] == row


@pytest.mark.parametrize(("version", "marked"), [(3, 1), (4, 0)])
def test_the_examples_and_the_frames_mark_what_the_newest_scorer_reads_otherwise(tmp_path, version, marked):
    after = [lambda gold: (f"<think>It is {gold}.", "length"), *answers(0, 0)[1:]]
    write_record(tmp_path, strict=(answers(0, 0), after), scorer_version=version, report=ReportNotes(examples=1))
    (examples,) = make_section("examples", Results.of(analyse(tmp_path / "mini"))).tables
    assert ["newest scorer" in row[1] for row in examples.rows] == [True] * marked
    assert klrepro.load(tmp_path / "mini").answers.read_otherwise.sum() == marked
