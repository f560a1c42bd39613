"""The table of rewards, and their weighted sum. Whatever the reward, records hold the answers for both scores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from klrepro.recipe.reward_terms import Term
from klrepro.tasks.lenient import lenient_score
from klrepro.tasks.own_reward import call_own_reward
from klrepro.tasks.strict import strict_answer, strict_score
from klrepro.util.digests import digest_of_value


@dataclass(frozen=True)
class Sample:
    output: str
    gold: str
    prompt: str = ""
    id: str = ""
    split: str = "train"
    seed: int = 0
    """The sample's own, so that a random reward repeats with its run."""


REWARDS: dict[str, Callable[[Sample], bool]] = {
    "strict": lambda sample: strict_score(sample.output, sample.gold),
    "lenient": lambda sample: lenient_score(sample.output, sample.gold),
    "format": lambda sample: strict_answer(sample.output) is not None,
    "random": lambda sample: int(digest_of_value(["reward", sample.seed]), 16) % 2 == 1,
}


async def total_reward(terms: Sequence[Term], sample: Sample, format_score: float = 0.0) -> float:
    total = 0.0
    for weight, name, file in terms:
        if file:
            value = await call_own_reward(file, name, _arguments(sample))
        else:
            value = float(REWARDS[name](sample)) or format_score * (name == "strict" and REWARDS["format"](sample))
        total += weight * value
    return total


def _arguments(sample: Sample) -> dict[str, Any]:
    """By our names and by verl's, so that a function that was written for verl works as it is."""
    ours = {"output": sample.output, "gold": sample.gold, "prompt": sample.prompt}
    verls = {"solution_str": sample.output, "ground_truth": sample.gold, "data_source": sample.split}
    return ours | verls | {"extra_info": {"id": sample.id}}


# For verl's reward workers. verl picks its own function by data source, and ours are named train, dev and test.


async def strict_reward(solution_str: str, ground_truth: str, **_: Any) -> float:
    """A coroutine, because verl sends a plain function to a thread for every answer."""
    return (await reward_with_format(solution_str, ground_truth, 0.0))["score"]


async def reward_with_format(solution_str: str, ground_truth: str, format_score: float, **_: Any) -> dict[str, float]:
    """verl trains on `score`, and reports `acc` as the accuracy."""
    from verl.utils.reward_score import gsm8k

    score = float(gsm8k.compute_score(solution_str, ground_truth, method="strict", format_score=format_score))
    return {"score": score, "acc": float(score == 1)}
