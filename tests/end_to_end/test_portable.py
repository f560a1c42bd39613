"""The tiny model gives the same bits on every processor. Each machine that runs CI is one more test of that."""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

from klrepro.machine.arithmetic import thread_limits, variables_for
from klrepro.machine.hardware import has_avx2
from klrepro.record.store import RunRecord
from klrepro.tools.run_differences import Trace
from klrepro.util.files import digest_of_file, digest_of_value, read_json
from klrepro.util.paths import REFERENCE_RESULTS
from workspace import PROBES, ROOT, Workspace

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not has_avx2(), reason="portable arithmetic needs AVX2")]

ARMS = ("kl_ppo", "grpo")
SETTINGS = (
    "epochs=1 data.train=16 data.dev=2 data.test=4 batch_size=8 micro_batch=4 actor.mini_batch=4 critic.mini_batch=4 "
    "grpo.samples=3 running.stall_minutes=60 running.start_minutes=60"
)
OTHER_MAKE = "Haswell" if "AuthenticAMD" in Path("/proc/cpuinfo").read_text() else "EPYC"


@pytest.fixture(scope="module")
def space(tmp_path_factory, prepared):
    space = Workspace(tmp_path_factory.mktemp("portable"))
    space.copy_prepared(prepared)
    outcome = space.reproduce("study=mini", f"arms={','.join(ARMS)}", f"set={SETTINGS}", flags=["--until=train"])
    assert outcome.exit_code == 0, outcome.output
    return space


def digests(record, export):
    trace = Trace.of(record)
    assert all(figures["actor/grad_norm"] > 0.1 for figures in trace.figures.values())  # so the weights did move
    return {
        "starting_model": record.read_manifest().model.revision,
        "losses_and_answers": digest_of_value(asdict(trace)),
        "trained_weights": digest_of_file(export / "model.safetensors"),
    }


def committed(arm):
    return read_json(ROOT / "tests/fixtures/portable.json")[arm]


@pytest.mark.parametrize("arm", ARMS)
def test_a_few_steps_give_the_committed_digests(space, arm):
    found = digests(space.record(f"mini/{arm}/seed-1"), space.scratch(f"mini/{arm}/seed-1").export)
    assert found == committed(arm), f"see docs/development.md before you commit {json.dumps(found)}"


def replicate(space, arm, study="results/mini"):
    done = space.klrepro("replicate", str(study), "--arm", arm, "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def test_replicate_trains_a_run_again_and_leaves_the_results_alone(space):
    before = space.modification_times()
    found = replicate(space, "kl_ppo")
    assert found["identical"]
    assert found["cannot_repeat"] is None
    assert found["steps"] == 2
    assert found["answers"] == 12
    run_ids = {
        record.read_manifest().run_id
        for record in (RunRecord(space.folder / found["record"]), space.record("mini/kl_ppo/seed-1"))
    }
    assert len(run_ids) == 2
    assert space.modification_times() == before
    assert space.contacts() == []


@pytest.mark.extended
@pytest.mark.parametrize(
    ("study", "arm"),
    [
        ("mini", "kl_ppo"),
        ("kl_target", "guard_on_reference"),
        ("algorithms", "dapo"),
        ("controls", "random_reward"),
        ("estimators", "k3_in_loss"),
        ("overlap", "overlap_0.8"),
        ("collapse", "no_kl_lr_x4"),
        ("skill", "kl_ppo"),
    ],
)
def test_a_run_of_each_reference_study_replicates(space, study, arm):
    found = replicate(space, arm, REFERENCE_RESULTS / study)
    assert found["identical"]
    assert found["cannot_repeat"] is None


@pytest.mark.extended
@pytest.mark.parametrize("arm", ARMS)
def test_an_emulated_processor_of_the_other_make_gives_them_too(space, arm, monkeypatch):
    monkeypatch.setitem(space.environment, "KLREPRO_TEST_EMULATE", OTHER_MAKE)
    record = RunRecord(space.folder / replicate(space, arm)["record"])
    (scratch,) = record.folder.parents[3].glob(f"scratch/*/*/*/{record.read_manifest().run_id}")
    assert "qemu-x86_64" in (scratch / "verl.log").read_text()  # it warns of the features that it lacks
    assert digests(record, scratch / "export") == committed(arm)


@pytest.mark.extended
@pytest.mark.parametrize(("arithmetic", "is_same"), [("portable", True), ("native", False)])
def test_the_starting_models_first_steps_are_the_same_there_only_if_portable(tmp_path, arithmetic, is_same):
    """All of its training would take hours under emulation."""
    environment = os.environ | variables_for(arithmetic) | thread_limits(2)
    weights = []
    for emulator in ([], ["qemu-x86_64", "-cpu", OTHER_MAKE]):
        command = [*emulator, sys.executable, PROBES / "first_lessons.py", tmp_path]
        subprocess.run(command, env=environment, check=True)
        weights.append(digest_of_file(tmp_path / "model.safetensors"))
    assert (weights[0] == weights[1]) == is_same


@pytest.mark.extended
@pytest.mark.parametrize(("arithmetic", "is_same"), [("portable", True), ("native", False)])
def test_a_wide_models_samples_and_update_are_the_same_there_only_if_portable(tmp_path, arithmetic, is_same):
    environment = os.environ | variables_for(arithmetic) | thread_limits(1)
    command = [sys.executable, PROBES / "wide_update.py", tmp_path]
    here = subprocess.check_output(command, env=environment)
    there = subprocess.check_output(["qemu-x86_64", "-cpu", OTHER_MAKE, *command], env=environment)
    assert (here == there) == is_same
