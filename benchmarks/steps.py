"""A training step, against bare verl and against TRL.

Every side notes the time at the same point of each step, so all that happens between two steps counts.
"""

import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load_file

from benchmarks.measuring import REPEATS, Figure, listed, run_python
from klrepro.record.store import RunRecord
from klrepro.util.files import read_json

_EPOCH = 4  # steps
_STAGES = ("gen", "old_log_prob", "ref", "update_actor")
# Small passes are the faster ones when every token of every sequence is computed.
_PADDED_PASSES = {"running.shared_prefixes": False, "arithmetic": "native", "micro_batch": 16}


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
    ours, theirs = (_run_side(side, "smol", settings, gsm8k) for side in ("klrepro", "trl"))
    yield _first_steps_compared(ours, theirs, "a GRPO step of 8 samples with LoRA against TRL", 1)


def skill_against_trl(gsm8k: Path) -> Iterator[Figure]:
    """The first step of `skill`'s GRPO, as the study has it but on every core. It also checks that step's update."""
    settings = {"data.train": 16, "running.threads": None}
    ours = _run_side("klrepro", "skill", settings, gsm8k)
    theirs = _run_side("trl", "skill", settings | _PADDED_PASSES, gsm8k)
    yield _first_steps_compared(ours, theirs, "a step of skill against TRL", 0.1)

    padded = _run_side("klrepro", "skill", settings | _PADDED_PASSES, gsm8k)
    apart = np.linalg.norm(_update_in(ours) - _update_in(padded)) / np.linalg.norm(_update_in(padded))
    norms = " against ".join(f"{_first_step(side)['actor/grad_norm']:.7g}" for side in (ours, padded))
    detail = f"The gradients' norm: {norms}. The padded step took {_first_step(padded)['timing_s/step']:.1f} s."
    yield Figure(
        "its update against verl's padded passes", float(apart), "of its norm apart", at_most=0.01, detail=detail
    )


def long_answers_against_trl(gsm8k: Path) -> Iterator[Figure]:
    """The same model and adapter on GSM8K, where few tokens repeat."""
    settings: dict[str, object] = {"data.name": "gsm8k", "data.shots": 0, "data.prompt": "verl", "data.system": None}
    settings |= {"data.max_prompt_tokens": 256, "rollout.max_response_tokens": 256, "running.threads": None}
    settings |= {"data.train": 4, "batch_size": 4, "actor.mini_batch": 4, "micro_batch": 8}
    ours, theirs = (_run_side(side, "skill", settings, gsm8k) for side in ("klrepro", "trl"))
    yield _first_steps_compared(ours, theirs, "a step of 32 long answers against TRL", 0.5)


def _first_steps_compared(our_folder: Path, theirs: Path, name: str, limit: float) -> Figure:
    """TRL takes minutes, so there is no warm-up and no repeat."""
    ours = _first_step(our_folder)
    began, ended = (json.loads(line)[0] for line in (theirs / "times.txt").read_text().splitlines())
    their_length = read_json(theirs / "last_log.json")["completions/mean_length"]
    stages = ", ".join(f"{stage} {ours[f'timing_s/{stage}']:.1f}" for stage in _STAGES)
    detail = (
        f"Seconds: {ours['timing_s/step']:.1f} ({stages}) against {ended - began:.1f}. "
        f"Tokens an answer: {ours['response_length/mean']:.0f} against {their_length:.0f}."
    )
    return Figure(name, ours["timing_s/step"] / (ended - began), "times the time", at_most=limit, detail=detail)


def _run_side(side: str, study: str, settings: Mapping[str, object], gsm8k: Path) -> Path:
    folder = Path(tempfile.mkdtemp(dir=".")).resolve()
    one_run = {"arms": "grpo", "first_seed": 1001, "data.dev": 1, "data.test": 1}
    run_python("-m", "benchmarks.sides", side, folder, json.dumps(one_run | dict(settings)), study, gsm8k)
    return folder


def _first_step(folder: Path) -> Mapping[str, float]:
    (record,) = folder.glob("results/*/grpo/seed-1001")
    (step,) = RunRecord(record).steps()
    return step.metrics


def _update_in(folder: Path) -> np.ndarray:
    """The factors of the exported adapter that began at 0."""
    (adapter,) = folder.glob("scratch/*/grpo/seed-1001/*/export/*/adapter_model.safetensors")
    return np.concatenate([weight.ravel() for name, weight in sorted(load_file(adapter).items()) if ".lora_B" in name])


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
