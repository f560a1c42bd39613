"""Gets a starting model onto the disk, and learns from it what a run needs to know."""

import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from klrepro.data.problems import Problem, Splits
from klrepro.errors import InputError, brief
from klrepro.files import digest_of_file, digest_of_value, locked, read_json
from klrepro.paths import PREPARED
from klrepro.recipe.schema import MINI_MODEL, Model

_MODEL_FILES = ("*.json", "*.safetensors", "*.txt", "*.jinja", "*.model")
_HOW_TO_SUPPLY = "Pass model=DIR, where DIR holds the model's config.json, tokenizer and safetensors files."


@dataclass(frozen=True)
class PreparedModel:
    folder: Path
    revision: str
    """The hub's commit, or a digest of the files."""


def quiet_hub(progress_bars: bool) -> None:
    """Before the hub's libraries are imported: no telemetry, and no chatter."""
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0", TRANSFORMERS_VERBOSITY="error")
    if not progress_bars:
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"


def prepare_model(model: Model, report: Callable[[str], None]) -> PreparedModel:
    """Downloads or trains the model unless that has been done."""
    folder = model.local_folder()
    if model.name == MINI_MODEL:
        folder = _mini_model(report)
    if folder is None:
        snapshot = _download(model)
        return PreparedModel(snapshot, snapshot.name)
    check_folder(folder)
    digests = {path.name: digest_of_file(path) for pattern in _MODEL_FILES for path in folder.glob(pattern)}
    return PreparedModel(folder, f"sha256:{digest_of_value(digests)}")


def check_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise InputError(f"The model folder {folder} does not exist. {_HOW_TO_SUPPLY}")
    for pattern in ("config.json", "*.safetensors"):
        if not any(folder.glob(pattern)):
            raise InputError(f"The model folder {folder} has no {pattern}. {_HOW_TO_SUPPLY}")


def load_tokenizer(folder: Path, needs_chat_template: bool = True) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder)
    except Exception as error:  # transformers raises whatever its parsers do
        raise InputError(f"Could not load the tokenizer in {folder} ({brief(error)})") from error
    if needs_chat_template and not tokenizer.chat_template:
        raise InputError(
            f"The tokenizer in {folder} has no chat template, and verl builds its prompts with one. "
            "Name another model, or pass model=DIR with a chat_template.jinja in DIR."
        )
    return tokenizer


def prompt_token_ids(tokenizer: Any, problems: Sequence[Problem]) -> list[list[int]]:
    conversations = [problem.messages for problem in problems]
    return tokenizer.apply_chat_template(conversations, add_generation_prompt=True, return_dict=False)


def stop_token_ids(folder: Path, tokenizer: Any, stop_tokens: Sequence[str]) -> list[int]:
    """The recipe's stop tokens together with the model's own, on which vLLM stops unasked."""
    vocabulary = tokenizer.get_vocab()
    ids = [tokenizer.eos_token_id, *(vocabulary.get(token) for token in stop_tokens)]
    for path in (folder / "config.json", folder / "generation_config.json"):
        own = read_json(path).get("eos_token_id") if path.exists() else None
        ids += own if isinstance(own, list) else [own]
    if all(id is None for id in ids):
        raise InputError(f"The model in {folder} has no end token. Name one in model.stop_tokens.")
    return sorted({id for id in ids if id is not None})


def check_prompt_lengths(tokenizer: Any, splits: Splits, limit: int) -> None:
    """verl would cut the start off a longer prompt, with only a line in its log."""
    problems = [problem for split in splits.values() for problem in split]
    lengths = {p.id: len(tokens) for p, tokens in zip(problems, prompt_token_ids(tokenizer, problems), strict=True)}
    too_long = [id for id, length in lengths.items() if length > limit]
    if too_long:
        raise InputError(
            f"{len(too_long)} prompts are longer than {limit} tokens, the first being {too_long[0]}. "
            f"Set data.max_prompt_tokens to {max(lengths.values())} or more."
        )


def _download(model: Model) -> Path:
    from huggingface_hub import snapshot_download

    try:
        snapshot = Path(snapshot_download(model.name, revision=model.revision, allow_patterns=list(_MODEL_FILES)))
    except Exception as error:  # the hub's client raises a dozen unrelated types
        raise InputError(
            f"Could not download {model.name} at revision {model.revision} ({brief(error)})\n{_HOW_TO_SUPPLY}"
        ) from error
    check_folder(snapshot)
    return snapshot


def _mini_model(report: Callable[[str], None]) -> Path:
    folder = PREPARED.resolve() / "mini-model"
    with locked(folder.with_suffix(".lock")):  # another command may be training it
        if not folder.exists():
            from klrepro.data.mini_model import train_mini_model

            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            train_mini_model(partial, report)
            partial.rename(folder)
    return folder
