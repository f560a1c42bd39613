"""Decides whether a study, planned or run, is the experiment that a claim is about."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from klrepro.record.manifest import Manifest
from klrepro.record.upgrade import ADDED_RECIPE_KEYS
from klrepro.results.claims.protocol import Protocol, Scope
from klrepro.spec.recipe import Recipe
from klrepro.verl.config.sameness import settings_in_effect

_AUTO_ON_GPUS = {"rollout.engine": "vllm", "precision": "bfloat16"}


@dataclass(frozen=True)
class Setup:
    """What decides whether a run is in a claim's scope."""

    study: str
    base: str | None
    arm: str
    model: str
    recipe: Recipe
    changes: Sequence[str]
    gpus: int
    prompt: str
    problems: str | None
    """The digest of the problems. A plan does not know it yet."""

    @classmethod
    def of(cls, manifest: Manifest) -> "Setup":
        return cls(
            study=manifest.study,
            base=manifest.base,
            arm=manifest.arm,
            model=manifest.model.name,
            recipe=manifest.recipe,
            changes=manifest.changes,
            gpus=len(manifest.hardware.gpus),
            prompt=manifest.prompt,
            problems=manifest.dataset.revision,
        )


def find_obstacle(setups: Sequence[Setup], scope: Scope, protocol: Protocol) -> str | None:
    """Gives the first reason why these runs do not test a claim. The first of `setups` stands for what all share."""
    first = setups[0]
    if first.study != scope.study or first.base != scope.base:
        return f"It takes {_name(scope.study, scope.base)}, and this is {_name(first.study, first.base)}."
    if first.model != scope.model or first.recipe.data.name != scope.dataset:
        return f"It is about {scope.model} on {scope.dataset}, and this is {first.model} on {first.recipe.data.name}."
    for arm in scope.arms:
        arm_setups = [setup for setup in setups if setup.arm == arm]
        if not arm_setups:
            return f"The arm {arm} was not run."
        for setup in arm_setups:
            if obstacle := _obstacle_in_run(setup, scope, protocol):
                return obstacle
    return None


def harmless_among(keys: Iterable[str], protocol: Protocol) -> set[str]:
    """Keeps the keys that the protocol lets a run change.

    This reads the protocol's own list, and not the recipe's tags, since a run is judged by the rules it was made under.
    """
    return {key for key in keys if _is_harmless(key, protocol)}


def _is_harmless(key: str, protocol: Protocol) -> bool:
    without_plus = key.replace("verl.+", "verl.")
    return any(fnmatchcase(without_plus, pattern) for pattern in protocol.harmless_changes)


def _obstacle_in_run(setup: Setup, scope: Scope, protocol: Protocol) -> str | None:
    changed = _forfeiting_settings(setup, scope, protocol)
    if changed:
        return f"The recipe was changed: {', '.join(changed)}."
    has_enough_gpus = setup.gpus == scope.gpus or (scope.any_gpus and setup.gpus > 0)
    if not has_enough_gpus:
        return f"It is about {scope.gpus} GPUs, and this ran on {setup.gpus}."
    if protocol.prompt is not None and setup.prompt != protocol.prompt:
        return "The prompt was changed."
    are_both_known = protocol.problems is not None and setup.problems is not None
    if are_both_known and setup.problems != protocol.problems:
        return "The problems or their prompts are not the protocol's."
    return None


def _forfeiting_settings(setup: Setup, scope: Scope, protocol: Protocol) -> list[str]:
    """Lists the changed settings that put a run outside the claim.

    The user's own list of changes misses an edit to the recipe files, so the recipe is held to the protocol's too.
    """
    settings = _as_a_protocol_writes_it(setup.recipe)
    # A key that is younger than the protocol must do what runs did before it existed.
    pinned = dict(ADDED_RECIPE_KEYS) | protocol.recipe | scope.arms[setup.arm]
    changed = set(setup.changes)
    changed |= {key for key, value in pinned.items() if settings.get(key) != value}
    changed |= {key for key in settings if key.startswith("verl.")}
    changed = {key for key in changed if not key.startswith("running.")}  # those are free under any protocol
    changed.discard("label")
    if scope.any_gpus:
        changed.discard("hardware.ranks")
    return sorted(changed - harmless_among(changed, protocol))


def _as_a_protocol_writes_it(recipe: Recipe) -> Mapping[str, object]:
    """Gives the recipe by dotted key, with 'auto' in the place of what that stands for on GPUs."""
    settings = settings_in_effect(recipe)
    for key, usual in _AUTO_ON_GPUS.items():
        if settings[key] == usual or recipe.hardware.device != "cuda":
            settings[key] = "auto"
    if not recipe.verl:
        settings["verl"] = {}  # a protocol may pin the whole section as empty
    return settings


def _name(study: str, base: str | None) -> str:
    return f"the sweep '{study}' over '{base}'" if base else f"the study '{study}'"
