"""Finds a model's sizes from its config and its weight files, without loading it."""

import functools
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from klrepro.spec.recipe import TINY_MODEL, Model
from klrepro.util.errors import InputError, brief
from klrepro.util.files import JsonObject, read_json

MIN_WIDTH = 256
"""In a narrower model, moving tokens about costs as much as a good part of the products."""
_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_SECONDS_FOR_THE_HUB = 5

_DENSE_TYPES = ("llama", "mistral", "qwen2", "qwen3")
_MATRICES_PER_LAYER = 7  # four of attention, and three of the MLP
_QWEN3_HEAD_SIZE = 128


@dataclass(frozen=True)
class Shape:
    parameters: int
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    vocabulary: int
    tied: bool = field(default=False, compare=False)
    """This is true if the output layer is the embedding."""
    head_size: int | None = field(default=None, compare=False)
    """By default the heads share out the hidden size."""

    @property
    def kv_width(self) -> int:
        """Counts the numbers in the keys of one token in one layer. Its values have as many."""
        return self.kv_heads * (self.head_size or self.hidden // self.heads)

    @property
    def query_width(self) -> int:
        return self.kv_width * self.heads // self.kv_heads

    @property
    def matrices(self) -> list[int]:
        """Counts the elements of each weight matrix, with the output layer last. Biases and norms count as MLP."""
        embedding = self.vocabulary * self.hidden
        embeddings = [embedding] if self.tied else [embedding, embedding]
        query = output = self.hidden * self.query_width
        key = value = self.hidden * self.kv_width
        attention = [query, key, output, value]
        per_layer = (self.parameters - sum(embeddings)) // self.layers
        mlp = (per_layer - sum(attention)) // 3
        return [*attention, mlp, mlp, mlp] * self.layers + embeddings

    def adapter_parameters(self, rank: int) -> int:
        """Counts the parameters of LoRA on every linear layer of the blocks. One side of each is the hidden size."""
        in_the_blocks = self.matrices[: _MATRICES_PER_LAYER * self.layers]
        return sum(rank * (self.hidden + size // self.hidden) for size in in_the_blocks)


class _PublishedSizes(NamedTuple):
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    vocabulary: int
    tied: bool


# These are the packaged studies' models, exact to the parameter.
KNOWN_SHAPES = {
    "Qwen/Qwen2.5-7B": Shape(7_615_616_512, 28, 3584, 28, 4, 152064),
    "Qwen/Qwen2.5-0.5B-Instruct": Shape(494_032_768, 24, 896, 14, 2, 151936, tied=True),
    "HuggingFaceTB/SmolLM2-135M-Instruct": Shape(134_515_008, 30, 576, 9, 3, 49152, tied=True),
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": Shape(1_711_376_384, 24, 2048, 32, 32, 49152, tied=True),
    TINY_MODEL: Shape(260_640, 2, 96, 3, 3, 400, tied=True),
}

# These come from the published configs, by model type, so that the models can be planned offline.
_COMMON_MODELS = {
    "qwen2": {
        "Qwen/Qwen2.5-0.5B": _PublishedSizes(24, 896, 4864, 14, 2, 151936, tied=True),
        "Qwen/Qwen2.5-1.5B": _PublishedSizes(28, 1536, 8960, 12, 2, 151936, tied=True),
        "Qwen/Qwen2.5-3B": _PublishedSizes(36, 2048, 11008, 16, 2, 151936, tied=True),
        "Qwen/Qwen2.5-7B": _PublishedSizes(28, 3584, 18944, 28, 4, 152064, tied=False),
        "Qwen/Qwen2.5-14B": _PublishedSizes(48, 5120, 13824, 40, 8, 152064, tied=False),
        "Qwen/Qwen2.5-32B": _PublishedSizes(64, 5120, 27648, 40, 8, 152064, tied=False),
        "Qwen/Qwen2.5-72B": _PublishedSizes(80, 8192, 29568, 64, 8, 152064, tied=False),
    },
    "qwen3": {
        "Qwen/Qwen3-0.6B": _PublishedSizes(28, 1024, 3072, 16, 8, 151936, tied=True),
        "Qwen/Qwen3-1.7B": _PublishedSizes(28, 2048, 6144, 16, 8, 151936, tied=True),
        "Qwen/Qwen3-4B": _PublishedSizes(36, 2560, 9728, 32, 8, 151936, tied=True),
        "Qwen/Qwen3-8B": _PublishedSizes(36, 4096, 12288, 32, 8, 151936, tied=False),
        "Qwen/Qwen3-14B": _PublishedSizes(40, 5120, 17408, 40, 8, 151936, tied=False),
        "Qwen/Qwen3-32B": _PublishedSizes(64, 5120, 25600, 64, 8, 151936, tied=False),
    },
    "llama": {
        "meta-llama/Llama-3.2-1B": _PublishedSizes(16, 2048, 8192, 32, 8, 128256, tied=True),
        "meta-llama/Llama-3.2-3B": _PublishedSizes(28, 3072, 8192, 24, 8, 128256, tied=True),
        "meta-llama/Meta-Llama-3-8B": _PublishedSizes(32, 4096, 14336, 32, 8, 128256, tied=False),
        "meta-llama/Llama-3.1-8B": _PublishedSizes(32, 4096, 14336, 32, 8, 128256, tied=False),
        "meta-llama/Meta-Llama-3-70B": _PublishedSizes(80, 8192, 28672, 64, 8, 128256, tied=False),
        "meta-llama/Llama-3.1-70B": _PublishedSizes(80, 8192, 28672, 64, 8, 128256, tied=False),
        "meta-llama/Llama-3.3-70B": _PublishedSizes(80, 8192, 28672, 64, 8, 128256, tied=False),
    },
}


def shape_of(model: Model) -> Shape | None:
    """Returns None if the model's config cannot be had. Its shape is then read from its folder when a run starts."""
    if folder := model.local_folder():
        return read_shape(folder)
    if model.name in KNOWN_SHAPES:
        return KNOWN_SHAPES[model.name]
    config = common_config(model.name) or _hub_config(model.name, model.revision)
    return shape_in(config) if config else None


def read_shape(folder: Path) -> Shape | None:
    """Reads the shape of a model on disk, and counts its parameters in its weight files."""
    config_file = folder / "config.json"
    config = read_json(config_file) if config_file.is_file() else {}
    parameters = sum(_count_parameters(path) for path in weight_files(folder))
    return shape_in(config, parameters) if parameters else None


def shape_in(config: Mapping[str, Any], parameters: int | None = None) -> Shape | None:
    """Reads a shape from a config of transformers.

    Returns None if it names its sizes in other words than Qwen's and Llama's, or if `parameters` is not given and
    cannot be worked out.
    """
    head_size = config.get("head_dim")
    heads = config.get("num_attention_heads", 0)
    shape = Shape(
        parameters=0,
        layers=config.get("num_hidden_layers", 0),
        hidden=config.get("hidden_size", 0),
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        vocabulary=config.get("vocab_size", 0),
        tied=bool(config.get("tie_word_embeddings")),
        head_size=head_size if isinstance(head_size, int) else None,
    )
    sizes = (shape.layers, shape.hidden, shape.heads, shape.kv_heads, shape.vocabulary)
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        return None
    parameters = parameters or _dense_parameters(shape, config)
    return replace(shape, parameters=parameters) if parameters else None


def common_config(name: str) -> dict[str, int | bool | str] | None:
    """Returns the sizes of a well-known model, as a config of transformers. An instruct model has those of its base."""
    base = re.sub(r"-(Instruct|Base)$", "", name)
    for model_type, models in _COMMON_MODELS.items():
        if base in models:
            return _as_config(models[base], model_type)
    return None


def weight_files(folder: Path) -> list[Path]:
    """Lists the weight files that transformers reads.

    There may be others: some repositories hold the weights once more, as consolidated.safetensors.
    """
    if (folder / _SINGLE_FILE).is_file():
        return [folder / _SINGLE_FILE]
    if (folder / _INDEX_FILE).is_file():
        return _shards(folder)
    others = sorted(path.name for path in folder.glob("*.safetensors"))
    if others:
        raise InputError(f"The model folder {folder} has {others[0]}, but no {_INDEX_FILE}. Download it again.")
    return []


def _as_config(sizes: _PublishedSizes, model_type: str) -> dict[str, int | bool | str]:
    config: dict[str, int | bool | str] = {
        "num_hidden_layers": sizes.layers,
        "hidden_size": sizes.hidden,
        "intermediate_size": sizes.intermediate,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.kv_heads,
        "vocab_size": sizes.vocabulary,
        "tie_word_embeddings": sizes.tied,
        "model_type": model_type,
    }
    if model_type == "qwen3":
        config["head_dim"] = _QWEN3_HEAD_SIZE
    return config


@functools.cache
def _hub_config(name: str, revision: str) -> JsonObject | None:
    """Reads a config from the hub's cache, or else from the hub.

    Returns None if neither has it, or if the install lacks the hub's client.
    """
    try:
        from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

        path = try_to_load_from_cache(name, "config.json", revision=revision)
        if not isinstance(path, str):
            # A download tries again and again. This asks once, so that a plan without a network does not wait.
            get_hf_file_metadata(hf_hub_url(name, "config.json", revision=revision), timeout=_SECONDS_FOR_THE_HUB)
            path = hf_hub_download(name, "config.json", revision=revision)
        return read_json(Path(path))
    except Exception:  # the hub's client raises a dozen unrelated types
        return None


def _dense_parameters(shape: Shape, config: Mapping[str, Any]) -> int | None:
    """Counts the parameters of a dense model, without biases and norms, which are under a thousandth of them."""
    intermediate = config.get("intermediate_size")
    if config.get("model_type") not in _DENSE_TYPES or not isinstance(intermediate, int):
        return None
    attention = 2 * shape.hidden * (shape.query_width + shape.kv_width)
    mlp = 3 * shape.hidden * intermediate
    embedding = shape.hidden * shape.vocabulary
    output_layer = 0 if shape.tied else embedding
    return shape.layers * (attention + mlp) + embedding + output_layer


def _shards(folder: Path) -> list[Path]:
    shard_of_weight = read_json(folder / _INDEX_FILE).get("weight_map")
    names = list(shard_of_weight.values()) if isinstance(shard_of_weight, dict) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise InputError(f"{folder / _INDEX_FILE} is damaged: it lists no shards. Download it again.")
    shards = [folder / name for name in sorted(set(names))]
    missing = [shard.name for shard in shards if not shard.is_file()]
    if missing:
        raise InputError(
            f"The model folder {folder} lacks {len(missing)} of the {len(shards)} shards in its index, such as "
            f"{missing[0]}. Download it again."
        )
    return shards


def _count_parameters(path: Path) -> int:
    """Reads only the header of a safetensors file: its length in 8 bytes, and then JSON."""
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        header = file.read(min(header_bytes, _MAX_HEADER_BYTES))
    try:
        return sum(math.prod(entry["shape"]) for name, entry in json.loads(header).items() if name != "__metadata__")
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"{path} is not a safetensors file ({brief(error)}). Download it again.") from None
