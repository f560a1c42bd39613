"""Reading, writing and fingerprinting files."""

import contextlib
import hashlib
import json
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from klrepro.errors import InputError
from klrepro.yaml_text import parse_yaml


def write_atomically(path: Path, content: str | bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
        flush_to_disk(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def append_lines(path: Path, lines: str) -> None:
    with path.open("a+b") as file:
        file.seek(0)
        file.truncate(file.read().rfind(b"\n") + 1)  # a line that a kill or a full disk cut short
        file.write(lines.encode())
    flush_to_disk(path)


def flush_to_disk(path: Path) -> None:
    """So that what is written after it cannot outlive it in a crash of the machine."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


@contextlib.contextmanager
def locked(path: Path, patience_seconds: float = math.inf, refusal: str = "") -> Iterator[None]:
    """Unlike a lock that is a file's existence, this one goes with its process, however that ends."""
    path.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + patience_seconds
    with path.open("a") as file:
        while _is_taken(file):
            if time.monotonic() > deadline:
                raise InputError(refusal)
            time.sleep(0.2)
        yield


def _is_taken(file: IO[str]) -> bool:
    import fcntl  # not on Windows, where records can still be read

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)  # some cluster file systems have no locks
    return False


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: it is not valid JSON ({error}).") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} is damaged: it is not a JSON object.")
    return value


def read_text(path: Path) -> str:
    return decode_text(path.read_bytes(), path)


def decode_text(content: bytes, path: Path, errors: str = "strict") -> str:
    """As people save files: UTF-8, or UTF-16 when a byte-order mark says so."""
    try:
        return content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None


def read_yaml(path: Path) -> dict[str, Any]:
    value = parse_yaml(read_text(path), str(path))
    if value is not None and not isinstance(value, dict):
        raise InputError(f"{path}: expected lines of the form 'key: value'.")
    return value or {}


def digest_of_value(value: Any) -> str:
    """SHA-256 of the value as compact JSON with sorted keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def digest_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
