"""How long a run takes: from like runs that this machine has made, or else from published timings."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from klrepro.errors import KlreproError
from klrepro.files import read_yaml
from klrepro.recipe.load import RECIPES, flatten
from klrepro.recipe.plan import Run
from klrepro.recipe.translate import ACTOR, ROLLOUT
from klrepro.record.history import LAUNCHES
from klrepro.record.store import RunRecord

# Runs that agree in these take about the same time for a step.
_WORKLOAD = (
    *(f"recipe.{key}" for key in ("model.name", "data.name", "engine", "packing", "critic.device_share")),
    *(f"recipe.hardware.{key}" for key in ("device", "ranks", "nodes")),
    *(f"verl.data.{key}" for key in ("train_batch_size", "max_response_length")),
    *(f"verl.{key}" for key in ("critic.enable", f"{ROLLOUT}.n", f"{ACTOR}.ppo_mini_batch_size")),
)


@dataclass(frozen=True)
class Pace:
    """One run's mean seconds for each thing that it did."""

    workload: tuple[Any, ...]
    source: str
    launch: float
    step: float
    save: float
    evaluated_problem: float

    def seconds_for(self, run: Run) -> float:
        saves = -(-run.steps // run.verl["trainer"]["save_freq"])
        problems = (run.epochs + 1) * (run.recipe.data.dev + run.recipe.data.test)
        return self.launch + run.steps * self.step + saves * self.save + problems * self.evaluated_problem


def read_paces(records: Iterable[RunRecord], source: str, hardware: Mapping[str, Any] | None = None) -> list[Pace]:
    """Of those that ran to the end without going back; with `hardware`, only of those that ran on the same."""
    paces = []
    for record in records:
        with contextlib.suppress(KlreproError, OSError, KeyError, TypeError, ValueError):  # verify reports damage
            manifest = record.read_manifest()
            is_here = hardware is None or all(manifest.hardware[key] == hardware[key] for key in hardware)
            if is_here and manifest.status == "complete" and not record.history().of("breach", "out_of_memory"):
                paces.append(_pace_of(record, source))
    return paces


def seconds_for(run: Run, paces: Sequence[Pace]) -> tuple[float, str] | None:
    """The time, and what it rests on."""
    workload = _workload(run.config)
    if alike := [pace for pace in paces if pace.workload == workload]:
        sources = " and ".join(dict.fromkeys(pace.source for pace in alike))
        return fmean(pace.seconds_for(run) for pace in alike), f"measured in {sources}"
    timing = read_yaml(RECIPES / "timings.yaml").get(run.recipe.model.name)
    if not timing or timing["device"] != run.recipe.hardware.device:
        return None
    sequences = run.steps * run.verl["data"]["train_batch_size"] * run.verl["actor_rollout_ref"]["rollout"]["n"]
    a_step = timing["ppo_seconds" if run.verl["critic"]["enable"] else "grpo_seconds"]
    # More GPUs share the work. More CPU ranks only share the same cores.
    speed_up = run.recipe.hardware.ranks / timing["ranks"] if timing["device"] == "cuda" else 1
    return sequences / 1024 * a_step / speed_up, f"not measured here, but scaled from {timing['source']}"


def _workload(config: Mapping[str, Any]) -> tuple[Any, ...]:
    settings = dict(flatten(config))
    return tuple(settings[key] for key in _WORKLOAD)


def _pace_of(record: RunRecord, source: str) -> Pace:
    manifest, history, steps = record.read_manifest(), record.history(), record.steps()
    saves, tests = (
        [line[name] for line in steps if name in line] for name in ("timing_s/save_checkpoint", "timing_s/testing")
    )
    in_steps = sum(line["timing_s/step"] for line in steps)  # with the saves, and without the evaluations
    rest = history.seconds - in_steps - fmean(tests) * len(history.evaluated_epochs)
    return Pace(
        workload=_workload(manifest.config),
        source=source,
        launch=max(0, rest) / max(1, len(history.of(*LAUNCHES))),
        step=(in_steps - sum(saves)) / len(steps),
        save=fmean(saves),
        evaluated_problem=fmean(tests) / (manifest.problems["dev"] + manifest.problems["test"]),
    )
