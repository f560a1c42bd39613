"""The words that a report takes from a study: names, the method, sources and the command that repeats it.

`klrepro list` imports this module, so it must not import the analysis, which is slow to load.
"""

from __future__ import annotations

import json
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from klrepro.record.manifest import Manifest
from klrepro.results.report.parts import Link
from klrepro.spec.load import RECIPES
from klrepro.spec.recipe import TINY_MODEL, Recipe
from klrepro.spec.tasks import TASKS
from klrepro.util.wording import listed, paragraph, wording_in
from klrepro.verl.config.resolved import VerlConfig

if TYPE_CHECKING:
    from klrepro.results.analysis.runs import RunResult
    from klrepro.results.analysis.study import Study

WORDING = wording_in(Path(__file__).parent / "wording")
POST_URL = "https://blog.hotdry.top/posts/2025/11/30/kl-regularized-ppo-threshold-multi-gpu-verl/"

_ARMS_NAMED_FOR_THEIR_METHOD = ("kl_ppo", "no_kl", "grpo")
_ALGORITHM_LABELS = {"dr_grpo": "Dr. GRPO", "reinforce_pp": "REINFORCE++"}
_WORDS_IN_ARM_NAMES = {
    "lr": "learning rate",
    "strong": "strong KL term,",
    "fsdp1": "FSDP1",
    "fsdp2": "FSDP2",
    "megatron": "Megatron",
}


def phrase(name: str, *arguments: object) -> str:
    """Fills in the macro of that name in phrases.j2."""
    macro = getattr(WORDING.get_template("phrases.j2").module, name)
    return paragraph(macro(*arguments))


def as_typed(value: object) -> str:
    """A setting's value, as a user would type it after the =."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def arm_labels(study: Study) -> dict[str, str]:
    """A label for each arm, such as 'PPO with KL, learning rate x3'. Arms that would read alike add their names."""
    labels = {run.arm: _arm_label(run) for run in study.runs}
    counts = Counter(labels.values())
    return {arm: f"{label} ({arm})" if counts[label] > 1 else label for arm, label in labels.items()}


def names_a_method(study: Study) -> bool:
    """Tells whether an arm is more than one of the packaged algorithms with other settings."""
    recipes = [run.manifest.recipe for run in study.runs]
    return any(recipe.label or recipe.advantage or recipe.loss or recipe.verl_sha256 for recipe in recipes)


def has_adapters(study: Study) -> bool:
    return study.trains and all(run.manifest.recipe.lora.rank for run in study.runs)


def precisions(study: Study) -> list[str]:
    return list(dict.fromkeys(run.manifest.recipe.dtype for run in study.runs))


def model_label(name: str) -> str:
    return "a tiny Qwen2" if name == TINY_MODEL else name.rpartition("/")[2]


def problems_label(name: str) -> str:
    return TASKS[name].title if name in TASKS else name


def run_names(runs: Iterable[tuple[str, int]]) -> str:
    """Names runs by arm and seed, as in 'kl_ppo seeds 1 and 2; grpo seed 1'."""
    seeds_by_arm: dict[str, list[int]] = {}
    for arm, seed in runs:
        seeds_by_arm.setdefault(arm, []).append(seed)
    names = []
    for arm, seeds in seeds_by_arm.items():
        noun = "seed" if len(seeds) == 1 else "seeds"
        names.append(f"{arm} {noun} {listed(seeds)}")
    return "; ".join(names)


def describe_decoding(study: Study) -> str:
    """Says how the test answers were generated, as in 'Greedy, zero-shot'."""
    return _describe_arms(study, "decoding")


def describe_sampling(study: Study) -> str:
    return phrase("a_step_draws", _describe_arms(study, "sampling"))


def describe_reward(study: Study) -> str:
    return phrase("the_reward_was", _describe_arms(study, "reward"))


def study_sources(study: Study, about_the_post: bool) -> list[Link]:
    links = []
    if about_the_post:
        links.append(Link("the blog post under test", POST_URL))
    links.append(Link("verl", "https://github.com/volcengine/verl"))
    model = study.first.model
    if re.fullmatch(r"[0-9a-f]{40}", model.revision):  # a commit of the hub; a folder has a digest instead
        links.append(Link(model.name, f"https://huggingface.co/{model.name}/tree/{model.revision}"))
    tasks = []
    if study.transfer:
        tasks.append(study.transfer_task)
    if not study.first.recipe.data.source:
        tasks.append(study.first.dataset.name)
    if about_the_post:
        tasks.append("gsm8k")
    return links + [Link(TASKS[name].title, TASKS[name].url) for name in dict.fromkeys(tasks) if TASKS[name].url]


def short_link(url: str) -> Link:
    """A link that is named for its site, and on a hub for its repository too."""
    address = urlsplit(url)
    repository = address.path.split("/")[1:3] if address.netloc in ("github.com", "huggingface.co") else []
    return Link("/".join([address.netloc or url, *repository]), url)


def command_to_repeat(study: Study) -> str:
    """The command that makes the same runs. A user's own study gets the installed one: it may have no checkout."""
    first = study.first
    options, assignments = _options_and_assignments(study)
    if first.study_file or not (RECIPES / f"studies/{first.study}.yaml").exists():
        words = ["klrepro", "reproduce", first.study_file or f"{first.study}.yaml"]
        for name, value in options.items():
            words += [f"--{name}", value]
        for assignment in assignments:
            words += ["--set", assignment]
        return shlex.join(words)
    config = {"study": first.study, **options}
    if assignments:
        config["set"] = shlex.join(assignments)
    words = [f"{key}={shlex.quote(value)}" for key, value in config.items()]
    return " ".join(["./run snakemake --cores all reproduce --config", *words])


