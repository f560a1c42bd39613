"""Grades and rewards samples inside verl's processes."""

import asyncio
import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from klrepro.models.tokenizer import AnswerText
from klrepro.spec.reward_terms import Term, parse_reward
from klrepro.tasks.graders import find_grader
from klrepro.tasks.graders.base import Ending, Grade, Grader, Sample
from klrepro.tasks.graders.number import NumberGrader
from klrepro.tasks.graders.own import OwnFunctionError, ending_arguments, offered_for
from klrepro.tasks.problems import Problem, read_splits
from klrepro.tasks.rewards import reward_for
from klrepro.tasks.thoughts import reply_of
from klrepro.util.cores import usable_cores
from klrepro.util.errors import brief
from klrepro.util.files import write_atomically
from klrepro.verl.launch import GRADER_FILE, REWARD_FAILURE_FILE, REWARD_FILE
from klrepro.verl.trainer_settings import settings_in

REWARD_PARTS = "reward_parts"
TIMED_OUT = "timed_out"


@dataclass(frozen=True)
class GeneratedAnswer:
    row: Mapping[str, Any]
    """The problem's row, as verl gives it to an agent loop."""
    prompt_ids: Sequence[int]
    answer_ids: Sequence[int]
    seed: int
    ending: Ending


@dataclass(frozen=True)
class Rewarded:
    reward: float
    extra_fields: dict[str, object]
    """What verl's queue gets: the strict score as accuracy, the reward's parts, and whether the grader gave up."""


class Rewarder:
    def __init__(self, config: Any, tokenizer: Any) -> None:
        settings = settings_in(config)
        self._folder = settings.folder
        self._format_score = settings.format_score
        self._text = _text_of(tokenizer)
        self._agent_workers = config.actor_rollout_ref.rollout.agent.num_workers
        self._terms = _reward_terms(settings.folder)
        self._grader = grader_in(settings.folder, settings.scorer_version)
        self.can_time_out = self._grader.can_time_out
        self.has_own_reward = any(term.file for term in self._terms)

    def score_all(self, rollouts: Sequence[GeneratedAnswer]) -> list[Rewarded]:
        async def together(grades: Sequence[Grade]) -> list[Rewarded]:
            return await asyncio.gather(*map(self._reward, samples, grades))

        samples = [self._sample(rollout) for rollout in rollouts]
        with failure_noted(self._folder):
            return asyncio.run(together(self._grader.grade_all(samples)))

    async def score_one(self, rollout: GeneratedAnswer) -> Rewarded:
        sample = self._sample(rollout)
        with failure_noted(self._folder):
            if isinstance(self._grader, NumberGrader):  # quicker than a thread's start
                grade = self._grader.grade(sample)
            else:
                threads = _grading_threads(self._agent_workers)
                grade = await asyncio.wrap_future(threads.submit(self._grader.grade, sample))
            return await self._reward(sample, grade)

    def _sample(self, rollout: GeneratedAnswer) -> Sample:
        row = rollout.row
        seed = rollout.seed
        text = self._text.of(rollout.prompt_ids, rollout.answer_ids)
        id = row["extra_info"]["id"]
        if self.has_own_reward or self._grader.runs_code:
            sample = Sample.of(_problems(self._folder)[id], text, row["data_source"], seed)
            return replace(sample, ending=rollout.ending)
        return Sample(text, row["reward_model"]["ground_truth"], id=id, seed=seed)

    async def _reward(self, sample: Sample, grade: Grade) -> Rewarded:
        reward = await reward_for(self._terms, replace(sample, grade=grade), self._format_score)
        extra_fields: dict[str, object] = {"reward_extra_info": {"acc": float(grade.strict)}}
        if grade.timed_out:
            extra_fields[TIMED_OUT] = True
        if self.has_own_reward:
            extra_fields[REWARD_PARTS] = reward.parts
        return Rewarded(reward.total, extra_fields)


async def verls_reward(klrepro: Mapping[str, str], **arguments: Any) -> Any:
    """Calls a function that the user gave to verl's own reward workers, with the real source and the row's fields.

    In the prepared data the source is the split, since verl reports validation by source. The answer's ending comes
    from our agent loop, whose extra fields verl's reward manager has put in `extra_info`.
    """
    folder = Path(klrepro["folder"])
    path = klrepro["path"]
    name = klrepro["name"]
    verls_info = dict(arguments["extra_info"])
    problem = _problems(folder)[verls_info["id"]]
    offered = offered_for(Sample.of(problem, arguments["solution_str"], arguments["data_source"]))
    arguments |= {"data_source": problem.source, "extra_info": verls_info | offered["extra_info"]}
    with failure_noted(folder):
        try:
            function = _function_for_verl(path, name)
            ending = {field: verls_info[field] for field in ending_arguments(function)}
            result = await asyncio.to_thread(function, **ending | arguments)  # the user's reward_kwargs come first
            return await result if inspect.isawaitable(result) else result
        except Exception as error:
            raise OwnFunctionError(f"The reward {path}:{name} failed ({brief(error)}).") from error


@contextlib.contextmanager
def failure_noted(folder: Path) -> Iterator[None]:
    """Leaves a user's error in a file for the supervisor. verl's workers would pass on only that a rollout failed."""
    try:
        yield
    except OwnFunctionError as error:
        write_atomically(folder / REWARD_FAILURE_FILE, str(error))
        raise


@cache
def grader_in(folder: Path, scorer_version: int) -> Grader:
    return find_grader((folder / GRADER_FILE).read_text(encoding="utf-8"), scorer_version)


_text_of = cache(AnswerText)  # verl makes an agent loop, and so a rewarder, for every sample


@cache
def _grading_threads(agent_workers: int) -> ThreadPoolExecutor:
    """A thread for each of this worker's cores. Each thread may have a process of its own."""
    return ThreadPoolExecutor(max(1, usable_cores() // agent_workers))


@cache
def _reward_terms(folder: Path) -> list[Term]:
    return parse_reward((folder / REWARD_FILE).read_text(encoding="utf-8"))


@cache
def _problems(folder: Path) -> dict[str, Problem]:
    return {problem.id: problem for problems in read_splits(folder / "data").values() for problem in problems}


@cache
def _function_for_verl(path: str, name: str) -> Any:
    from verl.utils.import_utils import load_extern_object

    return load_extern_object(path, name)


async def strict_reward(solution_str: str, ground_truth: str, **_: Any) -> float:
    """The reward for verl's own workers. It is a coroutine, since verl would start a thread for a plain function."""
    return (await reward_with_format(solution_str, ground_truth, 0.0))["score"]


async def reward_with_format(solution_str: str, ground_truth: str, format_score: float, **_: Any) -> dict[str, float]:
    """The same with a score for the format. verl trains on `score`, and reports `acc` as the accuracy."""
    from verl.utils.reward_score import gsm8k

    score = float(gsm8k.compute_score(reply_of(solution_str), ground_truth, method="strict", format_score=format_score))
    return {"score": score, "acc": float(score == 1)}
