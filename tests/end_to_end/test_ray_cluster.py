"""`mini` on a Ray cluster of two nodes, both on loopback."""

import contextlib
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from klrepro.results.verify.study import verify_study
from klrepro.verl.launch import launch_folder
from klrepro.verl.local_ray import isolation_environment
from workspace import ROOT, SMALL, Workspace

pytestmark = pytest.mark.cluster

HEAD = "127.0.0.2:6379"


@pytest.fixture
def space(tmp_path):
    (tmp_path / "a folder with spaces").mkdir()
    return Workspace(tmp_path / "a folder with spaces")


@pytest.fixture
def address(space, only_loopback):
    """Started with the settings that keep a private Ray from contacting anybody."""
    with launch_folder({}) as folder, contextlib.ExitStack() as nodes:
        (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
        (folder / "token").write_text(secrets.token_hex(32))
        space.environment |= isolation_environment(folder) | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
        del space.environment["DIST_INIT_METHOD"]  # ranks meet over TCP, as on a real cluster
        head = ["--head", "--include-dashboard=false", f"--temp-dir={folder / 'ray'}"]
        for number, options in enumerate((head, [f"--address={HEAD}"])):
            nodes.enter_context(node(number, options, folder, space.environment))
        yield HEAD


@contextlib.contextmanager
def node(number, options, folder, environment):
    own = {"HOME": str(folder), "CUDA_VISIBLE_DEVICES": "-1", "KLREPRO_TEST_NODE": str(number)}
    command = [Path(sys.executable).with_name("ray"), "start", "--block", "--disable-usage-stats", *options]
    command += [
        f"--node-ip-address=127.0.0.{2 + number}",
        "--num-gpus=1",
        "--num-cpus=8",
        "--object-store-memory=500000000",
    ]
    command += ["--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"]
    log = folder / f"node-{number}.log"
    with log.open("w") as output:
        process = psutil.Popen(
            command, env=environment | own | {"PYTHONUNBUFFERED": "1"}, stdout=output, stderr=subprocess.STDOUT
        )
    try:
        deadline = time.monotonic() + 300
        while "Ray runtime started" not in log.read_text():
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in [*process.children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
        process.wait()


def test_a_run_spans_two_nodes_and_resumes_on_them(space, address):
    settings = f"set=epochs=2 {SMALL} hardware.host_memory_gb=1 hardware.ranks=2 hardware.nodes=2"
    space.plan_faults(["SIGKILL in a step", 3])
    config = ("study=mini", "arms=kl_ppo", f"ray={address}")
    refused = space.reproduce(*config, f"{settings} hardware.ranks=4 micro_batch=4")
    assert refused.exit_code == 2, refused.output
    assert "--num-gpus=2" in refused.output, refused.output
    killed = space.reproduce(*config, settings)
    assert space.faults() == [], killed.output
    outcome = space.reproduce(*config, settings)
    assert outcome.exit_code == 0, outcome.output
    assert "checkpoint of step 2" in outcome.output
    assert {(note["node"], note["ranks"]) for note in space.notes("update")} == {("0", 2), ("1", 2)}
    steps = space.record("mini/kl_ppo/seed-1").steps()
    assert [step.number for step in steps] == [1, 2, 3, 4]
    assert max(step.metrics["training/rollout_probs_diff_max"] for step in steps) < 1e-3
    assert verify_study(space.folder / "results/mini").faults == []
    assert space.contacts() == []


def test_a_users_own_algorithm_reaches_both_nodes(space, address, prepared):
    shutil.copytree(ROOT / "tests/fixtures/own-algorithm", space.folder, dirs_exist_ok=True)
    space.copy_prepared(prepared)
    settings = f"set={SMALL} micro_batch=4 hardware.host_memory_gb=1 hardware.ranks=2 hardware.nodes=2"
    outcome = space.reproduce("study=study.yaml", "arms=rank", "seeds=1", f"ray={address}", settings)
    assert outcome.exit_code == 0, outcome.output
    assert {note["node"] for note in space.notes("update")} == {"0", "1"}
    steps = space.record("study/rank/seed-1").steps()
    assert steps[0].metrics["critic/advantages/max"] in (0.25, 0.5, 0.75, 1)  # wins among four others
    assert "actor/pg_clipfrac" not in steps[0].metrics  # which verl's own loss would log
    assert space.contacts() == []
