"""The reward. verl picks its own by data source, and ours are named train, dev and test, so it is named here."""

from typing import Any

from verl.utils.reward_score import gsm8k


async def strict_reward(solution_str: str, ground_truth: str, **_: Any) -> float:
    """A coroutine, because verl sends a plain function to a thread for every answer."""
    return float(gsm8k.compute_score(solution_str, ground_truth, method="strict"))


async def reward_with_format(solution_str: str, ground_truth: str, format_score: float, **_: Any) -> dict[str, float]:
    """verl trains on `score`, and reports `acc` as the accuracy."""
    score = float(gsm8k.compute_score(solution_str, ground_truth, method="strict", format_score=format_score))
    return {"score": score, "acc": float(score == 1)}
