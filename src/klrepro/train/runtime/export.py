"""Turns the actor's checkpoint into a Hugging Face folder. Under LoRA the folder also holds the adapter."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, TaskType
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from verl.model_merger.base_model_merger import ModelMergerConfig
from verl.model_merger.fsdp_model_merger import FSDPModelMerger

from klrepro.record.scratch import ADAPTER
from klrepro.train.runtime.checkpoint import Adapter, ShardedWeights, read_adapter
from klrepro.train.runtime.export_check import Weights, adapted_weights, check_export, weights_in
from klrepro.util.errors import KlreproError
from klrepro.util.files import flush_to_disk


@dataclass(frozen=True)
class StartingModel:
    folder: Path
    name: str
    """What the adapter's config calls it."""


def export_actor(
    shards: Path,
    target: Path,
    engine: str,
    stop_token_ids: list[int],
    dtype: str = "bfloat16",
    start: StartingModel | None = None,
) -> bool:
    """Returns whether all the weights are finite. A checkpoint of LoRA needs `start`."""
    partial, adapter = target.with_suffix(".partial"), read_adapter(shards)
    for folder in (partial, target):  # of an export that was cut short
        shutil.rmtree(folder, ignore_errors=True)
    try:
        if adapter:
            dtype = "float32"  # added to a weight in bfloat16, most of a small update would round away
            trained = _write_with_adapter(shards, partial, adapter, start)
        else:
            trained = _write_whole(shards, partial, engine, dtype)
        has_own = (partial / "generation_config.json").exists()
        generation = GenerationConfig.from_pretrained(partial) if has_own else GenerationConfig()
        generation.eos_token_id = stop_token_ids
        generation.save_pretrained(partial)
        is_finite = check_export(partial, trained, dtype, stop_token_ids, is_merged=adapter is not None)
        for path in filter(Path.is_file, partial.rglob("*")):
            flush_to_disk(path)
        partial.rename(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return is_finite


def _write_whole(shards: Path, target: Path, engine: str, dtype: str) -> Weights:
    """Returns the weights that the export must have; likewise `_write_with_adapter`."""
    if engine == "megatron":  # its checkpoint already holds the weights in this format
        shutil.copytree(shards / "model/huggingface", target)
        return weights_in(shards / "model/huggingface").items()
    if dtype == "float32":  # verl's merger always rounds to bfloat16
        config = AutoConfig.from_pretrained(shards / "huggingface")
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        model.load_state_dict(dict(ShardedWeights(shards)))
        _save(model, shards, target)
    else:
        folders = {"local_dir": shards, "hf_model_config_path": shards / "huggingface", "target_dir": target}
        settings = ModelMergerConfig("merge", "fsdp", **{key: str(path) for key, path in folders.items()})
        FSDPModelMerger(settings).merge_and_save()
    return ShardedWeights(shards).items()


def _write_with_adapter(shards: Path, target: Path, adapter: Adapter, start: StartingModel | None) -> Weights:
    """The model is merged from the adapter's files, so the check covers those too."""
    if start is None:
        raise KlreproError(f"{shards} holds only an adapter, so its export needs the starting model.")
    config = LoraConfig(
        task_type=TaskType.CAUSAL_LM,
        base_model_name_or_path=start.name,
        r=adapter.rank,
        lora_alpha=adapter.alpha,
        target_modules=adapter.layers,
    )
    config.save_pretrained(str(target / ADAPTER))
    save_file(adapter.weights, target / ADAPTER / "adapter_model.safetensors", {"format": "pt"})
    model = AutoModelForCausalLM.from_pretrained(start.folder, dtype=torch.float32)
    _save(PeftModel.from_pretrained(model, target / ADAPTER, torch_device="cpu").merge_and_unload(), shards, target)
    return adapted_weights(start.folder, adapter)


def _save(model: Any, shards: Path, target: Path) -> None:
    """With the tokenizer, which verl keeps in a checkpoint."""
    model.save_pretrained(target)
    shutil.copytree(shards / "huggingface", target, ignore=shutil.ignore_patterns("config.json"), dirs_exist_ok=True)
