import json
import re

import pytest

from klrepro.record.golds import GOLDS_FILE, describe_golds
from klrepro.spec.load import load_recipe, load_study
from klrepro.tasks.prepare import load_splits

pytestmark = pytest.mark.quick


def numbers_in(problem):
    return [int(number) for number in re.findall(r"\d+", problem.question)]


@pytest.mark.parametrize(("task", "length"), [("smallest", 6), ("smallest_hard", 10)])
def test_each_set_of_numbers_is_asked_once_and_its_gold_is_the_smallest(task, length):
    splits = load_splits(task)
    problems = [problem for split in splits.values() for problem in split]
    sets = {frozenset(numbers_in(problem)) for problem in problems}
    assert len(sets) == len(problems)
    assert {len(numbers) for numbers in sets} == {length}
    assert [problem.gold for problem in problems] == [str(sorted(numbers_in(problem))[0]) for problem in problems]
    assert json.loads(GOLDS_FILE.read_text())[task] == describe_golds(splits)


def test_the_hard_split_goes_with_the_packaged_task_and_not_with_a_file_of_its_name(tmp_path):
    study = load_study("skill", {})
    assert load_recipe(study, "grpo", {}).transfer_task == "smallest_hard"
    source = tmp_path / "smallest.jsonl"
    source.write_text('{"question": "1 + 1?", "answer": 2}\n')
    assert load_recipe(study, "grpo", {"data.source": str(source)}).transfer_task is None


def test_an_arm_of_ones_own_can_join_the_study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").write_text("algorithm: rloo\nactor: {lr: 0.001}\n")
    recipe = load_recipe(load_study("skill", {"arms": "mine"}), "mine", {})
    assert recipe.actor.lr == 0.001
    assert recipe.data.name == "smallest"
