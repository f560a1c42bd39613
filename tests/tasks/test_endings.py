"""A reward may name the answer's length and finish reason."""

import asyncio
from dataclasses import replace
from pathlib import Path

import pytest

from klrepro.run.plan.runs import make_plan
from klrepro.spec.reward_terms import parse_reward
from klrepro.tasks.graders.base import Ending, Sample
from klrepro.tasks.problems import Problem
from klrepro.tasks.rewards import total_reward
from klrepro.util.errors import InputError
from klrepro.util.paths import Folders
from klrepro.verl.scripts.exporting import export_arm

BREVITY = """
def brevity(response_length, finish_reason):
    return -1 if finish_reason == "length" else -response_length / 1000
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def paid(code, reward, ending, **info):
    file = Path("r.py").resolve()  # a file is run once for each path
    file.write_text(code)
    reward = reward.replace("r.py", str(file))
    return asyncio.run(total_reward(parse_reward(reward), Sample("#### 7", "7", info=info, ending=ending)))


@pytest.mark.quick
@pytest.mark.parametrize(("ending", "total"), [(Ending(250, "stop"), 0.75), (Ending(250, "length"), 0)])
def test_a_length_penalty_is_two_lines(ending, total):
    assert paid(BREVITY, "strict + r.py:brevity", ending) == total


@pytest.mark.quick
def test_a_reward_can_pass_its_kwargs_on_to_one_that_knows_no_ending():
    code = (
        "def inner(output, reply, gold, prompt, solution_str, ground_truth, data_source, extra_info): return 1\n"
        "def f(response_length, **others): return response_length + inner(**others)"
    )
    assert paid(code, "r.py:f", Ending(5, "stop")) == 6


@pytest.mark.quick
def test_a_column_of_the_same_name_stays_in_extra_info():
    code = "def f(response_length, extra_info): return extra_info['response_length'] - response_length"
    assert paid(code, "r.py:f", Ending(5, "stop"), response_length=100) == 95


@pytest.mark.quick
def test_plan_tries_two_answers_of_one_length_and_one_that_is_cut_off(capsys):
    Path("r.py").write_text("def f(response_length, finish_reason): return print(response_length, finish_reason) or 0")
    make_plan("mini", {"reward": "strict + r.py:f", "rollout.max_response_tokens": 20})
    assert capsys.readouterr().err.splitlines() == ["4 stop", "4 stop", "20 length"]


@pytest.mark.quick
def test_a_grader_cannot_name_what_stored_answers_lack():
    Path("r.py").write_text(BREVITY)
    with pytest.raises(InputError, match="takes 'response_length'"):
        make_plan("mini", {"data.grader": "r.py:brevity"})


@pytest.mark.parametrize(
    ("code", "reward_kwargs", "result"),
    [
        ("def f(response_length, finish_reason, **_): return response_length, finish_reason", {}, (5, "stop")),
        ("def f(response_length, extra_info, **_): return extra_info['response_length'] - response_length", {}, 95),
        ("def f(response_length, **_): return response_length", {"response_length": 512}, 512),
        ("def f(data_source, solution_str, ground_truth, extra_info, **others): return others", {}, {}),
    ],
)
def test_a_function_for_verls_workers_keeps_its_columns_and_its_settings(monkeypatch, code, reward_kwargs, result):
    from klrepro.verl.runtime import rewarder

    problem = replace(Problem.asking("a", "3+4?", "7", ""), info={"response_length": 100})
    monkeypatch.setattr(rewarder, "_problems", lambda folder: {"a": problem})
    Path("r.py").write_text(code)
    ours = {"folder": ".", "path": str(Path("r.py").resolve()), "name": "f"}
    info = {"id": "a", "response_length": 5, "finish_reason": "stop"}
    verls = {"data_source": "train", "solution_str": "7", "ground_truth": "7", "extra_info": info}
    assert asyncio.run(rewarder.verls_reward(ours, **verls, **reward_kwargs)) == result


@pytest.mark.parametrize(
    ("tokens", "reason"), [([5, 0], "stop"), ([5, 5, 0], "stop"), ([5, 5, 5], "length"), ([0], "stop")]
)
def test_only_an_answer_without_its_stop_token_is_cut_off(tokens, reason):
    from klrepro.verl.runtime.agent_loop import ending_of

    assert ending_of(tokens, stop_ids=[0], max_tokens=3) == (len(tokens), reason)


FOR_VERL = {"verl.reward.custom_reward_function.path": "r.py", "verl.reward.custom_reward_function.name": "brevity"}


def test_a_reward_manager_that_gives_no_ending_is_refused():
    Path("r.py").write_text(BREVITY)
    with pytest.raises(InputError, match=r"response_length.*remote"):
        make_plan("mini", FOR_VERL | {"verl.reward.reward_manager.name": "remote"})


@pytest.mark.parametrize("settings", [{"reward": "strict + r.py:brevity"}, FOR_VERL])
def test_export_refuses_a_reward_that_plain_verl_could_not_call(settings):
    Path("r.py").write_text(BREVITY)
    with pytest.raises(InputError, match=r"response_length.*plain verl"):
        export_arm(make_plan("mini", settings | {"arms": "grpo"}).runs, Path("out"), Folders())
    assert not Path("out").exists()
