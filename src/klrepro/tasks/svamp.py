"""SVAMP (Patel et al., 2021; MIT licence), a second test set for models that were trained on GSM8K."""

import json
from pathlib import Path

from klrepro.tasks.pinned import PinnedFile, Rows
from klrepro.tasks.problems import Problem

FILE = "SVAMP.json"
URL = f"https://raw.githubusercontent.com/arkilpatel/SVAMP/689d7ccac74b9983a2ac7cc3b264f441b99e7c53/{FILE}"
HOW_TO_SUPPLY = f"Pass svamp=DIR or --svamp DIR, where DIR holds {FILE} from {URL}."


def load_svamp(place: Path | None = None) -> list[Problem]:
    rows = PinnedFile("svamp", "SVAMP", URL, _parse).load(place)
    return [Problem.asking(f"svamp-test-{index:04d}", *row) for index, row in enumerate(rows)]


def _parse(text: str) -> Rows:
    return [(f"{row['Body']} {row['Question']}", f"{row['Answer']:.12g}") for row in json.loads(text)]
