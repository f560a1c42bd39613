"""The published runs, the rule by which they count for a claim, and the check of their sources."""

import functools
import http.server
import json
import os
import re
import threading
from pathlib import Path

import pytest
import yaml

from klrepro.results.claims.evidence import find_accuracy, find_all
from klrepro.results.claims.protocol import load_protocol
from klrepro.results.claims.published_runs import PUBLISHED_RUNS_FILE, Entry, load_published_runs
from klrepro.tools.audit.entries import check_by_fetching, check_in_folder, differing_facts, draft_entries
from klrepro.util.errors import InputError
from klrepro.verl.logs.facts import Facts, model_name
from logs import ACCURACY, config, step
from workspace import ROOT

BASE = {"model": "Qwen2.5-7B", "scorer": "strict", "algorithm": "PPO", "data": "gsm8k"}
COPIES = {
    "qwen2.5-7b-base-fsdp.log": "run_qwen_7b_grpo.res",
    "qwen2.5-7b-base-megatron.log": "run_qwen_7b_grpo_megatron.res",
    "qwen2.5-7b-instruct-grpo.log": "run_qwen2_5-7b_math.log",
    "qwen2.5-7b-instruct-two-runs.log": "run_qwen2_5-7b_math_megatron.log",
    "qwen2-7b-instruct-gpg.log": "run_logs/qwen2-7b_math.log",
}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("runs", "finding"),
    [
        ([{"start": 0.139}], "unlikely"),
        ([{"start": 0.30}], "consistent"),  # its interval reaches 31%
        ([{"start": 0.139}, {"start": 0.36}], "consistent"),
        ([{"start": 0.36, "end": 0.56}], "consistent"),
        ([{"start": 0.36, "end": 0.9}], "unlikely"),
        ([{"start": 0.139, "end": 0.56}], "unlikely"),
        ([{"end": 0.9, "algorithm": "GRPO"}], "no evidence"),
        ([{"end": 0.9, "data": "math"}], "no evidence"),
        ([{"start": 0.139, "model": "Qwen2.5-7B-Instruct"}], "no evidence"),
        ([{"start": 0.88, "scorer": "lenient"}], "no evidence"),
        ([], "no evidence"),
    ],
)
def test_only_runs_that_measure_what_the_claim_does_count_for_or_against_it(runs, finding):
    named = {str(place): Facts(**BASE | run) for place, run in enumerate(runs)}
    assert find_accuracy("accuracy", named, load_protocol()).finding == finding


def test_the_json_has_the_contracts_keys_and_needs_no_network(workspace):
    evidence = json.loads(workspace.klrepro("evidence", "--json").stdout)
    assert [claim["id"] for claim in evidence["claims"]] == list(load_protocol().claims)
    accuracy = evidence["claims"][0]
    assert accuracy["finding"] == "unlikely"
    assert len(accuracy["entries"]) == 2
    for entry in evidence["entries"]:
        assert {"id", "model", "algorithm", "start", "end", "steps", "source", "licence"} <= set(entry)
        assert entry["differences"]
        assert re.fullmatch("[0-9a-f]{40}", entry["source"]["commit"])
        if entry["read_from"] == "log":
            assert re.fullmatch("[0-9a-f]{64}", entry["source"]["sha256"])
    assert len({entry["id"] for entry in evidence["entries"]}) == len(evidence["entries"])
    assert workspace.contacts() == []


def test_the_text_gives_the_findings_and_needs_no_network(workspace):
    assert "accuracy: UNLIKELY" in workspace.klrepro("evidence").stdout
    assert workspace.contacts() == []


def test_a_folder_without_any_of_the_logs_fails_the_check(workspace):
    done = workspace.klrepro("evidence", "--logs", workspace.folder)
    assert done.returncode == 1
    assert "0 of 13" in done.stdout
    assert workspace.contacts() == []


