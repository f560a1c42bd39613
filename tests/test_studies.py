"""Whole studies, through real verl."""

import pytest

from klrepro.recipe.plan import make_plan
from klrepro.record.store import METRICS, RunRecord

pytestmark = pytest.mark.slow


def test_every_arm_of_the_default_study_learns(workspace):
    outcome = workspace.reproduce()
    assert outcome.exit_code == 0, outcome.output
    runs = workspace.summary("mini")["runs"]
    assert [(run["arm"], run["status"]) for run in runs] == [(arm, "complete") for arm in ("kl_ppo", "no_kl", "grpo")]
    for run in runs:
        assert run["epochs"][-1]["strict"] - run["epochs"][0]["strict"] >= 0.15, run
        assert run["epochs"][0] == runs[0]["epochs"][0]

    steps = {
        run["arm"]: RunRecord(workspace.folder / f"results/mini/{run['arm']}/seed-1").read_lines(METRICS)
        for run in runs
    }
    assert all(lines[-1]["actor/reward_kl_penalty"] > 0 for lines in steps.values())
    assert {line["actor/reward_kl_penalty_coeff"] for line in steps["no_kl"] + steps["grpo"]} == {0}
    assert all(line["actor/kl_coef"] == pytest.approx(0.001) for line in steps["grpo"])
    # One seed gives the two PPO arms the same first problems, rollouts and critic.
    for metric in ("global_seqlen/mean", "critic/score/mean", "critic/values/mean"):
        assert steps["kl_ppo"][0][metric] == pytest.approx(steps["no_kl"][0][metric], abs=1e-5)
    assert (workspace.contacts(), outcome.survivors()) == ([], [])


def test_a_pretrained_model_trains_on_gsm8k(workspace, gsm8k_folder):
    from klrepro.data.models import prepare_model

    model = make_plan("pilot").recipe.model
    prepare_model(model, print)
    workspace.environment["HF_HUB_OFFLINE"] = "1"
    sizes = "data.train=2 data.dev=1 data.test=2 batch_size=2 actor.mini_batch=2 critic.mini_batch=2"
    settings = f"set=epochs=1 rollout.max_response_tokens=16 {sizes}"
    outcome = workspace.reproduce("study=pilot", "arms=kl_ppo", f"gsm8k={gsm8k_folder}", settings)
    assert outcome.exit_code == 0, outcome.output
    record = RunRecord(workspace.folder / "results/pilot/kl_ppo/seed-1")
    answers = [(answer.id, answer.gold, answer.finish_reason) for answer in record.read_answers("test", 1)]
    assert answers == [("gsm8k-test-0000", "18", "length"), ("gsm8k-test-0001", "3", "length")]
    assert record.read_manifest().model.revision == model.revision
    assert record.read_lines(METRICS)[0]["training/rollout_probs_diff_max"] < 1e-3
