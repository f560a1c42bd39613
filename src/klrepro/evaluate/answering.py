"""Has a model answer problems, a batch at a time, into a file from which an interrupted call continues."""

import json
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from klrepro.evaluate.prompts import NEXT_QUESTION, prompt_tokens
from klrepro.generation.engines import TransformersEngine, VllmEngine, set_vllm_environment
from klrepro.machine.hardware import Gpu
from klrepro.models.prepare import PreparedModel
from klrepro.models.tokenizer import load_tokenizer, stop_token_ids
from klrepro.recipe.load import differing_keys
from klrepro.record.answers import Answer, answers_in
from klrepro.record.documents import parse_lines
from klrepro.tasks.problems import Problem
from klrepro.util.digests import digest_of_value
from klrepro.util.errors import InputError
from klrepro.util.files import append_lines, read_json, write_json
from klrepro.util.locks import locked
from klrepro.util.terminal import duration

_SECONDS_BETWEEN_REPORTS = 10


class TooLongError(InputError):
    """For the model's context."""


def context_length(model: PreparedModel) -> int:
    return read_json(model.folder / "config.json").get("max_position_embeddings") or sys.maxsize


@dataclass(frozen=True)
class Evaluation:
    model: PreparedModel
    problems: Sequence[Problem]
    examples: Sequence[Problem]
    max_tokens: int
    stop_tokens: Sequence[str]
    gpu: Gpu | None
    vllm_on_cpu: bool = False
    dtype: str | None = None
    """For vLLM. By default it is the model's own on a GPU, and float32 on the CPU."""

    @property
    def engine(self) -> str:
        return VllmEngine.name if self.gpu or self.vllm_on_cpu else TransformersEngine.name

    @property
    def settings(self) -> dict[str, Any]:
        """All that decides an answer. More problems may be asked later."""
        return {
            "model": self.model.revision,
            "first_problem": self.problems[0].id,
            "examples": [example.id for example in self.examples],
            "max_tokens": self.max_tokens,
            "stop_tokens": digest_of_value(list(self.stop_tokens))[:8],
            "engine": self.engine,
        }


def answer_problems(evaluation: Evaluation, path: Path, report: Callable[[str], None]) -> list[Answer]:
    with locked(path.with_name(f".{path.name}.lock"), 0, f"Another command is writing {path}."):
        answers = {answer.id: answer for answer in _continue(path, evaluation.settings)}
        left = [problem for problem in evaluation.problems if problem.id not in answers]
        if left:
            answers |= {answer.id: answer for answer in _generate(evaluation, left, path, report)}
    return [answers[problem.id] for problem in evaluation.problems]


def _continue(path: Path, settings: dict[str, Any]) -> list[Answer]:
    note = path.with_name(f"{path.name}.settings.json")
    if not path.exists():
        write_json(note, settings)
        return []
    if not note.exists():
        raise InputError(f"{path} exists, and is not an evaluation that can be continued. Name another with --out.")
    if changed := differing_keys(read_json(note), settings):
        raise InputError(f"{path} was begun with another {' and '.join(changed)}. Name another file with --out.")
    return answers_in(path, parse_lines(path, path.read_bytes().split(b"\n")[:-1]))


def _generate(evaluation: Evaluation, left: list[Problem], path: Path, report: Callable[[str], None]) -> list[Answer]:
    folder, limit = evaluation.model.folder, evaluation.max_tokens
    gpu, with_vllm = evaluation.gpu.index if evaluation.gpu else None, evaluation.engine == VllmEngine.name
    if with_vllm:
        set_vllm_environment(gpu)  # before transformers is imported
    tokenizer = load_tokenizer(folder, needs_chat_template=False)
    stop_ids = stop_token_ids(folder, tokenizer, evaluation.stop_tokens)
    prompts = {problem.id: prompt_tokens(tokenizer, problem, evaluation.examples) for problem in left}
    longest, context = max(map(len, prompts.values())), context_length(evaluation.model)
    if longest + limit > context:
        raise TooLongError(
            f"A prompt of {longest:,} tokens and an answer of {limit:,} exceed the model's {context:,}. "
            "Lower --shots or --max-tokens."
        )
    report(f"{len(left):,} of {len(evaluation.problems):,} problems to answer, with {evaluation.engine}.")
    engine = (
        VllmEngine(folder, limit, stop_ids, longest, gpu, evaluation.dtype)
        if with_vllm
        else TransformersEngine(folder, limit, stop_ids)
    )

    left = sorted(left, key=lambda problem: len(prompts[problem.id]))  # a batch is padded to its longest prompt
    answers: list[Answer] = []
    began = reported = time.monotonic()
    for start in range(0, len(left), engine.batch_size):
        batch = left[start : start + engine.batch_size]
        for problem, tokens in zip(batch, engine.generate([prompts[problem.id] for problem in batch]), strict=True):
            text, stopped = (
                tokenizer.decode(tokens, skip_special_tokens=True),
                len(tokens) < limit or tokens[-1] in stop_ids,
            )
            if not tokenizer.chat_template and NEXT_QUESTION in text:
                text, stopped = text.partition(NEXT_QUESTION)[0], True
            answers.append(Answer(problem.id, problem.gold, text, "stop" if stopped else "length"))
        append_lines(path, "".join(json.dumps(vars(answer)) + "\n" for answer in answers[start:]))
        if len(answers) < len(left) and time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
            reported = time.monotonic()
            seconds_left = (reported - began) * (len(left) / len(answers) - 1)
            report(f"{len(answers):,} of {len(left):,} answered, {duration(seconds_left)} left")
    return answers
