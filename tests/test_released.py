"""A study as 8ea7938 stored it, without its reports: `pilot`, whose recipe has changed since."""

import re
import shutil

from klrepro.files import read_json
from klrepro.recipe.load import parse_settings
from klrepro.recipe.plan import changed_since, make_plan
from klrepro.record.store import RunRecord
from klrepro.report.render import write_reports
from klrepro.verify.study import verify_study
from workspace import ROOT

STORED = ROOT / "tests/fixtures/released/pilot"


def test_it_verifies_as_it_is_and_gains_the_new_keys_with_a_new_report(tmp_path):
    found = verify_study(STORED)
    assert (found.faults, found.runs, "report version 1" in found.notes[0]) == ([], 3, True)
    write_reports(folder := shutil.copytree(STORED, tmp_path / "pilot"), {})
    again = verify_study(folder)
    assert (again.faults, [note for note in again.notes if "version" in note]) == ([], [])
    runs = read_json(folder / "summary.json")["runs"]
    assert [(run["mean_reward"], run["mean_reference_kl"] == run["mean_kl"]) for run in runs] == [(0, True)] * 3


def test_the_manuals_settings_continue_it():
    (settings,) = re.findall(r"set='(data.test=32 [^']*)'", (ROOT / "docs/faults.md").read_text())
    for run in make_plan("pilot", parse_settings(settings.split())).runs:
        assert changed_since(RunRecord(STORED / run.folder).read_manifest().config, run) == []
