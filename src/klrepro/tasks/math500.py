"""MATH-500 (Hendrycks et al., 2021; split by Lightman et al., 2023; MIT licence). It has only test problems."""

import json
from pathlib import Path

from klrepro.tasks.pinned import PinnedFile, Rows
from klrepro.tasks.problems import Problem, Splits

URL = (
    "https://huggingface.co/datasets/HuggingFaceH4/MATH-500/resolve/6e4ed1a2a79af7d8630a6b768ec859cb5af4d3be/test.jsonl"
)


def load_math500(place: Path | None = None) -> Splits:
    rows = PinnedFile("math500", "MATH-500", URL, _parse).load(place)
    return {"test": [Problem.asking(f"math500-test-{index:04d}", *row) for index, row in enumerate(rows)]}


def _parse(text: str) -> Rows:
    rows = (json.loads(line) for line in text.split("\n") if line.strip())
    return [(row["problem"], row["answer"], row["solution"]) for row in rows]
