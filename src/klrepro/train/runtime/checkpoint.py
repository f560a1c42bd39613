"""Reads the actor's weights from one of verl's FSDP checkpoints, outside the trainer."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor

from klrepro.util.files import read_json

_PEFT_PREFIX = "base_model.model."


class ShardedWeights(Mapping[str, torch.Tensor]):
    """Joins a tensor only when it is asked for, so a large model is never in memory whole."""

    def __init__(self, folder: Path) -> None:
        ranks = read_json(folder / "fsdp_config.json")["world_size"]
        files = (folder / f"model_world_size_{ranks}_rank_{rank}.pt" for rank in range(ranks))
        self._by_rank = [torch.load(path, map_location="cpu", weights_only=False, mmap=True) for path in files]

    def __getitem__(self, name: str) -> torch.Tensor:
        """FSDP shards a parameter by its rows along the mesh's last axis, and leaves a buffer whole."""
        first = self._by_rank[0][name]
        if not isinstance(first, DTensor):
            return first
        return torch.cat([weights[name].to_local() for weights in self._by_rank[: first.device_mesh.shape[-1]]])

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_rank[0])

    def __len__(self) -> int:
        return len(self._by_rank[0])


@dataclass(frozen=True)
class Adapter:
    rank: int
    alpha: int
    weights: dict[str, torch.Tensor]
    """By the names of PEFT's files."""

    @property
    def layers(self) -> list[str]:
        """The adapted ones, by their names in the plain model."""
        return sorted({name.removeprefix(_PEFT_PREFIX).partition(".lora_")[0] for name in self.weights})

    def update_of(self, layer: str) -> torch.Tensor:
        """What the adapter adds to that layer's weight."""
        a, b = (self.weights[f"{_PEFT_PREFIX}{layer}.lora_{factor}.weight"].float() for factor in "AB")
        return self.alpha / self.rank * (b @ a)


def read_adapter(folder: Path) -> Adapter | None:
    """None for a checkpoint of full training."""
    note = folder / "lora_train_meta.json"
    if not note.exists():
        return None
    settings, weights = read_json(note), ShardedWeights(folder)
    trained = {name.replace(".default.", "."): weights[name] for name in weights if ".lora_" in name}
    return Adapter(settings["r"], settings["lora_alpha"], trained)
