"""Whether a study is the experiment that a claim is about."""

from klrepro.analysis.protocol import Protocol, Scope
from klrepro.analysis.study import Study
from klrepro.recipe.load import flatten
from klrepro.record.manifest import Manifest

# They change what is learnt. The protocol cannot name them: every stored run holds its hash.
_YOUNGER_THAN_THE_PROTOCOL = {"data.shots": 0, "format_score": 0.0}


def why_out_of_scope(study: Study, scope: Scope) -> str | None:
    first = study.first
    if (first.study, first.base) != (scope.study, scope.base):
        return f"It takes {_name(scope.study, scope.base)}, and this is {_name(first.study, first.base)}."
    if (first.model.name, first.dataset.name) != (scope.model, scope.dataset):
        return f"It is about {scope.model} on {scope.dataset}, and this is {first.model.name} on {first.dataset.name}."
    for arm in scope.arms:
        manifests = [run.manifest for run in study.runs if run.manifest.arm == arm]
        if not manifests:
            return f"The arm {arm} was not run."
        for manifest in manifests:
            if changed := _changed_settings(manifest, scope, study.protocol):
                return f"The recipe was changed: {', '.join(changed)}."
            if len(manifest.hardware["gpus"]) != scope.gpus:
                return f"It is about {scope.gpus} GPUs, and this ran on {len(manifest.hardware['gpus'])}."
    return None


def why_too_early(study: Study, scope: Scope) -> str | None:
    """Judging the seeds that happen to be done would let a study end when it looks right."""
    unfinished = [(run.manifest.arm, run.manifest.seed) for run in study.runs if not run.has_ended]
    waiting = (
        f"Seed {seed} of {arm} is unfinished." for arm, seed in unfinished + study.not_started if arm in scope.arms
    )
    return next(waiting, None)


def _changed_settings(manifest: Manifest, scope: Scope, protocol: Protocol) -> list[str]:
    """The manifest's own list misses an edit to the recipe files, so the recipe is held to the protocol's too."""
    recipe = _YOUNGER_THAN_THE_PROTOCOL | dict(flatten(manifest.config["recipe"]))
    pinned = _YOUNGER_THAN_THE_PROTOCOL | protocol.recipe | scope.arms[manifest.arm]
    changed = {key for key, value in pinned.items() if recipe.get(key) != value} | set(manifest.changes)
    return sorted(changed - set(protocol.harmless_changes))


def _name(study: str, base: str | None) -> str:
    return f"the sweep '{study}' over '{base}'" if base else f"the study '{study}'"
