"""Turns what any release stored into what today's code reads. No other code knows that there were older records.

Files are never changed, since their checksums cover them as they were written. Each function returns a view.
"""

import copy
from collections.abc import Mapping
from typing import Any

from klrepro.spec.load import RESERVED_NAMES, load_packaged_study
from klrepro.util.files import JsonObject

STORED_ONLY_IF_SET: Mapping[str, object] = {
    "label": None,
    "advantage": None,
    "advantage_sha256": None,
    "loss": None,
    "loss_sha256": None,
    "parameters": {},
    "verl_sha256": None,
}
"""A record leaves these keys out while they have these values, so an arm without them keeps its config's hash."""

ADDED_RECIPE_KEYS: Mapping[str, object] = {
    **STORED_ONLY_IF_SET,
    "model.chat_template_arguments": {},
    "data.shots": 0,
    "data.prompt": "verl",
    "data.system": None,
    "data.grader": "number",
    "data.grader_sha256": None,
    "data.skip_faulty": False,
    "data.source": None,
    "data.test_source": None,
    "data.question_column": "question",
    "data.answer_column": "answer",
    "data.solution_column": None,
    "data.sha256": None,
    "eval_every": None,
    "eval_only": False,
    "precision": "auto",
    "arithmetic": "native",
    "format_score": 0.0,
    "reward": "strict",
    "reward_sha256": None,
    "critic.head_std": None,
    "lora.rank": 0,
    "lora.alpha": 16,
    "rollout.engine": "auto",
    "running.max_save_share": 0.1,
    "running.baseline_shots": 4,
    "running.samples": 0,
    "running.transfer": False,
    "running.export_problems": None,
    "running.hide_test": False,
    "running.threads": None,
    "running.dynamic_batches": "auto",
    "running.offload_optimizers": "auto",
    "running.fused_kernels": None,
    "running.attention": "auto",
    "running.gradient_checkpointing": "auto",
    "running.shared_prefixes": "auto",
    "running.concurrent_answers": None,
    "running.vllm_runner": "auto",
    "running.fork_workers": True,
}
"""The keys that the first release lacked, each with the value that says what a run without it did."""

# Packaged studies have given these keys other values since they were added.
_KEPT_BY_A_BEGUN_STUDY = ("arithmetic", "eval_every")
_ADDED_MANIFEST_FIELDS = {
    "prompt": 'Let\'s think step by step and output the final answer after "####".',
    "scorer_version": 1,
}
_MOVED_MODULES = {
    "pkg://klrepro.train.dataset": "pkg://klrepro.verl.runtime.dataset",
    "pkg://klrepro.train.replay": "pkg://klrepro.verl.runtime.replay",
    "pkg://klrepro.train.reward": "pkg://klrepro.verl.runtime.rewarder",
}


def upgrade_manifest(stored: JsonObject) -> JsonObject:
    """Fills in the added fields. The config stays as it was stored, since `config_hash` covers it."""
    manifest = _ADDED_MANIFEST_FIELDS | stored
    hardware = manifest.get("hardware")
    if isinstance(hardware, dict):
        manifest["hardware"] = {"device": "cuda" if hardware.get("gpus") else "cpu"} | hardware
    return manifest


def upgrade_recipe(stored: JsonObject) -> JsonObject:
    recipe = copy.deepcopy(stored)
    for key, value in ADDED_RECIPE_KEYS.items():
        section, _, name = key.rpartition(".")
        holder = recipe.setdefault(section, {}) if section else recipe
        if isinstance(holder, dict):  # otherwise the record is damaged, which its validation will say
            holder.setdefault(name, copy.copy(value))
    return recipe


def upgrade_verl_config(stored: Any) -> Any:
    """Names today's modules in the place of those that have moved."""
    if isinstance(stored, dict):
        return {key: upgrade_verl_config(value) for key, value in stored.items()}
    if isinstance(stored, str):
        return _MOVED_MODULES.get(stored, stored)
    return stored


def settings_to_go_on_with(stored_recipe: JsonObject) -> dict[str, object]:
    """The settings under which a packaged study continues as the release that began it had it."""
    return {key: ADDED_RECIPE_KEYS[key] for key in _KEPT_BY_A_BEGUN_STUDY if key not in stored_recipe}


def upgrade_launch_note(stored: JsonObject) -> JsonObject:
    """Fills in the added field of the note that a killed command has left in scratch."""
    return {"shared_files": []} | stored


def upgrade_report_options(study: str, stored: JsonObject) -> JsonObject:
    """A run of a packaged study that did not record what its report asks takes that from the study's file."""
    if stored.get("question") or study not in RESERVED_NAMES:
        return stored
    packaged = load_packaged_study(study).report
    return stored | packaged.model_dump(include={"question", "sections", "about_the_post"})
