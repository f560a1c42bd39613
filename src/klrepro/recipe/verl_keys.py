"""Refuses a key that verl would accept and never read. Its source is searched as text: importing it takes torch."""

import ast
import functools
import importlib.util
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from klrepro.errors import HOW_TO_INSTALL_TRAINING, InputError, unknown_name

_IGNORED = {
    r"custom_reward_function\.(.*)": r"verl.reward.custom_reward_function.\1",
    r"(reward_model|sandbox_fusion)\.(.*)": r"verl.reward.\1.\2",
    r"ray_kwargs\.ray_init\..*": "--config ray=HOST:PORT, for a Ray that you start,",
    r"trainer\.default_local_dir": "--config scratch=DIR",
    r"data\.use_sequence_packing": "packing",
    r"actor_rollout_ref\.rollout\.(stop|stop_token_ids|stop_tokens)": "model.stop_tokens",
    r"critic\.((ppo|forward)_(micro_batch_size|max_token_len)).*": "critic.max_tokens",
}
# Sections that verl hands on whole, to transformers, vLLM, TransferQueue or Nsight.
_HANDED_ON = re.compile(
    r"(^|\.)(\w+_kwargs|override_\w+|\w+_options|transfer_queue|mixed_precision|wrap_policy|lora|turbo_config)\."
)


def verl_folder() -> Path:
    package = importlib.util.find_spec("verl")
    if package is None or package.origin is None:
        raise InputError(f"verl is not installed. {HOW_TO_INSTALL_TRAINING}")
    return Path(package.origin).parent


def check_key(key: str, listed: Mapping[str, Any]) -> None:
    """`key` has a leading + if the user means to add it. `listed` is verl's config, flattened."""
    name = key.removeprefix("+")
    for pattern, right in _IGNORED.items():
        if match := re.fullmatch(pattern, name):
            raise InputError(f"verl.{name} would have no effect. Set {match.expand(right)} instead.")
    is_read = bool(_HANDED_ON.search(name)) or _is_read(name, listed)
    if name in listed:
        if not is_read:
            raise InputError(f"verl's YAML lists verl.{name}, but nothing in verl reads it. Leave it out.")
    elif not is_read:
        raise InputError(f"Nothing in verl reads verl.{name}. {_suggestion(name, listed)}")
    elif name == key:
        raise InputError(f"{_suggestion(name, listed)} To add a key that verl's YAML does not list, write +verl.{key}.")


def _suggestion(name: str, listed: Mapping[str, Any]) -> str:
    section, _, leaf = name.rpartition(".")
    namesakes = [key for key in listed if key.endswith(f".{leaf}")]
    near = [key for key in namesakes if key.startswith(section.partition(".")[0])] or namesakes
    return unknown_name("key", f"verl.{name}", [f"verl.{key}" for key in near or listed])


def _is_read(name: str, listed: Mapping[str, Any]) -> bool:
    section, _, leaf = name.rpartition(".")
    if name in listed:
        return leaf in _words()
    if dataclass := listed.get(f"{section}._target_"):
        return leaf in _fields(dataclass.rpartition(".")[2])
    if not any(key.startswith(f"{section}.") for key in listed):
        return False
    # A name that belongs to another section is read there, so it counts only right after this section's name.
    is_elsewhere = any(key.endswith(f".{leaf}") for key in listed)
    owner = re.escape(section.rpartition(".")[2]) + r"(_config)?" + "|config" * (not is_elsewhere)
    return bool(re.search(rf"({owner})(\.|\.get\(\s*\"|\[\"){re.escape(leaf)}\b", _source()))


@functools.cache
def _source() -> str:
    return "\n".join(path.read_text(encoding="utf-8") for path in verl_folder().rglob("*.py"))


@functools.cache
def _words() -> set[str]:
    """With the names that other keys take their values from."""
    configs = (path.read_text(encoding="utf-8") for path in verl_folder().glob("trainer/config/**/*.yaml"))
    return set(re.findall(r"\w+", " ".join([_source(), *re.findall(r"\$\{.*", "\n".join(configs))])))


def _fields(class_name: str) -> set[str]:
    found = re.search(rf"^class {re.escape(class_name)}\b.*\n(?:(?: .*)?\n)+", _source(), re.MULTILINE)
    definition = ast.parse(found[0]).body[0] if found else None
    if not isinstance(definition, ast.ClassDef):
        return set()
    own = {ast.unparse(line.target) for line in definition.body if isinstance(line, ast.AnnAssign)}
    return own.union(*(_fields(ast.unparse(base)) for base in definition.bases))
