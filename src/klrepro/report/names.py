"""Arms, runs, models and problems, as a reader would call them."""

from collections import Counter
from collections.abc import Iterable

from klrepro.analysis.results import FALLBACK_SUFFIX, RunResult
from klrepro.analysis.study import Study
from klrepro.recipe.schema import MINI_MODEL
from klrepro.report.repeat import as_typed
from klrepro.tasks.prepare import TASKS
from klrepro.util.wording import listed

_NAMED_FOR_THEIR_METHOD = ("kl_ppo", "no_kl", "grpo")
_ALGORITHMS = {"dr_grpo": "Dr. GRPO", "reinforce_pp": "REINFORCE++"}
_WORDS = {
    "lr": "learning rate",
    "strong": "strong KL term,",
    "fsdp1": "FSDP1",
    "fsdp2": "FSDP2",
    "megatron": "Megatron",
}


def arm_labels(study: Study) -> dict[str, str]:
    """As in 'PPO with KL, learning rate x3'. Arms that would read alike keep their own names too."""
    labels = {run.arm: _label(run) for run in study.runs}
    counts = Counter(labels.values())
    return {arm: f"{label} ({arm})" if counts[label] > 1 else label for arm, label in labels.items()}


def model_label(name: str) -> str:
    return "a tiny Qwen2 (the miniature)" if name == MINI_MODEL else name.rpartition("/")[2]


def problems_label(name: str) -> str:
    return TASKS[name].title if name in TASKS else name


def run_names(runs: Iterable[tuple[str, int]]) -> str:
    """As in 'kl_ppo seeds 1 and 2; grpo seed 1'."""
    seeds: dict[str, list[str]] = {}
    for arm, seed in runs:
        seeds.setdefault(arm, []).append(str(seed))
    return "; ".join(f"{arm} {'seed' if len(each) == 1 else 'seeds'} {listed(each)}" for arm, each in seeds.items())


def _label(run: RunResult) -> str:
    """The method is read from the config, since a setting can make an arm's name untrue."""
    recipe, arm = run.manifest.config["recipe"], run.manifest.arm
    algorithm = recipe["algorithm"]
    method = _ALGORITHMS.get(algorithm, algorithm.upper())
    if recipe["kl"]["placement"] == "none":
        method += " without KL"
    elif algorithm == "ppo":
        method += " with KL"
    stems = (f"{algorithm}_no_kl", algorithm, *_NAMED_FOR_THEIR_METHOD)
    stem = next((stem for stem in stems if f"{arm}_".startswith(f"{stem}_")), "")
    variant = " ".join(_WORDS.get(word, word) for word in arm.removeprefix(stem).split("_") if word).rstrip(",")
    if (notes := run.manifest.report).cell_of:
        own = "" if notes.cell_of in stems else notes.cell_of
        variant = ", ".join(filter(None, [own, *(f"{key}={as_typed(value)}" for key, value in notes.cell.items())]))
    fallback = "then GRPO" if run.arm == arm + FALLBACK_SUFFIX else ""
    return ", ".join(filter(None, [method, variant, fallback]))
