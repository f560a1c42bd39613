"""A command's files in a folder of the user's choice, where the user may keep files of the same names."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from klrepro.util.digests import digest_of_file
from klrepro.util.errors import InputError
from klrepro.util.files import read_json, write_atomically, write_json

WRITTEN = ".klrepro-written.json"
# Earlier releases wrote to these default folders too, and kept no list.
_OWN_FOLDERS = (Path("results/tabulated"), Path("results/audit"))


def write_outputs(folder: Path, files: Mapping[str, str | bytes]) -> None:
    """Writes all or none. It replaces only what it wrote itself, and nobody has edited since."""
    contents = {
        name: content.encode(errors="backslashreplace") if isinstance(content, str) else content
        for name, content in files.items()
    }
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    written = read_json(folder / WRITTEN) if (folder / WRITTEN).exists() else {}
    if written or not any(folder.is_relative_to(own) for own in _OWN_FOLDERS):
        for name, path in ((name, folder / name) for name in files):
            if path.exists() and (path.is_dir() or digest_of_file(path) not in (written.get(name), digests[name])):
                raise InputError(
                    f"{path} is not as klrepro wrote it, and would be lost. Move it away, or name another --out."
                )
    for name, content in contents.items():
        write_atomically(folder / name, content)
    write_json(folder / WRITTEN, written | digests)
