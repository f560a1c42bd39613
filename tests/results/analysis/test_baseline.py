"""The trained arms beside the few-shot baseline."""

import pytest

from klrepro.record.evaluations import BASELINE, Note, StoredEvaluation
from klrepro.results.analysis.study import analyse
from klrepro.results.report.render import headline, write_reports
from klrepro.results.verify.study import verify_study
from records import answers_with, problems_of, write_record


@pytest.fixture
def study(tmp_path):
    for arm, right in (("kl_ppo", 24), ("no_kl", 5), ("grpo", 38)):
        record = write_record(tmp_path, arm=arm, strict=(2, right), settings="data.test=40 data.dev=10")
    note = Note(of=record.read_manifest().start_id, epoch=0, shots=2, engine="transformers")
    StoredEvaluation(tmp_path / "mini", BASELINE).write(note, answers_with(problems_of("generated", "test", 40), 25))
    return tmp_path / "mini"


def test_each_arm_is_paired_with_the_baseline_by_problem(study):
    gains = {against.arm: against.strict for against in analyse(study).against_baseline}
    assert {arm: gain.fixed for arm, gain in gains.items()} == {"kl_ppo": 0, "no_kl": 0, "grpo": 13}
    assert {arm: gain.broken for arm, gain in gains.items()} == {"kl_ppo": 1, "no_kl": 20, "grpo": 0}
    assert gains["grpo"].difference == 13 / 40


def test_the_report_and_the_terminal_give_the_baseline_and_an_edit_to_its_table_is_caught(study):
    summary = write_reports(study)
    assert [against["strict"]["fixed"] for against in summary["against_baseline"]] == [0, 0, 13]
    assert "2-shot" in headline(summary)

    report = (study / "report.md").read_text()
    assert "| untrained | 2 | 62.5% (" in report
    assert verify_study(study).faults == []

    (study / "report.md").write_text(report.replace("| +32.5 (", "| +42.5 (", 1))
    (fault,) = verify_study(study).faults
    assert "report.md, line" in fault
