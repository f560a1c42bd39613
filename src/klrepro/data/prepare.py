"""Writes a study's problems where verl will read them."""

from pathlib import Path

from klrepro.data.generated import generate_splits
from klrepro.data.gsm8k import load_gsm8k
from klrepro.data.problems import SPLITS, write_splits
from klrepro.recipe.schema import Data


def prepare_data(data: Data, folder: Path, gsm8k: Path | None = None) -> None:
    whole = load_gsm8k(gsm8k) if data.name == "gsm8k" else generate_splits()
    write_splits(folder, {split: whole[split][: getattr(data, split)] for split in SPLITS})
