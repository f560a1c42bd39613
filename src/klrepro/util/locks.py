"""Locks on files, for commands that share a folder."""

import fcntl
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from klrepro.util.errors import InputError


def is_held(path: Path) -> bool:
    """By a process that is alive."""
    try:
        with path.open("rb") as file:  # read-only, so that anybody who can see a study can ask
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


@contextmanager
def locked(path: Path, patience_seconds: float = math.inf, refusal: str = "") -> Iterator[None]:
    """It goes with its process, however that ends."""
    try:
        held = FileLock(path).acquire(patience_seconds, poll_interval=0.2)
    except Timeout:
        raise InputError(refusal) from None
    with held:
        yield
