"""How long a run takes: from like runs that this machine has made, or else from published timings."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from klrepro.machine.hardware import Machine
from klrepro.models.shape import shape_of
from klrepro.plan.footprint import Footprint
from klrepro.plan.runs import Plan, Run
from klrepro.plan.verl_config.translate import ACTOR, ROLLOUT
from klrepro.recipe.load import RECIPES, flatten
from klrepro.record.history import LAUNCHES
from klrepro.record.provenance import hardware_used
from klrepro.record.store import RunRecord, list_records
from klrepro.util.errors import KlreproError
from klrepro.util.paths import Folders
from klrepro.util.yaml_text import read_yaml

# Runs that agree in these take about the same time for a step.
_WORKLOAD = (
    *(f"recipe.{key}" for key in ("model.name", "data.name", "data.shots", "engine", "packing", "critic.device_share")),
    *(f"recipe.hardware.{key}" for key in ("device", "ranks", "nodes")),
    *(f"verl.data.{key}" for key in ("train_batch_size", "max_response_length")),
    *(f"verl.{key}" for key in ("critic.enable", f"{ROLLOUT}.n", f"{ACTOR}.ppo_mini_batch_size")),
    *(f"verl.{ROLLOUT}.{key}" for key in ("name", "dtype")),
    "verl.actor_rollout_ref.model.lora_rank",
)
_TIMED = ("launch", "step", "save", "evaluated_problem")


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
        return self.time_of(run).seconds

    def time_of(self, run: Run) -> "RunTime":
        problems = run.recipe.data.dev + run.recipe.data.test
        an_evaluation = problems * self.evaluated_problem
        a_step = self.step + an_evaluation * run.evaluation_schedule.count_after(0) / run.steps
        return RunTime(run, self.launch + an_evaluation, a_step, self.save, f"measured in {self.source}")


@dataclass(frozen=True)
class RunTime:
    """In seconds. A step has its share of the evaluations."""

    run: Run
    launch: float
    step: float
    save: float
    basis: str

    @cached_property
    def saves(self) -> int:
        return self.run.steps and len(self.run.save_schedule.foreseen(self.save, self.step))

    @property
    def seconds(self) -> float:
        return self.launch + self.run.steps * self.step + self.saves * self.save

    @property
    def at_risk(self) -> float:
        """The longest time from one checkpoint to the next."""
        return self.run.save_schedule.most_unsaved_steps(self.save, self.step) * self.step + self.save


def known_paces(plan: Plan, machine: Machine, folders: Folders) -> list[Pace]:
    used = hardware_used(machine, plan.recipe.hardware)
    here = {key: used[key] for key in ("gpus", "processor", "cores")}
    finished = [record for study in sorted(folders.results.glob("*/")) for record in list_records(study)]
    smoke_tests = sorted(folders.smoke_tests(plan.folder).glob(f"*/results/{plan.folder}"))
    # Under a scheduler, a smoke test ran where the runs will, and not here.
    tested = [record for study in smoke_tests for record in list_records(study)]
    return read_paces(finished, "this machine's finished runs", here) + read_paces(tested, "the smoke test")


def read_paces(records: Iterable[RunRecord], source: str, hardware: Mapping[str, Any] | None = None) -> list[Pace]:
    """Of those that ran to the end without going back; with `hardware`, only of those that ran on the same."""
    paces = []
    for record in records:
        with contextlib.suppress(KlreproError, OSError, KeyError, TypeError, ValueError):  # verify reports damage
            manifest = record.read_manifest()
            is_here = hardware is None or all(manifest.hardware[key] == hardware[key] for key in hardware)
            has_trained = manifest.status == "complete" and manifest.steps
            if is_here and has_trained and not record.history().of("breach", "out_of_memory"):
                paces.append(_pace_of(record, source))
    return paces


def seconds_for(run: Run, paces: Sequence[Pace]) -> tuple[float, str] | None:
    """The time, and what it rests on."""
    time = time_of(run, paces)
    return (time.seconds, time.basis) if time else None


def time_of(run: Run, paces: Sequence[Pace]) -> RunTime | None:
    if not (alike := _like(run, paces)):
        return _published_time(run)
    sources = " and ".join(dict.fromkeys(pace.source for pace in alike))
    means = {name: fmean(getattr(pace, name) for pace in alike) for name in _TIMED}
    return Pace(alike[0].workload, sources, **means).time_of(run)


def measured_save_seconds(run: Run, paces: Sequence[Pace]) -> float | None:
    alike = _like(run, paces)
    return fmean(pace.save for pace in alike) if alike else None


def _like(run: Run, paces: Sequence[Pace]) -> list[Pace]:
    workload = _workload(run.config)
    return [pace for pace in paces if pace.workload == workload and run.steps]


def _published_time(run: Run) -> RunTime | None:
    timing, shape = read_yaml(RECIPES / "timings.yaml").get(run.recipe.model.name), shape_of(run.recipe.model)
    if not timing or timing["device"] != run.recipe.hardware.device:
        return None
    if run.recipe.eval_only:
        return _evaluation_time(run, timing["evaluation"]) if "evaluation" in timing else None
    sequences = run.verl["data"]["train_batch_size"] * run.verl["actor_rollout_ref"]["rollout"]["n"]
    a_step = timing["ppo_seconds" if run.verl["critic"]["enable"] else "grpo_seconds"] * sequences / 1024
    # More GPUs share the work. More CPU ranks only share the same cores.
    speed_up = run.recipe.hardware.ranks / timing["ranks"] if timing["device"] == "cuda" else 1
    rate = timing.get("save_gb_per_second")
    a_save = Footprint(run.recipe, run.verl, shape).checkpoint / rate if rate and shape else 0.0
    return RunTime(run, 0.0, a_step / speed_up, a_save, f"not measured here, but scaled from {timing['source']}")


def _evaluation_time(run: Run, assumed: Mapping[str, float]) -> RunTime:
    """With the few-shot baseline, which is half of such a study."""
    data, has_baseline = run.recipe.data, run.recipe.running.baseline_shots > 0
    tokens = (data.dev + data.test * (1 + has_baseline)) * assumed["answer_tokens"]
    seconds = tokens / assumed["tokens_per_second"] + (1 + has_baseline) * assumed["start_seconds"]
    basis = "not measured, but assumes answers of {answer_tokens} tokens, at {tokens_per_second:,} tokens a second"
    return RunTime(run, seconds, 0.0, 0.0, basis.format(**assumed) + ", without the download")


def _workload(config: Mapping[str, Any]) -> tuple[Any, ...]:
    # Older records lack the first of these keys, and the light install the second.
    settings = {"recipe.data.shots": 0, "verl.actor_rollout_ref.model.lora_rank": 0} | dict(flatten(config))
    return tuple(settings[key] for key in _WORKLOAD)


def _pace_of(record: RunRecord, source: str) -> Pace:
    manifest, history, steps = record.read_manifest(), record.history(), record.steps()
    saves, tests = (
        [line[name] for line in steps if name in line] for name in ("timing_s/save_checkpoint", "timing_s/testing")
    )
    in_steps = sum(line["timing_s/step"] for line in steps)  # with the saves, and without the evaluations
    made_here = [event for event in history.evaluations if "copied_from" not in event]
    rest = history.seconds - in_steps - fmean(tests) * len(made_here)
    return Pace(
        workload=_workload(manifest.config),
        source=source,
        launch=max(0, rest) / max(1, len(history.of(*LAUNCHES))),
        step=(in_steps - sum(saves)) / len(steps),
        save=fmean(saves),
        evaluated_problem=fmean(tests) / (manifest.problems["dev"] + manifest.problems["test"]),
    )
