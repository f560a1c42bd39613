"""The sections on what was run, how it differs from the post, and how to repeat it."""

import json
import shlex
from collections.abc import Callable
from typing import Any

from klrepro.analysis.study import Study
from klrepro.evidence.ledger import load_ledger
from klrepro.recipe.load import RECIPES, flatten
from klrepro.record.manifest import Manifest
from klrepro.report.others import published_scores
from klrepro.report.parts import Section, Table
from klrepro.util.terminal import duration
from klrepro.util.yaml_text import read_yaml


def what_ran(study: Study) -> Section:
    first = study.first
    seeds: dict[str, list[str]] = {run.arm: [] for run in study.runs}
    for run in study.runs:
        seeds[run.arm].append(str(run.manifest.seed))
    rows = [
        ["Model", first.model.name],
        ["Problems", f"{first.dataset.name}: " + ", ".join(f"{n:,} {split}" for split, n in first.problems.items())],
        ["Arms and seeds", "; ".join(f"{arm} ({', '.join(numbers)})" for arm, numbers in seeds.items())],
        ["Length", _each(study, _length)],
        ["Hardware", _each(study, _hardware)],
        ["Changed settings", _each(study, lambda manifest: ", ".join(manifest.changes) or "none")],
        *(["Not run", f"{arm}: {reason}"] for arm, reason in study.not_run.items()),
    ]
    return Section("What ran", "", tables=[Table(["What", "Value"], rows)])


def departures(study: Study) -> Section:
    configs = {
        run.manifest.arm: dict(flatten(run.manifest.config["recipe"] | {"verl": run.manifest.config["verl"]}))
        for run in study.runs
    }
    yours = {key.replace("verl.+", "verl."): {"post": None} for run in study.runs for key in run.manifest.changes}
    rows = []
    for key, entry in (yours | read_yaml(RECIPES / "post.yaml")).items():
        arms_by_value: dict[str, list[str]] = {}
        for arm, config in configs.items():
            if key in config:
                arms_by_value.setdefault(_as_typed(config[key]), []).append(arm)
        if set(arms_by_value) - {_as_typed(entry["post"])}:
            by_arm = [f"{value} ({', '.join(arms)})" for value, arms in arms_by_value.items()]
            here = "; ".join(by_arm if len(by_arm) > 1 else arms_by_value)
            post = "not given" if entry["post"] is None else _as_typed(entry["post"])
            rows.append([key, post, here, _note(entry, {arm: each for arm, each in configs.items() if key in each})])
    text = "Every setting in the runs' own records that differs from the post, or that the post leaves open."
    return Section("Departures from the post", text, tables=[Table(["Setting", "The post", "Here", "Note"], rows)])


def departures_from_study(study: Study) -> list[Section]:
    if not (original := study.first.report.departures_from):
        return []
    by_arm = {run.manifest.arm: run.manifest.report.departures for run in study.runs}
    arms_by_row: dict[tuple[str, ...], list[str]] = {}
    for arm, of_arm in by_arm.items():
        for each in of_arm:
            there = "not set" if each.key.startswith("verl.") and each.there is None else _as_typed(each.there)
            arms_by_row.setdefault((each.key, there, _as_typed(each.here), each.why), []).append(arm)
    rows = [
        [key, there, here if len(arms) == len(by_arm) else f"{here} ({', '.join(arms)})", why]
        for (key, there, here, why), arms in arms_by_row.items()
    ]
    text = f"Every setting of the recipe that differs from the study '{original}', as that was when the runs began."
    table = Table(["Setting", f"In {original}", "Here", "Why"], rows)
    return [Section(f"Departures from {original}", text, tables=[table])]


def _note(entry: dict[str, Any], configs: dict[str, dict[str, Any]]) -> str:
    """Only for the arms of which it is true."""
    fitting = [arm for arm, config in configs.items() if entry.get("when", {}).items() <= config.items()]
    if not (fitting and entry.get("why")):
        return ""
    return f"For {', '.join(fitting)}: " * (len(fitting) < len(configs)) + entry["why"]


def published_figures() -> Section:
    return published_scores(load_ledger())


def provenance(study: Study) -> Section:
    first, restarts = study.first, [event for run in study.runs for event in run.history.of("restart")]
    later = sorted({key for event in restarts for key in ("commit", "versions", "hardware") if key in event})
    rows = [
        ["Model revision", first.model.revision],
        ["Problems' revision", first.dataset.revision],
        ["Software", _each(study, lambda manifest: ", ".join(map(" ".join, manifest.versions.items())))],
        ["Commit", _each(study, lambda manifest: manifest.commit or "not run from a checkout")],
        ["Protocol", _each(study, lambda manifest: manifest.protocol_hash)],
        ["First run began", min(run.manifest.started for run in study.runs)],
        ["Time in all runs", duration(sum(run.history.seconds for run in study.runs))],
        ["Restarts", f"{len(restarts)}" + f", some with other {' and '.join(later)}: see events.jsonl" * bool(later)],
    ]
    text = "Each run's manifest.json holds its whole config. klrepro verify rechecks this report. To repeat the study:"
    return Section("Provenance", text, tables=[Table(["What", "Value"], rows)], command=_command(study))


def _command(study: Study) -> str:
    first = study.first
    runs = [(run.manifest.arm, run.manifest.seed) for run in study.runs] + study.not_started
    seeds = sorted({seed for _, seed in runs})
    settings = {key: value for run in study.runs for key, value in run.manifest.settings.items()}
    settings |= {"first_seed": seeds[0]} if seeds[0] != 1 else {}
    model = settings.pop("model.name", "")
    config = {
        "study": first.study,
        "base": first.base,
        "arms": ",".join(dict.fromkeys(arm for arm, _ in runs)),
        "seeds": seeds[-1] - seeds[0] + 1,
        "model": "YOUR_MODEL_FOLDER" if model.startswith("local/") else model,
        "set": shlex.join(f"{key}={_as_typed(value)}" for key, value in settings.items()),
    }
    assignments = (f"{key}={shlex.quote(str(value))}" for key, value in config.items() if value)
    return " ".join(["./run snakemake --cores all reproduce --config", *assignments])


def _as_typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def _each(study: Study, describe: Callable[[Manifest], str]) -> str:
    return "; ".join(dict.fromkeys(describe(run.manifest) for run in study.runs))


def _length(manifest: Manifest) -> str:
    if not manifest.steps:
        return "no training"
    skips = f", each skipping {manifest.skipped_each_epoch} training problems" * bool(manifest.skipped_each_epoch)
    return f"{manifest.steps} steps in {manifest.epochs} epoch{'s' * (manifest.epochs > 1)}{skips}"


def _hardware(manifest: Manifest) -> str:
    hardware = manifest.hardware
    names = sorted({gpu["name"] for gpu in hardware["gpus"]})
    gpus = f"{len(hardware['gpus'])} x {' and '.join(names)}" if names else "no GPU"
    return f"{gpus}, {hardware['cores']} cores of {hardware['processor']}"
