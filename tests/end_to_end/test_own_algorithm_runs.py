"""Training with a user's own advantage and loss."""

import json
import shutil

import pytest

from klrepro.record.events import RestartEvent
from klrepro.results.verify.study import verify_study
from workspace import ROOT, SMALL, Workspace

pytestmark = pytest.mark.slow

SETTINGS = f"set={SMALL} running.samples=0 running.baseline_shots=0"
# The plan's batch has answers of up to 7 tokens, so only training meets the NaN.
LATE_NAN = """
def loss(log_prob, tau):
    return log_prob * (float("nan") if log_prob.shape[1] > 7 and torch.distributed.get_rank() == 1 else 1)
"""


@pytest.fixture
def author(tmp_path, prepared):
    shutil.copytree(ROOT / "tests/fixtures/own-algorithm", tmp_path / "author")
    space = Workspace(tmp_path / "author")
    space.copy_prepared(prepared)
    return space


def train(space, settings=""):
    return space.reproduce("study=study.yaml", "arms=rank", "seeds=1", f"{SETTINGS} {settings}")


def test_it_trains_with_the_functions_and_verifies_until_its_copy_changes(author):
    with (author.folder / "rank.py").open("a") as file:
        file.write("\ndef told(log_prob, old_log_prob, advantages, tau):\n")
        file.write("    return loss(log_prob, old_log_prob, advantages, tau), {'tau': tau}\n")
    outcome = train(author, "loss=rank.py:told parameters.tau=0.25")
    assert outcome.exit_code == 0, outcome.output
    record = author.record("study/rank/seed-1")
    for step in record.steps():
        assert step.metrics["loss/tau"] == 0.25
        assert step.metrics["critic/advantages/max"] in (0.25, 0.5, 0.75, 1)  # wins among four others
        assert step.metrics["actor/grad_norm"] > 0
    results = author.folder / "results/study"
    assert (results / "figures/loss-metric-1.png").exists()
    assert verify_study(results).faults == []
    (record.code_folder("loss") / "rank.py").write_text("")
    assert "rank.py" in verify_study(results).faults[0]


@pytest.mark.extended
def test_its_archive_replicates_without_the_original(author, tmp_path, prepared):
    assert train(author).exit_code == 0
    assert author.klrepro("pack", "results/study", "--out", tmp_path / "packed").returncode == 0
    shutil.rmtree(author.folder)
    reviewer = Workspace(tmp_path / "reviewer")
    reviewer.copy_prepared(prepared)
    assert reviewer.klrepro("replicate", tmp_path / "packed").returncode == 2
    done = reviewer.klrepro("replicate", tmp_path / "packed", "--trust", "--json")
    assert json.loads(done.stdout)["identical"], done.stderr


@pytest.mark.extended
def test_a_nan_on_one_rank_ends_the_run_with_the_functions_name(author):
    with (author.folder / "rank.py").open("a") as file:
        file.write(LATE_NAN)
    outcome = train(author, "hardware.ranks=2 hardware.host_memory_gb=1 micro_batch=4")
    assert outcome.exit_code != 0
    assert "rank.py:loss returned NaN" in outcome.output
    assert author.record("study/rank/seed-1").history().of(RestartEvent) == []
    assert outcome.survivors() == []
