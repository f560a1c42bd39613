"""Locks on files, for commands that share a folder."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from klrepro.util.errors import InputError


@contextmanager
def locked(path: Path, patience_seconds: float = math.inf, refusal: str = "") -> Iterator[None]:
    """It goes with its process, however that ends."""
    try:
        held = FileLock(path).acquire(patience_seconds, poll_interval=0.2)
    except Timeout:
        raise InputError(refusal) from None
    with held:
        yield
