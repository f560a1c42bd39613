import json
import socket
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from klrepro.tools.doctor import command
from klrepro.tools.doctor.command import scrub
from klrepro.tools.doctor.stages import STAGES
from klrepro.util.paths import PACKAGE
from workspace import HOST, USER


def doctor(workspace):
    """Runs the command, and checks what must hold however it ends."""
    outcome = workspace.watch([workspace.python, "-m", "klrepro", "doctor"])
    text = (workspace.folder / "klrepro-doctor.json").read_text()
    for private in (HOST, USER, str(workspace.folder), sys.prefix, str(PACKAGE)):
        assert private not in text
    assert outcome.survivors() == []
    assert workspace.contacts() == []
    assert "Traceback" not in outcome.output
    return outcome, json.loads(text)


def statuses(report):
    return [stage["status"] for stage in report["stages"]]


@pytest.mark.slow
@pytest.mark.extended
def test_every_stage_passes_on_the_cpu_and_only_its_report_is_left(workspace):
    del workspace.environment["VERL_USE_EXTERNAL_MODULES"]
    outcome, report = doctor(workspace)
    assert [stage["name"] for stage in report["stages"]] == [stage.name for stage in STAGES]
    assert statuses(report) == ["passed"] * len(STAGES)
    assert outcome.exit_code == 0
    assert report["ok"] is True
    assert report["device"] == "cpu"
    assert sorted(path.name for path in workspace.folder.iterdir()) == ["klrepro-doctor.json", "terminal.txt"]


@pytest.mark.slow
@pytest.mark.extended
def test_weights_that_do_not_reach_the_rollouts_fail_the_step(workspace):
    workspace.withhold_weights({1: "starting"})
    outcome, report = doctor(workspace)
    assert statuses(report) == ["passed"] * 3 + ["failed"] + ["not reached"] * 4
    assert outcome.exit_code == 1
    assert "the trained weights" in outcome.output


def test_it_stops_at_a_broken_package_and_names_it_with_a_fix(workspace):
    (workspace.folder / "broken").mkdir()
    fault = f"{workspace.folder}/flash_attn_2_cuda.so: undefined symbol: c10::ValueError"
    (workspace.folder / "broken/flash_attn.py").write_text(f"raise ImportError({fault!r})")
    workspace.environment["PYTHONPATH"] += f":{workspace.folder / 'broken'}"
    outcome, report = doctor(workspace)
    assert statuses(report) == ["failed"] + ["not reached"] * 7
    assert outcome.exit_code == 1
    assert report["ok"] is False
    for text in (outcome.output, report["stages"][0]["detail"]):
        assert "flash_attn cannot be imported" in text
        assert "undefined symbol" in text
        assert "flash-attn.txt" in text


def test_a_stage_that_hangs_is_ended_at_its_limit(monkeypatch):
    monkeypatch.setattr(command, "STAGES", [replace(STAGES[0], minutes=0), STAGES[1]])
    diagnosis = command.diagnose(lambda line: None)
    assert [stage.status for stage in diagnosis.stages] == ["failed", "not reached"]
    assert "within 0 minutes" in str(diagnosis)
    assert STAGES[0].fix in str(diagnosis)


def test_a_report_that_cannot_be_written_is_refused_before_any_stage(workspace):
    done = workspace.klrepro("doctor", "--out", ".")
    assert done.returncode == 2
    assert "--out" in done.stderr
    assert "This machine" not in done.stderr


@pytest.mark.parametrize(
    ("text", "scrubbed"),
    [
        (f'File "{sys.prefix}/lib/python3.12/site-packages/verl/a.py", line 3', 'File "verl/a.py", line 3'),
        (f'File "{PACKAGE}/plan/fit.py"', 'File "klrepro/plan/fit.py"'),
        ("No such file: '/mnt/Our Lab/a model/config.json'", "No such file: '<path>'"),
        (f"{Path.home()}/.cache/x and ~/y, --dir=/scratch/u1/z.", "<path> and <path>, --dir=<path>"),
        ("tcp://node7.example.org:29500 from 192.0.2.7 and 127.0.0.1", "tcp://<path> from <address> and 127.0.0.1"),
        (
            "gpu-17:812:812 [0] NCCL INFO on gpu-17.example.org by someone",
            "<host>:812:812 [0] NCCL INFO on <host> by <user>",
        ),
    ],
)
def test_paths_and_names_are_taken_out(monkeypatch, text, scrubbed):
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu-17.example.org")
    monkeypatch.setenv("LOGNAME", "someone")
    assert scrub(text) == scrubbed


def test_what_is_the_same_on_every_machine_is_kept():
    text = "actor/grad_norm is nan at step 1/2 in torch 2.11.0; /dev/shm is full"
    assert scrub(text) == text
