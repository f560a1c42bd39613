"""Writes a study's problems where verl will read them."""

from dataclasses import replace
from pathlib import Path

from klrepro.recipe.schema import Data
from klrepro.tasks.generated import generate_splits
from klrepro.tasks.gsm8k import load_gsm8k
from klrepro.tasks.problems import SPLITS, Splits, write_splits
from klrepro.util.digests import digest_of_file, digest_of_value

_SOURCES = ("prepare.py", "problems.py", "gsm8k.py", "generated.py")
_MADE_BY = ".made-by-"


def load_splits(name: str, gsm8k: Path | None = None) -> Splits:
    return load_gsm8k(gsm8k) if name == "gsm8k" else generate_splits()


def fingerprint_file(folder: Path) -> Path:
    """It is named after the code that makes the prompts, so that an edited prompt is prepared again."""
    sources = [digest_of_file(Path(__file__).with_name(name)) for name in _SOURCES]
    return folder / f"{_MADE_BY}{digest_of_value(sources)[:12]}"


def prepare_data(data: Data, folder: Path, gsm8k: Path | None = None) -> None:
    whole = load_splits(data.name, gsm8k)
    examples, whole["train"] = tuple(whole["train"][: data.shots]), whole["train"][data.shots :]
    chosen = {split: whole[split][: getattr(data, split)] for split in SPLITS}
    for stale in folder.glob(f"{_MADE_BY}*"):
        stale.unlink(missing_ok=True)
    write_splits(folder, {split: [replace(each, examples=examples) for each in chosen[split]] for split in SPLITS})
    fingerprint_file(folder).touch()
