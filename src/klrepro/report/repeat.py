"""The command that runs a study again."""

import json
import shlex
from typing import Any

from klrepro.analysis.study import Study
from klrepro.recipe.load import RECIPES


def command_to_repeat(study: Study) -> str:
    """A user's own study may have run without a checkout, so it gets the installed command."""
    first = study.first
    runs = [(run.manifest.arm, run.manifest.seed) for run in study.runs] + study.not_started
    seeds = sorted({seed for _, seed in runs})
    settings = {key: value for run in study.runs for key, value in run.manifest.settings.items()}
    is_a_range = seeds[-1] - seeds[0] + 1 == len(seeds)
    if not is_a_range:
        settings["seeds"] = seeds
    elif seeds[0] != 1:
        settings["first_seed"] = seeds[0]
    model = settings.pop("model.name", "")
    assignments = [f"{key}={as_typed(value)}" for key, value in settings.items()]
    options = {
        "base": first.base,
        "arms": ",".join(dict.fromkeys(arm for arm, _ in runs)),
        "seeds": len(seeds) if is_a_range else None,
        "model": "YOUR_MODEL_FOLDER" if model.startswith("local/") else model,
    }
    if first.study_file or not (RECIPES / f"studies/{first.study}.yaml").exists():
        flags = [word for key, value in options.items() if value for word in (f"--{key}", str(value))]
        flags += [word for assignment in assignments for word in ("--set", assignment)]
        return shlex.join(["klrepro", "reproduce", first.study_file or f"{first.study}.yaml", *flags])
    config = {"study": first.study, **options, "set": shlex.join(assignments)}
    words = (f"{key}={shlex.quote(str(value))}" for key, value in config.items() if value)
    return " ".join(["./run snakemake --cores all reproduce --config", *words])


def as_typed(value: Any) -> str:
    """As after the = of a setting."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
