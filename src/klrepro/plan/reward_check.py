"""Tries a recipe's reward before anything is trained."""

import asyncio
import contextlib
import functools
import sys

from klrepro.plan.verl_config.translate import rewards_in_loop
from klrepro.recipe.reward_terms import Term, parse_reward
from klrepro.recipe.schema import HUB, Data, Recipe
from klrepro.tasks.own import own_splits
from klrepro.tasks.problems import Problem
from klrepro.tasks.rewards import REWARDS, Sample, total_reward
from klrepro.util.errors import InputError, unknown_name

_EXAMPLE = Problem.asking("example", "Ann has 3 pens and buys 4. How many has she?", "7", "3+4=7\n#### 7")


def check_reward(recipe: Recipe) -> None:
    if recipe.reward != "strict" and not rewards_in_loop(recipe):
        raise InputError("With a verl.reward setting, verl's workers compute the reward. Set that or reward, not both.")
    for term in parse_reward(recipe.reward):
        if term.file:
            _call_once(term._replace(weight=1), recipe.data, recipe.reward_sha256)
        elif term.name not in REWARDS:
            raise InputError(f"{unknown_name('reward', term.name, REWARDS)} Your own is FILE.py:FUNCTION.")


@functools.cache
def _call_once(term: Term, data: Data, checksum: str | None) -> None:
    is_at_hand = data.source and not any(str(each).startswith(HUB) for each in (data.source, data.test_source))
    problem = own_splits(data)["train"][0] if is_at_hand else _EXAMPLE
    with contextlib.redirect_stdout(sys.stderr):  # standard output is for --json
        asyncio.run(total_reward([term], Sample(problem.solution, problem.gold, problem.prompt, problem.id)))
