"""SVAMP (Patel et al., 2021; MIT licence), a second test set for models that were trained on GSM8K."""

import json
import urllib.request
from http.client import HTTPException
from pathlib import Path

from klrepro.tasks.problems import Problem
from klrepro.util.digests import digest_of_value
from klrepro.util.errors import InputError, brief
from klrepro.util.files import write_atomically
from klrepro.util.paths import PREPARED, WORKFLOW_ROOT
from klrepro.util.tables import read_bytes
from klrepro.util.text import decode_text
from klrepro.util.yaml_text import read_yaml

FILE = "SVAMP.json"
URL = f"https://raw.githubusercontent.com/arkilpatel/SVAMP/689d7ccac74b9983a2ac7cc3b264f441b99e7c53/{FILE}"
HOW_TO_SUPPLY = f"Pass svamp=DIR or --svamp DIR, where DIR holds {FILE} from github.com/arkilpatel/SVAMP."

_MAX_DOWNLOAD_BYTES = 2_000_000


def load_svamp(place: Path | None = None) -> list[Problem]:
    """`place` is the file or its folder. Without one it is downloaded, once."""
    path = place or PREPARED / FILE
    if place or path.exists():
        path = path / FILE if path.is_dir() else path
        return _problems(decode_text(read_bytes(path), path), str(path))
    try:
        with urllib.request.urlopen(URL, timeout=30) as response:
            content = response.read(_MAX_DOWNLOAD_BYTES)
    except (OSError, HTTPException) as error:
        raise InputError(f"Could not download SVAMP ({brief(error)}). {HOW_TO_SUPPLY}") from None
    problems = _problems(decode_text(content, path), URL)
    write_atomically(path, content)
    return problems


def _problems(text: str, source: str) -> list[Problem]:
    try:
        pairs = [(f"{row['Body']} {row['Question']}", f"{row['Answer']:.12g}") for row in json.loads(text)]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{source} is not SVAMP's JSON ({brief(error)}). {HOW_TO_SUPPLY}") from None
    if digest_of_value(pairs) != read_yaml(WORKFLOW_ROOT / "data/checksums.yaml")["svamp"]["test"]["sha256"]:
        raise InputError(f"{source} fails SVAMP's checksum: its problems were edited or reordered. {HOW_TO_SUPPLY}")
    return [Problem.asking(f"svamp-test-{index:04d}", *pair) for index, pair in enumerate(pairs)]
