"""A model's sizes, without loading it."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path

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

    @property
    def matrices(self) -> list[int]:
        """The elements of each weight matrix, with the output layer last. Biases and norms count as MLP."""
        embeddings = [self.vocabulary * self.hidden] * (1 if self.tied else 2)
        attention = [self.hidden**2, self.hidden**2 * self.kv_heads // self.heads] * 2
        mlp = ((self.parameters - sum(embeddings)) // self.layers - sum(attention)) // 3
        return [*attention, mlp, mlp, mlp] * self.layers + embeddings

    def adapter_parameters(self, rank: int) -> int:
        """Of LoRA on every linear layer of the blocks. One side of each is the hidden size."""
        return sum(rank * (self.hidden + size // self.hidden) for size in self.matrices[: 7 * self.layers])


# From the published configs, so that a plan needs no download.
KNOWN_SHAPES = {
    "Qwen/Qwen2.5-7B": Shape(7_615_616_512, 28, 3584, 28, 4, 152064),
    "Qwen/Qwen2.5-0.5B-Instruct": Shape(494_032_768, 24, 896, 14, 2, 151936, tied=True),
    "HuggingFaceTB/SmolLM2-135M-Instruct": Shape(134_515_008, 30, 576, 9, 3, 49152, tied=True),
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": Shape(1_711_376_384, 24, 2048, 32, 32, 49152, tied=True),
    MINI_MODEL: Shape(260_640, 2, 96, 3, 3, 400, tied=True),
}
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit


def shape_of(model: Model) -> Shape | None:
    """None for another hub model. Its shape is read from its folder when a run starts."""
    folder = model.local_folder()
    return read_shape(folder) if folder else KNOWN_SHAPES.get(model.name)


def read_shape(folder: Path) -> Shape | None:
    """None also if the config names its sizes in other words than Qwen's and Llama's."""
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    heads = config.get("num_attention_heads")
    sizes = [config.get("num_hidden_layers"), config.get("hidden_size"), heads]
    sizes += [config.get("num_key_value_heads") or heads, config.get("vocab_size")]
    known = [size for size in sizes if isinstance(size, int) and size > 0]
    parameters = sum(map(_count_parameters, folder.glob("*.safetensors")))
    if not (parameters and known == sizes):
        return None
    layers, hidden, heads, kv_heads, vocabulary = known
    return Shape(parameters, layers, hidden, heads, kv_heads, vocabulary, bool(config.get("tie_word_embeddings")))


def _count_parameters(path: Path) -> int:
    with path.open("rb") as file:
        header = file.read(min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES))
    try:
        return sum(math.prod(entry["shape"]) for name, entry in json.loads(header).items() if name != "__metadata__")
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"{path} is not a safetensors file ({brief(error)}). Download it again.") from None
