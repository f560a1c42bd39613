"""A reproducible test of one claim about KL-regularised PPO in verl."""

import sys
from os import PathLike
from typing import TYPE_CHECKING

from klrepro.moved import OldPaths

if TYPE_CHECKING:
    from klrepro.analysis.frames import StudyFrames

sys.meta_path.insert(0, OldPaths())


def load(path: str | PathLike[str]) -> "StudyFrames":
    """A study's runs, metrics and scored answers, as pandas DataFrames. `path` is its folder or its archive."""
    from klrepro.analysis import frames  # here, so that importing klrepro stays quick

    return frames.load(path)
