"""A training step on `mini`, against bare verl and against TRL.

Every side notes the time at the same point of each step, so all that happens between two steps counts.
"""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from benchmarks.measuring import Figure, listed, run_python

_EPOCH = 4  # steps


def against_bare_verl(gsm8k: Path) -> Iterator[Figure]:
    """Two whole epochs, with their saves and evaluations, after a step to warm up. The order cancels a drift."""
    settings = {"arms": "kl_ppo", "verl.trainer.total_training_steps": 2 * _EPOCH + 2}
    seconds: dict[str, list[float]] = {"klrepro": [], "verl": []}
    for side in ("klrepro", "verl", "verl", "klrepro"):
        seconds[side].append(_seconds_a_step(side, settings))
    yield _ratio("a mini step against bare verl", seconds["klrepro"], seconds["verl"], 1.03)


def against_trl(gsm8k: Path) -> Iterator[Figure]:
    """32 prompts of 4 samples, one update, KL to a reference in the loss. No save or evaluation is timed."""
    settings = {"arms": "grpo", "epochs": 1, "batch_size": 32, "actor.mini_batch": 32, "grpo.samples": 4}
    settings |= {"micro_batch": 32}
    ours, theirs = ([_seconds_a_step(side, settings)] for side in ("klrepro", "trl"))
    yield _ratio("a GRPO step of 128 samples against TRL", ours, theirs, 5)


def _seconds_a_step(side: str, settings: dict[str, object]) -> float:
    with tempfile.TemporaryDirectory(dir=".") as folder:
        run_python("-m", "benchmarks.sides", side, Path(folder).resolve(), json.dumps(settings))
        times = [float(line) for line in (Path(folder) / "times.txt").read_text().split()][1:]
    return (times[-1] - times[0]) / (len(times) - 1)


def _ratio(name: str, ours: list[float], theirs: list[float], limit: float) -> Figure:
    detail = f"Seconds a step: {listed(ours)} against {listed(theirs)}."
    return Figure(name, fmean(ours) / fmean(theirs), "times the time", at_most=limit, detail=detail)
