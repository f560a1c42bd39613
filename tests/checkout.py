"""A copy of the project as a user gets it, environments to install it in, and the commands that its pages give."""

import re
import shutil
import subprocess
import sys
import tomllib
import venv
from importlib.metadata import distribution

from packaging.requirements import Requirement

from workspace import ROOT, write_program

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# pip may use only what is there already, and fails if a declared dependency is not.
OFFLINE = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}

_FILES = ("pyproject.toml", "README.md", "LICENSE", "Snakefile", "environment.yml", ".gitignore", ".gitattributes")
_FOLDERS = ("src", "recipes", "data", "eval", "profiles", "workflow", "results/reference")


def copy_checkout(folder):
    """Returns its commit. Its ./run runs a command in the tests' own environment, and installs nothing."""
    for name in _FOLDERS:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "prepared"))
    for name in _FILES:
        shutil.copy(ROOT / name, folder)
    write_program(folder / "run", f'PATH="{sys.prefix}/bin:$PATH" exec "$@"')
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "A copy"], ["rev-parse", "HEAD"]):
        said = subprocess.run([*git, *arguments], check=True, capture_output=True, text=True).stdout
    return said.strip()


def make_environment(folder, extra=None):
    """A virtual environment with pip, and links to only those of our packages that klrepro declares."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for needed in _closure(
        ["pip", "hatchling", *PROJECT["dependencies"], *PROJECT["optional-dependencies"].get(extra, [])]
    ):
        for top in {file.parts[0] for file in needed.files} - {"..", "__pycache__"}:
            if not (packages / top).is_symlink():
                (packages / top).symlink_to(needed.locate_file(top))
    write_program(folder / "bin/pip", f'exec "{folder}/bin/python" -m pip "$@"')
    return packages


def _closure(requirements):
    waiting = list(map(Requirement, requirements))
    seen = {}
    while waiting:
        wanted = waiting.pop()
        found = distribution(wanted.name)
        for extra in {"", *wanted.extras}:
            if (found.name, extra) not in seen:
                seen[found.name, extra] = found
                further = map(Requirement, found.requires or [])
                waiting += [each for each in further if not each.marker or each.marker.evaluate({"extra": extra})]
    return seen.values()


def code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def write_example_files(folder):
    """Those of the page on extending. Each block's first line names its file."""
    for language in ("csv", "python", "yaml"):
        for name, _, content in (block.partition("\n") for block in code_blocks("docs/extending.md", language)):
            (folder / name.removeprefix("# ")).write_text(content)


def commands_in(page):
    """Each with its comment."""
    lines = "".join(code_blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [(command.strip(), comment) for command, _, comment in (line.partition(" # ") for line in lines)]
