"""Tries a recipe's reward and grader before anything is trained."""

import asyncio
import contextlib
import functools
import signal
import sys
import threading
from collections.abc import Iterator
from dataclasses import replace

from klrepro.spec.lookup import check_helpers_differ, find_packaged, own_function
from klrepro.spec.recipe import Data, Recipe
from klrepro.spec.reward_terms import parse_reward
from klrepro.spec.tasks import TASKS
from klrepro.tasks.graders import find_grader
from klrepro.tasks.graders.base import Ending, Grade, Grader, Sample
from klrepro.tasks.graders.own import check_loads, ending_arguments_in_source
from klrepro.tasks.prepare import needs_the_hub, study_splits
from klrepro.tasks.problems import Problem
from klrepro.tasks.rewards import REWARDS, total_reward
from klrepro.util.errors import InputError
from klrepro.util.terminal import say
from klrepro.verl.config.speed import has_a_function_for_verl
from klrepro.verl.config.translate import rewards_in_loop

PATIENCE_SECONDS = 20

_QUESTION = "Ann has 3 pens and buys 4. How many has she?"
_WORKING = "3+4=7\n#### 7"


class _TooSlow(BaseException):
    """It is no Exception, so that the user's function cannot catch it by accident."""


def check_reward(recipe: Recipe) -> None:
    if recipe.reward != "strict" and not rewards_in_loop(recipe):
        raise InputError("With a verl.reward setting, verl's workers compute the reward. Set that or reward, not both.")
    if recipe.data.grader != "number" and not (rewards_in_loop(recipe) or has_a_function_for_verl(recipe)):
        raise InputError("With a verl.reward setting, data.grader gives no reward. Name a custom_reward_function too.")
    own_files = []
    for term in parse_reward(recipe.reward):
        if term.file:
            own_files.append(term.file)
        else:
            find_packaged("reward", term.name, REWARDS)
    if own_grader := own_function(recipe.data.grader):
        own_files.append(own_grader.file)
    if own_files:
        check_helpers_differ(own_files)
        _try_once(recipe.reward, recipe.data, recipe.rollout.max_response_tokens, recipe.reward_sha256)


@functools.cache
def _try_once(reward: str, data: Data, max_tokens: int, checksum: str | None) -> None:
    """Tries the user's functions. The checksum is part of the cache's key, so that an edited file is tried again."""
    problem = _example(data)
    if problem:
        _try_on(problem, reward, data, max_tokens)
        return
    with _time_limit():
        for term in parse_reward(reward):
            if term.own_function:
                check_loads("reward", term.own_function)
        if own_grader := own_function(data.grader):
            check_loads("grader", own_grader)


def _try_on(problem: Problem, reward: str, data: Data, max_tokens: int) -> None:
    grader = find_grader(data.grader)
    terms = parse_reward(reward)
    # A plan has no tokenizer, so words stand for tokens. Both answers get one length, to differ only in being right.
    ending = Ending(min(len(problem.solution.split()) + 1, max_tokens), "stop")
    full_marks = Grade(strict=True, lenient=True, in_format=True)
    right = replace(Sample.of(problem, problem.solution), grade=full_marks, ending=ending)
    wrong = replace(_wrong_sample(problem, grader), ending=ending)
    reads_the_ending = any(term.own_function and ending_arguments_in_source(term.own_function) for term in terms)
    with _time_limit(), contextlib.redirect_stdout(sys.stderr):  # standard output is for --json
        if own_function(data.grader):
            grader.grade(right)
        for_right = asyncio.run(total_reward(terms, right))
        for_wrong = asyncio.run(total_reward(terms, wrong))
        if reads_the_ending:
            asyncio.run(total_reward(terms, replace(wrong, ending=Ending(max_tokens, "length"))))
    if problem.solution and for_right <= for_wrong:
        say(
            f"warning: the reward pays {for_right:g} for a right answer, and {for_wrong:g} for a wrong one. The right "
            f"one ended in {right.output[-40:]!r}, and its data_source was {problem.source!r}."
        )


def _wrong_sample(problem: Problem, grader: Grader) -> Sample:
    """The worked solution with another last line, or an empty answer if the grader has no such line."""
    candidates = ("A", "B") if problem.gold.isalpha() else ("1", "2")
    wrong_gold = next(gold for gold in candidates if gold != problem.gold)
    ending = grader.in_format(problem.gold)
    output = problem.solution.removesuffix(ending) + grader.in_format(wrong_gold) if ending else ""
    return replace(Sample.of(problem, output), grade=Grade(strict=False, lenient=False, in_format=bool(ending)))


def _example(data: Data) -> Problem | None:
    """A training problem, or one like them. None where neither is at hand offline."""
    if data.source:
        return None if needs_the_hub(data) else study_splits(data)["train"][0]
    if data.name not in ("gsm8k", "generated"):  # only their problems are like the one below
        return None
    info = {"question": _QUESTION, "index": 0}
    if data.name == "gsm8k":
        info["answer"] = _WORKING
    return replace(Problem.asking("example", _QUESTION, "7", _WORKING), source=TASKS[data.name].source, info=info)


@contextlib.contextmanager
def _time_limit() -> Iterator[None]:
    def give_up(*_: object) -> None:
        raise _TooSlow

    if threading.current_thread() is not threading.main_thread():  # only that one can have a signal
        yield
        return
    earlier_handler = signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, PATIENCE_SECONDS)
    try:
        yield
    except _TooSlow:
        raise InputError(f"The reward or the grader gave no result in {PATIENCE_SECONDS} s. Does it hang?") from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier_handler)
