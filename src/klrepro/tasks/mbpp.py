"""MBPP (Austin et al., 2021; CC BY 4.0): short Python problems with tests."""

import json
from pathlib import Path

from klrepro.tasks.pinned import PinnedFile, Rows
from klrepro.tasks.problems import Problem, Splits

URL = (
    "https://raw.githubusercontent.com/google-research/google-research/f82046ba5aabbbb427dbfd38a254d26bff08b533"
    "/mbpp/mbpp.jsonl"
)
# Its authors' splits, by its own ids. The ten that they set aside as examples lead the training problems.
_IDS = {"train": [*range(1, 11), *range(601, 975)], "dev": range(511, 601), "test": range(11, 511)}
SPLIT_SIZES = {split: len(ids) for split, ids in _IDS.items()}


def load_mbpp(place: Path | None = None) -> Splits:
    rows = PinnedFile("mbpp", "MBPP", URL, _parse).load(place)
    return {split: [_problem(f"mbpp-{split}-{id:04d}", *rows[id - 1]) for id in ids] for split, ids in _IDS.items()}


def _problem(id: str, text: str, set_up: str, tests: str, code: str) -> Problem:
    """The question shows the tests, as in MBPP's paper: only they name the function."""
    question = f"{text} Your code should pass these tests:\n\n{tests}\n\n"
    return Problem.asking(id, question, f"{set_up}\n{tests}".strip(), f"```python\n{code.strip()}\n```")


def _parse(text: str) -> Rows:
    rows = (json.loads(line) for line in text.split("\n") if line.strip())
    fields = ((row["text"], row["test_setup_code"], "\n".join(row["test_list"]), row["code"]) for row in rows)
    return [tuple(field.replace("\r\n", "\n") for field in each) for each in fields]
