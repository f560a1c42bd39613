"""What each release stored and offered. The pictures and the answer browser were cut from a report.html."""

import json
import re
import shutil
import tarfile
import zipfile

import pytest
import typer

from klrepro.cli import app
from klrepro.record.events import RestartEvent
from klrepro.record.store import RunRecord
from klrepro.results.claims.protocol import PROTOCOL_FILE, RELEASED_PROTOCOLS, find_protocol, protocol_hash
from klrepro.results.report.render import write_reports
from klrepro.results.verify.study import verify_study
from klrepro.run.plan.runs import make_plan
from klrepro.spec.load import parse_settings
from klrepro.spec.request import read_request
from klrepro.tasks.prepare import fingerprint_file, prepare_data
from klrepro.util.errors import InputError
from klrepro.util.files import read_json
from klrepro.verl.config.sameness import changed_since
from workspace import ROOT

RELEASED = ROOT / "tests/fixtures/released"
SECOND = RELEASED / "7c6758f"
THIRD = RELEASED / "a707547"
STORED = RELEASED / "pilot"
ANSWERS = STORED / "kl_ppo/seed-1/answers/test-1.jsonl.gz"
JSON_COMMANDS = {
    "plan": ["mini"],
    "verify": [STORED],
    "score": [ANSWERS],
    "compare": [ANSWERS, ANSWERS],
    "audit": [STORED / "kl_ppo/seed-1/metrics.jsonl"],
}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED, tmp_path / "pilot")


def keys_in(value, prefix=""):
    """But for those of verl's config."""
    if isinstance(value, list):
        return {key for item in value for key in keys_in(item, prefix)}
    items = value.items() if isinstance(value, dict) and not prefix.endswith("verl.") else ()
    return {key for name, inner in items for key in {prefix + name, *keys_in(inner, f"{prefix}{name}.")}}


def test_it_verifies_as_it_is_and_gains_the_new_keys_with_a_new_report(folder):
    found = verify_study(STORED)
    assert found.faults == []
    assert found.runs == 3
    assert "report version 1" in found.notes[0]
    write_reports(folder, {})
    again = verify_study(folder)
    summary = read_json(folder / "summary.json")
    assert again.faults == []
    assert [note for note in again.notes if "version" in note] == []
    assert [(run["mean_reward"], run["mean_reference_kl"] == run["mean_kl"]) for run in summary["runs"]] == [
        (0, True)
    ] * 3
    assert keys_in(read_json(STORED / "summary.json")) < keys_in(summary)


@pytest.mark.parametrize(
    ("name", "old", "new", "place"),
    [
        ("summary.json", '"verdict": "not tested"', '"verdict": "reproduced"', "claims[accuracy].verdict"),
        ("summary.json", '"verdict": "not tested",', "", "claims[accuracy].verdict is nothing"),
        ("summary.json", '"lenient": 0', '"lenient": 1', "lenient is 1"),
        ("summary.json", '"smallest_detectable": null', '"smallest_detectable": 0.1', "smallest_detectable"),
        ("report.md", "NOT TESTED", "REPRODUCED", "report.md, line 3"),
        ("report.html", ">not tested<", ">reproduced<", "report.html, line"),
        ("tables/main.csv", "0.0", "0.5", "main.csv, line 2"),
    ],
)
def test_an_earlier_version_excuses_only_what_it_did_otherwise(folder, name, old, new, place):
    (folder / name).write_text((folder / name).read_text().replace(old, new, 1))
    (fault,) = verify_study(folder).faults
    assert place in fault


def test_a_change_of_todays_protocol_leaves_earlier_results_valid(tmp_path, monkeypatch):
    edited = PROTOCOL_FILE.read_text().replace("claims:\n", "claims:\n  new: A new claim\n")
    (tmp_path / "protocol.yaml").write_text(edited.replace("confidence: 0.95", "confidence: 0.5"))
    todays = protocol_hash()
    monkeypatch.setattr("klrepro.results.claims.protocol.PROTOCOL_FILE", tmp_path / "protocol.yaml")
    assert verify_study(STORED).faults == []
    assert find_protocol(todays).confidence == 0.95, "keep it in eval/protocols: see docs/development.md"


def test_a_released_protocol_cannot_be_edited(tmp_path, monkeypatch):
    for path in shutil.copytree(RELEASED_PROTOCOLS, tmp_path / "protocols").iterdir():
        path.write_text(path.read_text().replace('"tolerance": 0.05', '"tolerance": 0.5'))
    monkeypatch.setattr("klrepro.results.claims.protocol.RELEASED_PROTOCOLS", tmp_path / "protocols")
    with pytest.raises(InputError, match="no longer has the hash"):
        write_reports(STORED)


def test_the_manuals_settings_continue_it():
    (settings,) = re.findall(r"set='(data.test=32 [^']*)'", (ROOT / "docs/running.md").read_text())
    for run in make_plan("pilot", parse_settings(settings.split())).runs:
        assert changed_since(RunRecord(STORED / run.folder).read_manifest().config, run) == []


@pytest.mark.parametrize(("name", "runs"), [("packed.zip", 1), ("constructed.zip", 6)])
def test_a_packed_study_of_the_second_release_verifies_but_for_its_prose(name, runs):
    found = verify_study(SECOND / name)
    assert found.faults == []
    assert found.runs == runs
    assert "prose is unchecked" in found.notes[0]


