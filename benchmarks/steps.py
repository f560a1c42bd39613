"""A training step on `mini`, against bare verl and against TRL.

Every side notes the time at the same point of each step, so all that happens between two steps counts.
"""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from benchmarks.measuring import REPEATS, Figure, listed, run_python

_EPOCH = 4  # steps


class _Step(NamedTuple):
    seconds: float
    in_rollouts: float


def against_bare_verl(gsm8k: Path) -> Iterator[Figure]:
    """A whole epoch, with its save and evaluation, after a step to warm up."""
    settings = {"arms": "kl_ppo", "verl.trainer.total_training_steps": _EPOCH + 2}
    yield _against("verl", settings, "a mini step against bare verl", 0.6)


def against_trl(gsm8k: Path) -> Iterator[Figure]:
    """32 prompts of 4 samples, one update, KL to a reference in the loss. No save or evaluation is timed."""
    settings = {"arms": "grpo", "epochs": 1, "batch_size": 32, "actor.mini_batch": 32, "grpo.samples": 4}
    settings |= {"micro_batch": 32, "data.dev": 8, "data.test": 8}
    yield _against("trl", settings, "a GRPO step of 128 samples against TRL", 2)


def _mean_step(side: str, settings: dict[str, object]) -> _Step:
    with tempfile.TemporaryDirectory(dir=".") as folder:
        every_core = json.dumps(settings | {"running.threads": None})
        run_python("-m", "benchmarks.sides", side, Path(folder).resolve(), every_core)
        notes = [json.loads(line) for line in (Path(folder) / "times.txt").read_text().splitlines()][1:]
    return _Step(*((last - first) / (len(notes) - 1) for first, last in zip(notes[0], notes[-1], strict=True)))


def _against(other: str, settings: dict[str, object], name: str, limit: float) -> Figure:
    """The sides take turns to go first, which cancels a steady drift in the machine's speed."""
    steps: dict[str, list[_Step]] = {"klrepro": [], other: []}
    for repeat in range(REPEATS):
        for side in reversed(steps) if repeat % 2 else steps:
            steps[side].append(_mean_step(side, settings))
    ours, theirs = ([step.seconds for step in side] for side in steps.values())
    ratios = [mine / its for mine, its in zip(ours, theirs, strict=True)]
    detail = f"Pair by pair: {listed(ratios)}. Seconds a step: {listed(ours)} against {listed(theirs)}."
    waits = [listed([step.in_rollouts for step in side]) for side in steps.values() if side[0].in_rollouts]
    detail += f" Of those, waiting for rollouts: {' against '.join(waits)}."
    return Figure(name, fmean(ours) / fmean(theirs), "times the time", at_most=limit, detail=detail)
