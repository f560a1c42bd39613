"""Real runs that end badly, and a second try on two ranks, beside somebody else's Ray."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from klrepro.record.store import METRICS, RunRecord
from klrepro.train.local_ray import isolation_environment
from workspace import Workspace

pytestmark = pytest.mark.slow

SETTINGS = "data.train=32 data.dev=4 data.test=4 batch_size=16 micro_batch=8 critic.mini_batch=16"
OTHER_RAY = """
import pathlib, sys, ray
from klrepro.train.local_ray import start_local_ray
start_local_ray(pathlib.Path(sys.argv[1]), 0, {"env_vars": {}})
print("address", ray.get_runtime_context().gcs_address, flush=True)
sys.stdin.readline()
print("answer", ray.get(ray.remote(lambda: 42).remote()), "jobs", len(ray._private.state.jobs()))
"""


@pytest.fixture(scope="module")
def story(tmp_path_factory, model_folder):
    space = Workspace(tmp_path_factory.mktemp("faults"))
    config = ("study=mini", "arms=kl_ppo", f"model={model_folder}")
    story = SimpleNamespace(space=space, record=RunRecord(space.folder / "results/mini/kl_ppo/seed-1"))
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        environment = space.environment | isolation_environment(Path(folder))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", OTHER_RAY, folder], env=environment, **pipes) as other:
            space.environment["RAY_ADDRESS"] = next(line.split()[1] for line in other.stdout if "address" in line)

            space.environment["KLREPRO_TEST_ABORT_AFTER_STEP"] = "1"
            story.aborted = space.reproduce(*config, f"set={SETTINGS}")
            story.updates = space.notes("update")
            del space.environment["KLREPRO_TEST_ABORT_AFTER_STEP"]

            story.interrupted = space.reproduce(*config, f"set={SETTINGS} epochs=500", interrupt_at="step    1/")
            two_ranks = "epochs=1 first_seed=2 hardware.ranks=2 verl.trainer.save_freq=2"
            story.two_ranks = space.reproduce(*config, f"set={SETTINGS} {two_ranks}")
            story.other_ray = other.communicate(os.linesep)[0]
    return story


def test_a_failed_rollout_fails_the_run_before_any_update_on_its_batch(story):
    cause, log = story.aborted.output.splitlines()[-2:]
    assert story.aborted.exit_code == 1
    assert "Rollouts failed for 1 of 16 prompts at step 2" in cause
    assert "generation was aborted" in (story.space.folder / log.removeprefix("The log is ")).read_text()
    assert "Traceback" not in story.aborted.output
    assert sorted(story.updates) == ["language_model", "value_model"]  # step 1's


def test_a_dead_worker_fails_the_run_and_does_not_hang_it(workspace, model_folder):
    workspace.environment["KLREPRO_TEST_DEAD_WORKER"] = "1"
    outcome = workspace.reproduce("study=mini", "arms=grpo", f"model={model_folder}", f"set={SETTINGS}")
    assert (outcome.exit_code, outcome.survivors()) == (1, [])
    assert "A rollout worker died" in outcome.output.splitlines()[-2]


def test_a_second_try_keeps_the_first_tries_record(story):
    kept = RunRecord(story.space.folder / "scratch/mini/kl_ppo/seed-1/attempt-1")
    assert [line["step"] for line in kept.read_lines(METRICS)] == [1]


def test_ctrl_c_leaves_the_run_unfinished(story):
    assert story.interrupted.exit_code != 0
    assert "Interrupted." in story.interrupted.output
    assert "Traceback" not in story.interrupted.output
    assert story.record.read_manifest().status == "unfinished"


def test_two_ranks_train_and_save(story):
    assert story.two_ranks.exit_code == 0, story.two_ranks.output
    assert [run["status"] for run in story.space.summary("mini")["runs"]] == ["unfinished", "complete"]
    assert len(list(story.space.folder.glob("scratch/mini/kl_ppo/seed-2/checkpoints/*/*/model_*"))) == 4
    assert story.two_ranks.listening_on <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def test_the_seed_sets_the_critics_head(story):
    seed_1, seed_1_again, seed_2, seed_2_other_rank = story.space.notes("critic_head")
    assert seed_1 == seed_1_again != seed_2 == seed_2_other_rank


def test_however_a_run_ends_our_processes_are_gone_and_the_other_ray_is_untouched(story):
    for outcome in (story.aborted, story.interrupted, story.two_ranks):
        assert len(outcome.processes) > 10
        assert outcome.survivors() == []
    assert "answer 42 jobs 1" in story.other_ray
    assert story.space.contacts() == []
