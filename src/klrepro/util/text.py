"""Text from the files that users save."""

from pathlib import Path

import webencodings

from klrepro.util.errors import InputError


def read_text(path: Path) -> str:
    return decode_text(path.read_bytes(), path)


def decode_text(content: bytes, path: Path, errors: str = "strict") -> str:
    """As people save files: UTF-8, or UTF-16 when a byte-order mark says so."""
    try:
        return webencodings.decode(content, "utf-8", errors)[0]
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None
