"""Hydra's overrides, from a launch script, from a list of them, or from verl's overrides.yaml."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from klrepro.convert.shell import UNKNOWN, Script
from klrepro.recipe.load import flatten
from klrepro.util.errors import InputError, brief
from klrepro.util.text import read_text

MAX_BYTES = 1_000_000

_OVERRIDE = re.compile(r"(?:\+\+?|~)?[A-Za-z_][\w.@/]*=|~[\w.]+$")
_ENTRY_POINT = re.compile(r"[\w./]*\bmain_\w+(\.py)?")


@dataclass
class Overrides:
    values: dict[str, Any] = field(default_factory=dict)
    """By dotted key, without a +. The last one counts, as in Hydra."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Why, by key."""
    notes: list[str] = field(default_factory=list)


def read_overrides(path: Path) -> Overrides:
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise InputError(
            f"{path} is no file of up to {MAX_BYTES // 10**6} MB. Name a launch script or a list of overrides."
        )
    text, found = re.sub(r"\r\n?", "\n", read_text(path)), Overrides()
    for word in _listed(path, text) if re.search(r"\A(\s*(#.*|---)\n)*\s*- ", text) else _in_a_script(text, found):
        _add(word, found)
    if not found.values:
        raise InputError(f"{path} has no override of verl's, such as data.train_batch_size=512.")
    return found


def _listed(path: Path, text: str) -> list[str]:
    try:
        items = yaml.load(text, yaml.BaseLoader)  # every value as text
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML ({brief(error)}).") from None
    if not (isinstance(items, list) and all(isinstance(item, str) for item in items)):
        raise InputError(f"{path} should list overrides as KEY=VALUE, as Hydra's overrides.yaml does.")
    return items


def _in_a_script(text: str, found: Overrides) -> list[str]:
    script = Script(text)
    launches = [
        words[place:] for words in script.commands for place, word in enumerate(words) if _ENTRY_POINT.fullmatch(word)
    ]
    if not launches:  # a plain list, in which quotes are Hydra's and no shell's
        lines = (line.strip().removesuffix("\\").strip() for line in text.splitlines())
        words = (word for line in lines if not line.startswith("#") for word in re.split(r"\s+(?=[+~]*[\w.]+=)", line))
        return [word for word in words if _OVERRIDE.match(word) and "." in word.partition("=")[0]]
    entry_point, *arguments = launches[0]
    if len(launches) > 1:
        found.notes.append(f"The script starts verl {len(launches)} times. Only the first was read.")
    if "main_ppo" not in entry_point:
        found.notes.append(f"The script runs {entry_point}, and a study runs verl's main_ppo trainer.")
    if script.conditional:
        names = ", ".join(sorted(script.conditional))
        found.notes.append(
            f"No condition was evaluated. These have the first value that the script gives them: {names}."
        )
    for flag, value in re.findall(r"(--config-(?:name|path|dir))[= ](\S+)", " ".join(arguments)):
        if flag == "--config-name" and "megatron" in value:
            found.values["actor_rollout_ref.actor.strategy"] = "megatron"
        elif flag == "--config-name" and not value.startswith("ppo_trainer"):
            found.left_out[flag] = f"The config file {value} was not read, so its settings are missing."
    for word in arguments:
        if word.startswith(UNKNOWN):
            found.left_out[word[1:]] = "Only running the script would tell what it holds."
    return [word for word in arguments if _OVERRIDE.match(word)]


def _add(word: str, found: Overrides) -> None:
    key = word.partition("=")[0].lstrip("+~")
    if UNKNOWN in word:
        found.left_out[key] = (
            f"Only running the script would tell its value, {word.partition('=')[2].replace(UNKNOWN, '')}."
        )
        return
    try:
        override = OverridesParser.create().parse_override(word)
    except HydraException:  # as for a path with ~, which the shell would have expanded
        found.values[key] = _as_paths(word.partition("=")[2])
        return
    if override.is_delete() or override.is_sweep_override():
        found.left_out[key] = "It deletes a key, or sweeps over values. A study's grid can sweep."
    else:
        found.values |= dict(flatten({key: override.value()}))


def _as_paths(text: str) -> str | list[str]:
    return [part.strip(" '\"") for part in text[1:-1].split(",")] if text.startswith("[") else text
