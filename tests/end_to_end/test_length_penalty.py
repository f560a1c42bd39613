"""On every path of training, a reward is told the lengths and finish reasons that the record holds."""

import json
from statistics import fmean

import pytest

from klrepro.verl.metrics import RESPONSE_LENGTH, REWARD

pytestmark = [pytest.mark.slow, pytest.mark.extended]

LIMIT = 21  # the tiny model's answers lie on both sides of it
SIZES = (
    "data.train=4 data.dev=2 data.test=32 epochs=1 batch_size=4 micro_batch=4 actor.mini_batch=4 "
    f"rollout.max_response_tokens={LIMIT}"
)
CODE = """
import json, pathlib

def brevity(response_length, finish_reason):
    return -1 if finish_reason == "length" else -response_length / 1000

def noted(data_source, solution_str, ground_truth, extra_info, response_length, finish_reason):
    with pathlib.Path(__file__).with_name("calls.jsonl").open("a") as file:
        file.write(json.dumps([extra_info["split"], solution_str, response_length, finish_reason]) + "\\n")
    return brevity(response_length, finish_reason)
"""
OURS = "reward=own.py:noted"
VERLS = "verl.reward.custom_reward_function.path={folder}/own.py verl.reward.custom_reward_function.name=noted"


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(OURS, id="batches"),
        pytest.param(f"{OURS} verl.actor_rollout_ref.rollout.agent.num_workers=1", id="agent-loops"),
        pytest.param(f"{OURS} rollout.engine=vllm", id="vllm"),
        pytest.param(VERLS, id="reward-workers"),
        pytest.param(f"{VERLS} verl.reward.reward_manager.name=dapo", id="dapos-manager"),
    ],
)
def test_a_reward_is_told_what_the_record_holds(workspace, prepared, settings):
    workspace.copy_prepared(prepared)
    (workspace.folder / "own.py").write_text(CODE)
    settings = settings.format(folder=workspace.folder)
    outcome = workspace.reproduce("study=mini", "arms=grpo", f"set={SIZES} {settings}")
    assert outcome.exit_code == 0, outcome.output
    record = workspace.record("mini/grpo/seed-1")
    calls = [json.loads(line) for line in (workspace.folder / "calls.jsonl").read_text().splitlines()]
    (step,) = record.steps()
    trained = [(length, reason) for split, _, length, reason in calls if split == "train"][-20:]  # a plan's come first
    assert step.metrics[RESPONSE_LENGTH] == pytest.approx(fmean(length for length, _ in trained))
    assert step.metrics[REWARD] == pytest.approx(
        fmean(-1 if reason == "length" else -length / 1000 for length, reason in trained)
    )
    stored = [(each.output, each.finish_reason) for epoch in (0, 1) for each in record.read_answers("test", epoch)]
    assert sorted((output, reason) for split, output, _, reason in calls if split == "test") == sorted(stored)
    assert {reason for *_, length, reason in calls if length == LIMIT} == {"stop", "length"}
    assert {reason for *_, length, reason in calls if length < LIMIT} == {"stop"}