def test_an_edit_to_any_table_of_results_of_the_second_release_is_caught(tmp_path):
    shutil.unpack_archive(SECOND / "constructed.zip", tmp_path)
    lines = (tmp_path / "report.md").read_text().splitlines()
    quoted = ("| Setting |", "| Model | Algorithm", "| Model | What", "| Claim |")
    rows = [place + 1 for place, line in enumerate(lines) if "|---" in line and not lines[place - 1].startswith(quoted)]
    for place in rows:
        lines[place] = lines[place].removesuffix("|") + "7 |"
    (tmp_path / "report.md").write_text("\n".join(lines))
    named = [int(re.search(r"line (\d+)", fault)[1]) - 1 for fault in verify_study(tmp_path).faults]
    assert named == rows
    assert len(rows) > 10


@pytest.mark.parametrize("release", [RELEASED, SECOND, THIRD], ids=["8ea7938", "7c6758f", "a707547"])
def test_the_commands_and_their_flags_are_still_there(release):
    commands = typer.main.get_command(app).commands
    for name, flags in read_json(release / "flags.json").items():
        offered = {flag for each in commands[name].params for flag in each.opts + each.secondary_opts}
        assert set(flags) - offered == set(), name


def test_a_study_of_the_third_release_verifies_with_its_stored_grades_and_its_baseline():
    found = verify_study(THIRD / "graded.zip")
    assert found.faults == []
    assert found.answers == 56


def test_a_study_of_the_third_release_keeps_its_definitions_until_it_is_reported_again(tmp_path):
    """Its KL swings about the target, and its strict score falls with its lenient one."""
    assert verify_study(THIRD / "swinging.zip").faults == []
    shutil.unpack_archive(THIRD / "swinging.zip", tmp_path)
    assert "| 1 of 1 |" in (tmp_path / "report.md").read_text()
    assert read_json(tmp_path / "summary.json")["arms"][0]["gain"]["format_part"] == pytest.approx(0.3)

    assert write_reports(tmp_path)["arms"][0]["gain"]["format_part"] == pytest.approx(0)
    assert "| 0 of 4 | 0 of 1 |" in (tmp_path / "report.md").read_text()
    assert verify_study(tmp_path).faults == []


@pytest.mark.parametrize("command", JSON_COMMANDS)
def test_the_json_keys_are_still_there(workspace, command):
    printed = json.loads(workspace.klrepro(command, *JSON_COMMANDS[command], "--json").stdout)
    assert set(read_json(RELEASED / "json-keys.json")[command]) - keys_in(printed) == set()


@pytest.mark.slow
def test_the_json_keys_of_the_second_release_are_still_there(workspace):
    with zipfile.ZipFile(SECOND / "packed.zip") as archive:
        archive.extractall(workspace.folder / "mini")
    (metrics,) = (workspace.folder / "mini").rglob("metrics.jsonl")
    study = metrics.parents[2]
    answers = metrics.with_name("answers") / "test-1.jsonl.gz"
    arguments = {"plan": ["mini"], "verify": [study], "score": [answers], "compare": [answers, answers]}
    arguments |= {"audit": [metrics], "evidence": [], "tabulate": [study]}
    for command, keys in read_json(SECOND / "json-keys.json").items():
        printed = json.loads(workspace.klrepro(command, *arguments[command], "--json").stdout)
        assert set(keys) - keys_in(printed) == set()


def test_the_config_keys_and_the_targets_are_still_there(workspace):
    config = dict.fromkeys(["study", "base", "arms", "model", "gsm8k", "scratch", "results", "entity", "project"], "a")
    config |= {"seeds": 2, "set": "epochs=2", "ray": "auto", "wandb": True, "share": True, "rehearse": True}
    assert read_request(config).settings == {"epochs": 2, "base": "a", "seeds": 2, "arms": "a", "model.name": "a"}
    rules = workspace.reproduce(flags=["--list-rules"]).output.split()
    assert {"reproduce", "verify", "publish", "problems", "model", "rehearse", "train", "evaluate", "report"} < {*rules}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "settings"),
    [(RELEASED, ""), (SECOND, ""), (THIRD, "lora.rank=2")],
    ids=["8ea7938", "7c6758f", "a707547"],
)
def test_a_run_that_was_killed_in_its_last_step_resumes_and_verifies(workspace, release, settings):
    with tarfile.open(release / "interrupted.tar.xz") as archive:
        archive.extractall(workspace.folder, filter="data")
    record = workspace.record("mini/kl_ppo/seed-1")
    prepared = workspace.folder / "data/prepared/generated-32-4-4"
    prepare_data(record.read_manifest().recipe.data, prepared)
    fingerprint_file(prepared).unlink()  # the archives hold none
    before = record.steps()
    begun = record.read_manifest()
    sizes = "data.train=32 data.dev=4 data.test=4 batch_size=16 micro_batch=8 critic.mini_batch=16"
    outcome = workspace.reproduce("study=mini", "arms=kl_ppo", "model=./tiny", f"set=epochs=2 {sizes} {settings}")
    assert outcome.exit_code == 0, outcome.output
    assert record.history().last(RestartEvent).step == 2
    assert len(before) == 3
    assert len(record.steps()) == 4
    assert record.steps()[:2] == before[:2]
    assert [note["adam_steps"] for note in workspace.notes("update")] == [3, 3, 4, 4]
    assert record.read_manifest().config == begun.config
    assert record.read_manifest().protocol_hash == begun.protocol_hash != protocol_hash()
    assert verify_study(workspace.folder / "results/mini").faults == []
    assert fingerprint_file(prepared).exists()
