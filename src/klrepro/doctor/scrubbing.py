"""Takes out of a text whatever would name the machine or its user."""

import contextlib
import getpass
import re
import socket
import sys
import tempfile
from pathlib import Path

from klrepro.util.paths import PACKAGE

_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_IN_A_PACKAGE = re.compile(r"<path>[^\s\"']*?/(?:site|dist)-packages/|/[^\s\"']*/(?:site|dist)-packages/")
_QUOTED_PATH = re.compile(r"(?<=[\"'])(?:<path>|~)?/[^\"'\n]*(?=[\"'])")
_PATH = re.compile(r"(?:<path>|(?<![\w/.])~?(?=/[\w.]))[^\s\"',;:)\]]*|(?<=://)[^\s\"',;)\]]+")
_ADDRESS = re.compile(r"\b(?!127\.)\d{1,3}(?:\.\d{1,3}){3}\b|\b(?:[\da-f]{1,4}:){3,7}[\da-f:]+\b|\bGPU-[\da-f-]{8,}")
_SAME_EVERYWHERE = ("/dev/shm",)


def scrub(text: str) -> str:
    """A file of a Python package keeps its place within the package, which a traceback needs."""
    text = _COLOURS.sub("", text).replace(f"{PACKAGE}/", "klrepro/")
    # These first, since they may hold spaces.
    for folder in sorted({sys.prefix, str(Path.home()), tempfile.gettempdir()} - {"/"}, key=len, reverse=True):
        text = re.sub(rf"(?<![\w/]){re.escape(folder)}(?!\w)", "<path>", text)
    text = _QUOTED_PATH.sub("<path>", _IN_A_PACKAGE.sub("", text))
    text = _PATH.sub(lambda path: path[0] if path[0].rstrip(".") in _SAME_EVERYWHERE else "<path>", text)
    for kind, name in _own_names():
        text = re.sub(rf"(?<![\w-]){re.escape(name)}(?!\w)(?:\.[a-z][\w.-]*\w)?", f"<{kind}>", text)
    return _ADDRESS.sub("<address>", text)


def _own_names() -> list[tuple[str, str]]:
    names = [("host", socket.gethostname().partition(".")[0])]
    with contextlib.suppress(KeyError, OSError):  # in a container, a user may have no name
        names.append(("user", getpass.getuser()))
    return [(kind, name) for kind, name in names if name not in ("", "root", "localhost")]
