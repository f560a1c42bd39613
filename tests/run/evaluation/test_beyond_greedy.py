"""Sampled evaluation, several prompts, and SVAMP."""

import json
import os
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest

from klrepro.models.prepare import PreparedModel
from klrepro.models.tokenizer import load_tokenizer
from klrepro.record.answers import Answer
from klrepro.results.sampled import SampledScores
from klrepro.results.verify.study import verify_study
from klrepro.run.evaluation.answering import Evaluation, answer_problems
from klrepro.run.evaluation.command import EvaluateOptions, describe_evaluation, evaluate_model
from klrepro.tasks.generated import generate_splits
from klrepro.util.errors import InputError
from klrepro.util.files import read_json


@pytest.fixture
def svamp_folder():
    if not os.environ.get("KLREPRO_TEST_SVAMP"):
        pytest.skip("set KLREPRO_TEST_SVAMP to a folder with SVAMP.json of github.com/arkilpatel/SVAMP")
    return Path(os.environ["KLREPRO_TEST_SVAMP"]).resolve()


def test_pass_at_k_and_the_vote_by_both_scores():
    outputs = {"a": ["#### 7", "#### 8", "#### 8", "It is 7."], "b": ["#### 7", "#### 7", "#### 1", ""]}
    answers = [Answer(id, "7", outputs[id][sample], "stop") for sample, id in product(range(4), outputs)]
    result = SampledScores.of(answers).figures(0.95)
    assert result["pass_at"] == pytest.approx({"1": 3 / 8, "2": (1 / 2 + 5 / 6) / 2, "3": 7 / 8, "4": 1})
    assert result["n"] == 2
    assert result["majority_vote"] == 0.5
    assert result["lenient_majority_vote"] == 0.75


def test_samples_differ_and_more_of_them_continue_the_file(tmp_path, model_folder):
    problems = generate_splits()["test"][:2]
    three = Evaluation(PreparedModel(model_folder, "1"), problems, [], 6, [], None, samples=3, temperature=1)
    whole = answer_problems(three, tmp_path / "whole.jsonl", print)
    assert len({answer.output for answer in whole}) == 6
    answer_problems(replace(three, samples=2), tmp_path / "parts.jsonl", print)
    assert answer_problems(three, tmp_path / "parts.jsonl", print) == whole
    with pytest.raises(InputError, match="another temperature"):
        answer_problems(replace(three, temperature=0.5), tmp_path / "parts.jsonl", print)


def test_each_prompt_is_asked_and_paired_with_the_first(tmp_path, model_folder, monkeypatch):
    def right_only_when_boxed(engine, prompts):
        return [tokenizer.encode("\\boxed{5}" if "boxed" in tokenizer.decode(prompt) else "no") for prompt in prompts]

    tokenizer = load_tokenizer(model_folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("klrepro.models.engines.TransformersEngine.generate", right_only_when_boxed)
    Path("own.csv").write_text("q,a\nOne?,1\nTwo?,5\nThree?,5\n")
    columns = {"question_column": "q", "answer_column": "a"}
    options = EvaluateOptions(str(model_folder), data="own.csv", prompts=["all"], shots=1, max_tokens=20, **columns)
    result = evaluate_model(options)
    assert [row["shots"] for row in result["prompts"]] == [0, 0, 1]
    assert [row["change"]["lenient"]["difference"] for row in result["prompts"]] == [0, 1, 0]
    assert result["prompt_spread"] == {"strict": 0, "lenient": 1}
    assert "the lenient score by 100.0 points" in describe_evaluation(json.loads(json.dumps(result)))


@pytest.mark.slow
def test_a_study_on_gsm8k_stores_and_verifies_samples_and_svamp(workspace, model_folder, gsm8k_folder, svamp_folder):
    settings = "set=data.train=16 data.dev=2 data.test=3 rollout.max_response_tokens=4 data.max_prompt_tokens=999"
    settings += " running.samples=2 running.transfer=true running.baseline_shots=0"
    folders = (f"model={model_folder}", f"gsm8k={gsm8k_folder}", f"svamp={svamp_folder}")
    outcome = workspace.reproduce("study=start", settings, *folders)
    assert outcome.exit_code == 0, outcome.output
    summary = workspace.summary("start")
    folder = workspace.folder / "results/start"
    assert [(row["n"], row["samples"]) for row in summary["sampled"] + summary["transfer"]] == [(3, 2), (3, 1)]
    assert "## Transfer" in (folder / "report.md").read_text()
    assert verify_study(folder).faults == []
    assert workspace.contacts() == []
    note = folder / "evaluations/start-sampled.json"
    note.write_text(json.dumps(read_json(note) | {"samples": 3}))
    assert "gsm8k-test-0000 is missing" in verify_study(folder).faults[0]
