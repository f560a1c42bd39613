"""Refuses arms that would train alike."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from klrepro.recipe.load import differing_keys, flatten
from klrepro.util.digests import digest_of_value
from klrepro.util.errors import InputError

if TYPE_CHECKING:
    from klrepro.plan.runs import Run

# The recipe's keys that klrepro itself follows. All others act only through verl's config.
_OURS = ("guard.", "reward", "running.", "eval_every", "model.", "critic.device_share")
_OF_THE_PHASES = ("kl.schedule", "kl.warmup_share", "kl.acceleration_")


def check_arms_differ(runs: Sequence["Run"]) -> None:
    """`runs` has one run of each arm."""
    seen: dict[str, Run] = {}
    for run in runs:
        if (first := seen.setdefault(digest_of_value(_what_decides(run)), run)) is run:
            continue
        message = f"The arms {first.arm} and {run.arm} would train alike"
        if not (varied := differing_keys(first.recipe.model_dump(), run.recipe.model_dump())):
            raise InputError(f"{message}: their recipes are the same.")
        plain = [replace(each, recipe=each.recipe.model_copy(update={"verl": {}})) for each in (first, run)]
        resolved = differing_keys(plain[0].verl, plain[1].verl)
        if overruling := [key for key in run.recipe.verl if key.lstrip("+") in resolved]:
            raise InputError(
                f"{message}: the verl setting {overruling[0]} overrules {', '.join(varied)}. Leave it out."
            )
        raise InputError(f"{message}: they differ only in {', '.join(varied)}, which has no effect on them.")


def _what_decides(run: "Run") -> dict[str, Any]:
    verl = dict(flatten(run.verl, "verl."))
    unused = [] if verl["verl.critic.enable"] else ["verl.critic.", "critic."]
    if not verl["verl.algorithm.kl_ctrl.kl_coef"]:
        unused += ["verl.algorithm.kl_ctrl.", *_OF_THE_PHASES]
    elif run.recipe.kl.schedule == "fixed":
        unused += ["verl.algorithm.kl_ctrl.target_kl", "verl.algorithm.kl_ctrl.horizon", *_OF_THE_PHASES[1:]]
    ours = {key: value for key, value in flatten(run.recipe.model_dump()) if key.startswith(_OURS + _OF_THE_PHASES)}
    return {key: value for key, value in (verl | ours).items() if not key.startswith(tuple(unused))}
