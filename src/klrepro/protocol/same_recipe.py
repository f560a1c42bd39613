"""The runs of an arm are averaged, so they may differ only in their seed and in what leaves the maths alone."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from klrepro.protocol.rules import load_protocol
from klrepro.protocol.scope import harmless_among
from klrepro.recipe.load import flatten
from klrepro.record.manifest import Manifest

# The model and the problems are compared by their digests, and the loss is the same at any number of ranks.
_COMPARED_ELSEWHERE = {"model.revision", "hardware.ranks"}


def mixed_recipes(manifests: Mapping[Path, Manifest]) -> Iterator[str]:
    """`manifests` are those of one study, by folder."""
    firsts: dict[str, Path] = {}
    for folder, manifest in manifests.items():
        first = firsts.setdefault(manifest.arm, folder)
        if differences := _differences(manifests[first], manifest):
            yield f"{first} and {folder} are no seeds of one recipe, so they cannot be averaged: {differences}."


def _differences(first: Manifest, second: Manifest) -> str:
    if first.config["recipe"] == second.config["recipe"]:
        return ""
    one, other = _settings(first), _settings(second)
    keys = {key for key in one | other if one.get(key) != other.get(key)} - _COMPARED_ELSEWHERE
    harmless = harmless_among(keys, load_protocol())
    if one["algorithm"] not in ("ppo", "reinforce_pp"):  # the protocol's list is for arms that draw one sample
        harmless.discard("grpo.samples")
    if one["lora.rank"]:  # and that have no adapter
        harmless.discard("lora.alpha")
    return "; ".join(f"{key} is {one.get(key)} and {other.get(key)}" for key in sorted(keys - harmless))


def _settings(manifest: Manifest) -> dict[str, Any]:
    recipe = manifest.recipe()
    settings = dict(flatten(recipe.model_dump())) | {"precision": recipe.dtype, "rollout.engine": recipe.rollout_engine}
    settings.pop("verl", None)  # that key is there only while the section is empty
    return settings
