"""SHA-256 of files and of values."""

import hashlib
import json
from pathlib import Path
from typing import Any


def digest_of_value(value: Any) -> str:
    """SHA-256 of the value as compact JSON with sorted keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def digest_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
