"""A model's sizes, without loading it."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from klrepro.models.files import weight_files
from klrepro.models.hub_configs import common_config, hub_config
from klrepro.recipe.schema import MINI_MODEL, Model
from klrepro.util.errors import InputError, brief
from klrepro.util.files import read_json


@dataclass(frozen=True)
class Shape:
    parameters: int
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    vocabulary: int
    tied: bool = field(default=False, compare=False)
    """Whether the output layer is the embedding."""
    head_size: int | None = field(default=None, compare=False)
    """By default the heads share out the hidden size."""

    @property
    def kv_width(self) -> int:
        """The keys of one token in one layer; likewise its values."""
        return self.kv_heads * (self.head_size or self.hidden // self.heads)

    @property
    def matrices(self) -> list[int]:
        """The elements of each weight matrix, with the output layer last. Biases and norms count as MLP."""
        embeddings = [self.vocabulary * self.hidden] * (1 if self.tied else 2)
        attention = [self.hidden * self.kv_width * self.heads // self.kv_heads, self.hidden * self.kv_width] * 2
        mlp = ((self.parameters - sum(embeddings)) // self.layers - sum(attention)) // 3
        return [*attention, mlp, mlp, mlp] * self.layers + embeddings

    def adapter_parameters(self, rank: int) -> int:
        """Of LoRA on every linear layer of the blocks. One side of each is the hidden size."""
        return sum(rank * (self.hidden + size // self.hidden) for size in self.matrices[: 7 * self.layers])


# The packaged studies' models, to the parameter.
KNOWN_SHAPES = {
    "Qwen/Qwen2.5-7B": Shape(7_615_616_512, 28, 3584, 28, 4, 152064),
    "Qwen/Qwen2.5-0.5B-Instruct": Shape(494_032_768, 24, 896, 14, 2, 151936, tied=True),
    "HuggingFaceTB/SmolLM2-135M-Instruct": Shape(134_515_008, 30, 576, 9, 3, 49152, tied=True),
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": Shape(1_711_376_384, 24, 2048, 32, 32, 49152, tied=True),
    MINI_MODEL: Shape(260_640, 2, 96, 3, 3, 400, tied=True),
}
_DENSE_TYPES = ("llama", "mistral", "qwen2", "qwen3")
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit


def shape_of(model: Model) -> Shape | None:
    """None if its config cannot be had. The shape is then read from the model's folder when a run starts."""
    if folder := model.local_folder():
        return read_shape(folder)
    if model.name in KNOWN_SHAPES:
        return KNOWN_SHAPES[model.name]
    config = common_config(model.name) or hub_config(model.name, model.revision)
    return shape_in(config) if config else None


def read_shape(folder: Path) -> Shape | None:
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    parameters = sum(map(_count_parameters, weight_files(folder)))
    return shape_in(config, parameters) if parameters else None


def shape_in(config: Mapping[str, Any], parameters: int | None = None) -> Shape | None:
    """None if it names its sizes in other words than Qwen's and Llama's, or if `parameters` cannot be worked out."""
    heads = config.get("num_attention_heads")
    sizes = [config.get("num_hidden_layers"), config.get("hidden_size"), heads]
    sizes += [config.get("num_key_value_heads") or heads, config.get("vocab_size")]
    known = [size for size in sizes if isinstance(size, int) and size > 0]
    if known != sizes:
        return None
    layers, hidden, heads, kv_heads, vocabulary = known
    tied, head_size = bool(config.get("tie_word_embeddings")), config.get("head_dim")
    shape = Shape(
        0, layers, hidden, heads, kv_heads, vocabulary, tied, head_size if isinstance(head_size, int) else None
    )
    parameters = parameters or _dense_parameters(shape, config)
    return replace(shape, parameters=parameters) if parameters else None


def _dense_parameters(shape: Shape, config: Mapping[str, Any]) -> int | None:
    """Without biases and norms, which are under a thousandth of them."""
    if config.get("model_type") not in _DENSE_TYPES or not isinstance(config.get("intermediate_size"), int):
        return None
    attention = 2 * (shape.kv_width + shape.kv_width * shape.heads // shape.kv_heads)
    a_layer = shape.hidden * (attention + 3 * config["intermediate_size"])
    return shape.layers * a_layer + shape.hidden * shape.vocabulary * (1 if shape.tied else 2)


def _count_parameters(path: Path) -> int:
    with path.open("rb") as file:
        header = file.read(min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES))
    try:
        return sum(math.prod(entry["shape"]) for name, entry in json.loads(header).items() if name != "__metadata__")
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"{path} is not a safetensors file ({brief(error)}). Download it again.") from None
