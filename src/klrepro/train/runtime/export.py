"""Turns the actor's shards into a Hugging Face folder, and proves that it loads."""

import shutil
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from verl.model_merger.base_model_merger import ModelMergerConfig
from verl.model_merger.fsdp_model_merger import FSDPModelMerger

from klrepro.util.errors import KlreproError
from klrepro.util.files import flush_to_disk, read_json


def export_actor(shards: Path, target: Path, engine: str, stop_token_ids: list[int], dtype: str = "bfloat16") -> bool:
    """Returns whether all the weights are finite."""
    partial = target.with_suffix(".partial")
    for folder in (partial, target):  # of an export that was cut short
        shutil.rmtree(folder, ignore_errors=True)
    try:
        if dtype == "float32":
            _merge_float32(shards, partial)
        else:
            _merge(shards, partial, engine)
        has_own = (partial / "generation_config.json").exists()
        generation = GenerationConfig.from_pretrained(partial) if has_own else GenerationConfig()
        generation.eos_token_id = stop_token_ids
        generation.save_pretrained(partial)
        is_finite = _reload(partial, stop_token_ids)
        for path in filter(Path.is_file, partial.rglob("*")):
            flush_to_disk(path)
        partial.rename(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return is_finite


def _merge(shards: Path, target: Path, engine: str) -> None:
    if engine == "megatron":  # its checkpoint already holds the weights in this format
        shutil.copytree(shards / "model/huggingface", target)
        return
    folders = {"local_dir": shards, "hf_model_config_path": shards / "huggingface", "target_dir": target}
    FSDPModelMerger(
        ModelMergerConfig("merge", "fsdp", **{key: str(path) for key, path in folders.items()})
    ).merge_and_save()


def _merge_float32(shards: Path, target: Path) -> None:
    """verl's merger always rounds to bfloat16, which loses most of a small update."""
    ranks = read_json(shards / "fsdp_config.json")["world_size"]
    files = (shards / f"model_world_size_{ranks}_rank_{rank}.pt" for rank in range(ranks))
    parts = [torch.load(path, weights_only=False, mmap=True) for path in files]
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(shards / "huggingface"), dtype=torch.float32)
    model.load_state_dict({name: _whole([part[name] for part in parts]) for name in parts[0]})
    model.save_pretrained(target)
    shutil.copytree(shards / "huggingface", target, ignore=shutil.ignore_patterns("config.json"), dirs_exist_ok=True)


def _whole(parts: list[torch.Tensor]) -> torch.Tensor:
    """FSDP2 shards a parameter by its rows, and leaves a buffer whole."""
    shards = [part.to_local() for part in parts if isinstance(part, DTensor)]
    return torch.cat(shards) if shards else parts[0]


def _reload(folder: Path, stop_token_ids: list[int]) -> bool:
    AutoTokenizer.from_pretrained(folder)
    model, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    faults = [name for kind in ("missing_keys", "unexpected_keys", "mismatched_keys") for name in loading[kind]]
    if faults or model.generation_config.eos_token_id != stop_token_ids:
        raise KlreproError(f"The export does not load as it was written: {faults[0] if faults else 'its stop tokens'}.")
    return all(bool(parameter.isfinite().all()) for parameter in model.parameters())