def _options_and_assignments(study: Study) -> tuple[dict[str, str], list[str]]:
    """Splits what the study was given into the options that have a flag of their own, and KEY=VALUE for the rest."""
    runs = [(run.manifest.arm, run.manifest.seed) for run in study.runs] + study.not_started
    settings: dict[str, object] = {}
    for run in study.runs:
        settings |= run.manifest.settings

    options = {}
    if study.first.base:
        options["base"] = study.first.base
    options["arms"] = ",".join(dict.fromkeys(arm for arm, _ in runs))

    seeds = sorted({seed for _, seed in runs})
    if seeds[-1] - seeds[0] + 1 == len(seeds):
        options["seeds"] = str(len(seeds))
        if seeds[0] != 1:
            settings["first_seed"] = seeds[0]
    else:
        settings["seeds"] = seeds

    if model := str(settings.pop("model.name", "")):
        options["model"] = "YOUR_MODEL_FOLDER" if model.startswith("local/") else model
    return options, [f"{key}={as_typed(value)}" for key, value in settings.items()]


def _describe_arms(study: Study, macro: str) -> str:
    """Fills in a macro for each arm. The arms are named only if their texts differ."""
    manifests = {run.manifest.arm: run.manifest for run in study.runs}
    arms_by_text: dict[str, list[str]] = {}
    for arm, manifest in manifests.items():
        text = phrase(macro, manifest.recipe, VerlConfig.of(manifest))
        arms_by_text.setdefault(text, []).append(arm)
    if len(arms_by_text) == 1:
        (text,) = arms_by_text
        return text
    return " and ".join(f"{text} ({', '.join(arms)})" for text, arms in arms_by_text.items())


def _arm_label(run: RunResult) -> str:
    parts = [_method(run.manifest.recipe), *_variant(run.manifest)]
    if run.training.grpo_from_step is not None:
        parts.append("then GRPO")
    return ", ".join(part for part in parts if part)


def _method(recipe: Recipe) -> str:
    """Reads the method from the recipe, since a setting can make an arm's name untrue."""
    if recipe.label:
        return recipe.label
    algorithm = _ALGORITHM_LABELS.get(recipe.algorithm, recipe.algorithm.upper())
    replaced = {"advantage": recipe.advantage, "loss": recipe.loss}
    if functions := [f"the {kind} {reference}" for kind, reference in replaced.items() if reference]:
        without_kl = " without KL," if recipe.kl.placement == "none" else ""
        return f"{algorithm}{without_kl} with {listed(functions)}"
    if recipe.kl.placement == "none":
        return f"{algorithm} without KL"
    if recipe.algorithm == "ppo":
        return f"{algorithm} with KL"
    return algorithm


def _variant(manifest: Manifest) -> list[str]:
    """What an arm's name, or its cell of a grid, says beyond the method."""
    algorithm = manifest.recipe.algorithm
    method_names = (f"{algorithm}_no_kl", algorithm, *_ARMS_NAMED_FOR_THEIR_METHOD)
    notes = manifest.report
    if notes.cell_of:
        values = [f"{key}={as_typed(value)}" for key, value in notes.cell.items() if key != "label"]
        return values if manifest.recipe.label or notes.cell_of in method_names else [notes.cell_of, *values]
    if manifest.recipe.label:
        return []
    words = _without_the_method(manifest.arm, method_names).split("_")
    return [" ".join(_WORDS_IN_ARM_NAMES.get(word, word) for word in words if word).rstrip(",")]


def _without_the_method(arm: str, method_names: Sequence[str]) -> str:
    for name in method_names:
        if arm == name or arm.startswith(f"{name}_"):
            return arm.removeprefix(name)
    return arm
