"""Writes a study's problems where verl will read them."""

from dataclasses import replace
from pathlib import Path

from klrepro.data.generated import generate_splits
from klrepro.data.gsm8k import load_gsm8k
from klrepro.data.problems import SPLITS, Splits, write_splits
from klrepro.recipe.schema import Data


def load_splits(name: str, gsm8k: Path | None = None) -> Splits:
    return load_gsm8k(gsm8k) if name == "gsm8k" else generate_splits()


def prepare_data(data: Data, folder: Path, gsm8k: Path | None = None) -> None:
    whole = load_splits(data.name, gsm8k)
    examples, whole["train"] = tuple(whole["train"][: data.shots]), whole["train"][data.shots :]
    chosen = {split: whole[split][: getattr(data, split)] for split in SPLITS}
    write_splits(folder, {split: [replace(each, examples=examples) for each in chosen[split]] for split in SPLITS})
