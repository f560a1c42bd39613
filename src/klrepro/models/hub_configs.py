"""The config.json of a hub model, without its weights."""

import contextlib
import functools
import re
from pathlib import Path
from typing import Any

from klrepro.util.files import read_json

_KEYS = (
    *("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"),
    *("vocab_size", "tie_word_embeddings"),
)
# From the published configs, so that these models can be planned offline.
_COMMON = {
    "qwen2": {
        "Qwen/Qwen2.5-0.5B": (24, 896, 4864, 14, 2, 151936, True),
        "Qwen/Qwen2.5-1.5B": (28, 1536, 8960, 12, 2, 151936, True),
        "Qwen/Qwen2.5-3B": (36, 2048, 11008, 16, 2, 151936, True),
        "Qwen/Qwen2.5-7B": (28, 3584, 18944, 28, 4, 152064, False),
        "Qwen/Qwen2.5-14B": (48, 5120, 13824, 40, 8, 152064, False),
        "Qwen/Qwen2.5-32B": (64, 5120, 27648, 40, 8, 152064, False),
        "Qwen/Qwen2.5-72B": (80, 8192, 29568, 64, 8, 152064, False),
    },
    "qwen3": {
        "Qwen/Qwen3-0.6B": (28, 1024, 3072, 16, 8, 151936, True),
        "Qwen/Qwen3-1.7B": (28, 2048, 6144, 16, 8, 151936, True),
        "Qwen/Qwen3-4B": (36, 2560, 9728, 32, 8, 151936, True),
        "Qwen/Qwen3-8B": (36, 4096, 12288, 32, 8, 151936, False),
        "Qwen/Qwen3-14B": (40, 5120, 17408, 40, 8, 151936, False),
        "Qwen/Qwen3-32B": (64, 5120, 25600, 64, 8, 151936, False),
    },
    "llama": {
        "meta-llama/Llama-3.2-1B": (16, 2048, 8192, 32, 8, 128256, True),
        "meta-llama/Llama-3.2-3B": (28, 3072, 8192, 24, 8, 128256, True),
        "meta-llama/Meta-Llama-3-8B": (32, 4096, 14336, 32, 8, 128256, False),
        "meta-llama/Llama-3.1-8B": (32, 4096, 14336, 32, 8, 128256, False),
        "meta-llama/Meta-Llama-3-70B": (80, 8192, 28672, 64, 8, 128256, False),
        "meta-llama/Llama-3.1-70B": (80, 8192, 28672, 64, 8, 128256, False),
        "meta-llama/Llama-3.3-70B": (80, 8192, 28672, 64, 8, 128256, False),
    },
}
_QWEN3_HEAD_SIZE = 128
_SECONDS_FOR_THE_HUB = 5


def common_config(name: str) -> dict[str, Any] | None:
    """The sizes of a well-known model. An instruct model has those of its base."""
    base = re.sub(r"-(Instruct|Base)$", "", name)
    for kind, models in _COMMON.items():
        if base in models:
            config = dict(zip(_KEYS, models[base], strict=True)) | {"model_type": kind}
            return config | ({"head_dim": _QWEN3_HEAD_SIZE} if kind == "qwen3" else {})
    return None


@functools.cache
def hub_config(name: str, revision: str) -> dict[str, Any] | None:
    """From the hub's cache, or else from the hub. None if neither has it, or the install lacks the hub's client."""
    with contextlib.suppress(Exception):  # the hub's client raises a dozen unrelated types
        from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

        path = try_to_load_from_cache(name, "config.json", revision=revision)
        if not isinstance(path, str):
            # A download tries again and again. This asks once, so that a plan without a network does not wait.
            get_hf_file_metadata(hf_hub_url(name, "config.json", revision=revision), timeout=_SECONDS_FOR_THE_HUB)
            path = hf_hub_download(name, "config.json", revision=revision)
        return read_json(Path(path))
    return None
