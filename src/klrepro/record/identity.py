"""Each run must be what its folder says, and no other run's copy."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from klrepro.recipe.load import flatten
from klrepro.record.history import History
from klrepro.record.manifest import Manifest
from klrepro.util.digests import digest_of_value
from klrepro.util.paths import run_folder

_SEED_KEYS = ("data.seed", "actor_rollout_ref.actor.data_loader_seed", "critic.data_loader_seed")
_STARTED_AS = ("run_id", "arm", "seed", "protocol_hash", "scorer_version")


def identity_faults(manifests: Mapping[Path, Manifest]) -> Iterator[str]:
    """`manifests` are those of one study, by folder."""
    owners: dict[tuple[str, str], Path] = {}
    for folder, manifest in manifests.items():
        if folder.parts[-2:] != run_folder(manifest.arm, manifest.seed).parts:
            yield f"{folder}: it is the run {manifest.arm}, seed {manifest.seed}, in another run's folder."
            continue
        if others := _seeds_in_config(manifest) - {manifest.seed}:
            yield f"{folder}: its manifest says seed {manifest.seed}, and its config has seed {others.pop()}."
        marks = {"run_id": manifest.run_id}
        if manifest.seconds is not None:  # even a run that repeats bit for bit has timings of its own
            marks["files"] = digest_of_value(manifest.files)
        for mark in marks.items():
            if owners.setdefault(mark, folder) != folder:
                yield f"{folder} has the same {mark[0]} as {owners[mark]}, so one is a copy."


def started_as(manifest: Manifest) -> dict[str, object]:
    """The start event repeats these, since the events have a checksum and the manifest has none."""
    return {key: getattr(manifest, key) for key in _STARTED_AS}


def start_faults(manifest: Manifest, history: History) -> Iterator[str]:
    start = history.last("start") or {}
    for key, value in started_as(manifest).items():
        if start.get(key, value) != value:
            yield f"its {key} is {value}, and the run started with {start[key]}."


def _seeds_in_config(manifest: Manifest) -> set[object]:
    verl = dict(flatten(manifest.config.get("verl", {})))
    overridden = {key.lstrip("+") for key in manifest.config.get("recipe", {}).get("verl", {})}
    return {verl[key] for key in _SEED_KEYS if key in verl and key not in overridden}
