"""A training step, against bare verl and against TRL.

Every side notes the time at the same point of each step, so all that happens between two steps counts.
"""

import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from benchmarks.measuring import REPEATS, Figure, listed, run_python
from klrepro.record.store import RunRecord
from klrepro.util.files import read_json

_EPOCH = 4  # steps
_STAGES = ("gen", "old_log_prob", "ref", "update_actor")
_VERLS_PASSES = {"running.shared_prefixes": False, "arithmetic": "native", "micro_batch": 32}
# The last two are measured after the first of the step's updates, so they depend on all of it.
_OF_AN_UPDATE = ("actor/entropy", "actor/grad_norm", "actor/ppo_kl")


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


def smol_against_trl(gsm8k: Path) -> Iterator[Figure]:
    """The first step of `smol`'s GRPO, cut to a quarter."""
    settings = {"batch_size": 2, "actor.mini_batch": 2, "data.train": 2}
    figure, _ = _first_step_against_trl("smol", settings, gsm8k, "a GRPO step of 8 samples with LoRA against TRL", 1)
    yield figure


def skill_against_trl(gsm8k: Path) -> Iterator[Figure]:
    """The first step of `skill`'s GRPO, as the study has it but on every core. It also checks that step's update."""
    settings = {"data.train": 16, "running.threads": None}
    figure, ours = _first_step_against_trl("skill", settings, gsm8k, "a step of skill against TRL", 0.1)
    yield figure
    plain = _first_step(_run_side("klrepro", "skill", settings | _VERLS_PASSES, gsm8k))
    differences = {name: abs(ours[name] / plain[name] - 1) for name in _OF_AN_UPDATE}
    detail = " ".join(f"{name}: {ours[name]:.7g} against {plain[name]:.7g}." for name in _OF_AN_UPDATE)
    detail += f" That step took {plain['timing_s/step']:.1f} s."
    name = "its update against that of verl's padded passes"
    yield Figure(name, 1e6 * max(differences.values()), "millionths apart", at_most=1000, detail=detail)


def long_answers_against_trl(gsm8k: Path) -> Iterator[Figure]:
    """The same model and adapter on GSM8K, where few tokens repeat."""
    settings: dict[str, object] = {"data.name": "gsm8k", "data.shots": 0, "data.prompt": "verl", "data.system": None}
    settings |= {"data.max_prompt_tokens": 256, "rollout.max_response_tokens": 256, "running.threads": None}
    settings |= {"data.train": 4, "batch_size": 4, "actor.mini_batch": 4, "micro_batch": 8}
    figure, _ = _first_step_against_trl("skill", settings, gsm8k, "a step of 32 long answers against TRL", 0.5)
    yield figure


def _first_step_against_trl(
    study: str, settings: Mapping[str, object], gsm8k: Path, name: str, limit: float
) -> tuple[Figure, Mapping[str, float]]:
    """Also returns our step's metrics. TRL takes minutes, so there is no warm-up and no repeat."""
    ours = _first_step(_run_side("klrepro", study, settings, gsm8k))
    theirs = _run_side("trl", study, settings, gsm8k)
    began, ended = (json.loads(line)[0] for line in (theirs / "times.txt").read_text().splitlines())
    their_length = read_json(theirs / "last_log.json")["completions/mean_length"]
    stages = ", ".join(f"{stage} {ours[f'timing_s/{stage}']:.1f}" for stage in _STAGES)
    detail = (
        f"Seconds: {ours['timing_s/step']:.1f} ({stages}) against {ended - began:.1f}. "
        f"Tokens an answer: {ours['response_length/mean']:.0f} against {their_length:.0f}."
    )
    return Figure(name, ours["timing_s/step"] / (ended - began), "times the time", at_most=limit, detail=detail), ours


def _run_side(side: str, study: str, settings: Mapping[str, object], gsm8k: Path) -> Path:
    folder = Path(tempfile.mkdtemp(dir=".")).resolve()
    one_run = {"arms": "grpo", "first_seed": 1001, "data.dev": 1, "data.test": 1}
    run_python("-m", "benchmarks.sides", side, folder, json.dumps(one_run | dict(settings)), study, gsm8k)
    return folder


def _first_step(folder: Path) -> Mapping[str, float]:
    (record,) = folder.glob("results/*/grpo/seed-1001")
    (step,) = RunRecord(record).steps()
    return step.metrics


def _mean_step(side: str, settings: dict[str, object]) -> _Step:
    """On every core, and with native arithmetic, which is the only one that TRL has."""
    with tempfile.TemporaryDirectory(dir=".") as folder:
        alike = json.dumps(settings | {"running.threads": None, "arithmetic": "native", "eval_every": None})
        run_python("-m", "benchmarks.sides", side, Path(folder).resolve(), alike)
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
