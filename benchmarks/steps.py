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
    """Two whole epochs, with their saves and evaluations, after a step to warm up."""
    settings = {"arms": "kl_ppo", "verl.trainer.total_training_steps": 2 * _EPOCH + 2}
    yield _against("verl", settings, "a mini step against bare verl", 1.03)


def against_trl(gsm8k: Path) -> Iterator[Figure]:
    """32 prompts of 4 samples, one update, KL to a reference in the loss. No save or evaluation is timed."""
    settings = {"arms": "grpo", "epochs": 1, "batch_size": 32, "actor.mini_batch": 32, "grpo.samples": 4}
    settings |= {"micro_batch": 32, "data.dev": 8, "data.test": 8}
    yield _against("trl", settings, "a GRPO step of 128 samples against TRL", 5)


def _seconds_a_step(side: str, settings: dict[str, object]) -> float:
    with tempfile.TemporaryDirectory(dir=".") as folder:
        run_python("-m", "benchmarks.sides", side, Path(folder).resolve(), json.dumps(settings))
        times = [float(line) for line in (Path(folder) / "times.txt").read_text().split()][1:]
    return (times[-1] - times[0]) / (len(times) - 1)


def _against(other: str, settings: dict[str, object], name: str, limit: float) -> Figure:
    """In an order that cancels a steady drift in the machine's speed."""
    first, *theirs, last = (_seconds_a_step(side, settings) for side in ("klrepro", other, other, "klrepro"))
    ours = [first, last]
    detail = f"Seconds a step: {listed(ours)} against {listed(theirs)}."
    return Figure(name, fmean(ours) / fmean(theirs), "times the time", at_most=limit, detail=detail)