@pytest.mark.quick
def test_the_readme_gives_the_figures_of_the_runs_that_count():
    entries = load_published_runs().entries
    readme = (ROOT / "README.md").read_text()
    counted = find_all(entries, load_protocol())[0].entries
    for entry in entries:
        if entry.id in counted:
            assert f"{entry.start:.1%}" in readme


@pytest.mark.parametrize(("copy", "path"), COPIES.items())
def test_public_logs_give_their_entries(copy, path):
    known_log = os.environ.get("KLREPRO_TEST_VERL_LOG")
    if not known_log or not Path(known_log).with_name(copy).exists():
        pytest.skip(f"put {path} beside KLREPRO_TEST_VERL_LOG, as {copy}")
    log = Path(known_log).with_name(copy)
    entries = [entry for entry in load_published_runs().entries if entry.source.path == path]
    assert len(entries) == len(yaml.safe_load(draft_entries(log)))
    for entry in entries:
        assert differing_facts(entry, log) == [], entry.id


@pytest.fixture
def published(tmp_path):
    """Five entries: one is right, and each other is wrong in its own way."""
    entries = []
    for number, name in enumerate(["right", "edited log", "edited figure", "edited model", "gone"]):
        path = tmp_path / f"owner/logs/abc/{name}.log"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(config() + step(0, **{ACCURACY: 0.1}) + step(1, critic__kl=number, **{ACCURACY: 0.5}))
        (draft,) = yaml.safe_load(draft_entries(path))
        draft["source"] |= {"repository": "owner/logs", "commit": "abc"}
        edits = {"edited figure": {"end": 0.56}, "edited model": {"model": "another"}}.get(name, {})
        entries.append(Entry.model_validate(draft | {"id": name, "licence": "MIT"} | edits))
    (tmp_path / "owner/logs/abc/gone.log").unlink()
    edited = tmp_path / "owner/logs/abc/edited log.log"
    edited.write_text(edited.read_text() + "\n")
    return entries


def assert_each_is_judged_alone(checks):
    assert [check.status for check in checks] == ["confirmed", "differs", "differs", "differs", "unreachable"]
    details = ["match", "SHA-256", "end is 0.5 in the log, and 0.56", "model is Qwen2.5-7B", "abc/gone.log"]
    for detail, check in zip(details, checks, strict=True):
        assert detail in check.detail


@pytest.mark.quick
def test_entries_are_checked_against_a_folder(tmp_path, published):
    (tmp_path / "owner/logs/abc/right.log").rename(tmp_path / "renamed.txt")
    assert_each_is_judged_alone(check_in_folder(published, tmp_path))


def test_entries_are_checked_against_a_server(tmp_path, published, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        checks = check_by_fetching(published, f"http://127.0.0.1:{server.server_port}")
        server.shutdown()
    assert_each_is_judged_alone(checks)


@pytest.mark.quick
@pytest.mark.parametrize("path", ["Qwen/Qwen2.5-7B", "/a/Qwen2.5-7B/", "hub/models--Qwen--Qwen2.5-7B/snapshots/f28"])
def test_a_model_is_named_wherever_it_lay(path):
    assert model_name(path) == "Qwen2.5-7B"


@pytest.mark.quick
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("start: 0.138741", "start: 13.87", "entries.0.start"),
        ("start: 0.793025", "start: 0.393025", "in its curve it is 0.793"),
        ("id: qwen2.5-7b-start-megatron", "id: qwen2.5-7b-start-fsdp", "2 entries have the id"),
        ("score: 0.854", "score: 85.4", "are fractions"),
    ],
)
def test_a_slip_in_the_published_runs_is_refused(tmp_path, monkeypatch, old, new, message):
    (tmp_path / "published.yaml").write_text(PUBLISHED_RUNS_FILE.read_text().replace(old, new, 1))
    monkeypatch.setattr("klrepro.results.claims.published_runs.PUBLISHED_RUNS_FILE", tmp_path / "published.yaml")
    with pytest.raises(InputError, match=message):
        load_published_runs()
