"""Refuses values on which verl would die in a run, or that would turn an arm into another."""

import importlib.metadata
import importlib.util
import json
import os
import re
import symtable
from collections.abc import Callable, Collection
from importlib.machinery import PathFinder, all_suffixes
from pathlib import Path
from typing import TypeGuard

from klrepro.spec.lookup import find
from klrepro.spec.own_files import module_folders, own_algorithm
from klrepro.spec.recipe import Recipe
from klrepro.util.errors import InputError, brief
from klrepro.verl.config.backends import backend_of
from klrepro.verl.config.keys import handed_on_section, verl_table
from klrepro.verl.config.switches import CORRECTION
from klrepro.verl.config.translate import (
    ACTOR,
    AGENT_LOOP,
    CRITIC,
    ESTIMATOR,
    LOSS_MODE,
    MODELS,
    REFERENCE,
    REWARD_FUNCTION,
    ROLLOUT,
    Settings,
    keys_set_by,
)

REWARD_MANAGER = "reward.reward_manager"

# The keys that take one of a list of choices, by the table's name for that list.
_CHOICES = {
    "kl_estimator": rf"algorithm\.kl_penalty|{ACTOR}\.kl_loss_type",
    "kl_controller": r"algorithm\.kl_ctrl\.type",
    "loss_aggregation": r".*\.loss_agg_mode",
    "lr_schedule": r".*\.optim\.(lr_scheduler_type|warmup_style)",
    "dtype": r".*\.(model_dtype|mixed_precision\.\w+_dtype)",
    "importance_weights": rf"{CORRECTION}\.rollout_is",
    "rejection_sampling": rf"{CORRECTION}\.rollout_rs",
    "reward_manager_source": rf"{REWARD_MANAGER}\.source",
    "logger": r"trainer\.logger",
}
_MAY_BE_NULL = ("warmup_style", "model_dtype", "rollout_is", "rollout_rs", "max_model_len", "dro_beta")

# A pattern of keys, what they take in words, and the test of that.
_RANGES: list[tuple[str, str, Callable[[float], bool]]] = [
    (
        r".*\.(ppo_epochs|max_num_seqs|max_num_batched_tokens|ulysses_\w+_size|\w*max_token_len_per_gpu)"
        rf"|{ROLLOUT}\.(\w+_parallel_size|max_model_len|agent\.num_workers)|data\.max_(prompt|response)_length",
        "a whole number above 0",
        lambda value: isinstance(value, int) and value > 0,
    ),
    (r".*\.top_k", "a whole number, or -1 for no limit", lambda value: isinstance(value, int) and value >= -1),
    (r".*\.(top_p|gpu_memory_utilization)", "a number above 0 and at most 1", lambda value: 0 < value <= 1),
    (r"algorithm\.(gamma|lam)", "a number from 0 to 1", lambda value: 0 <= value <= 1),
    (rf"{ACTOR}\.(entropy_coeff|clip_ratio)", "a number", lambda value: True),
    (r".*\.clip_ratio_c", "a number above 1", lambda value: value > 1),
    (
        rf"{ROLLOUT}\.temperature|.*\.(target_kl|clip_grad|tau_pos|tau_neg|(clip|kl)_cov_ratio|dro_beta)",
        "a number above 0",
        lambda value: value > 0,
    ),
    (
        r".*\.(val_kwargs\.temperature|optim\.(lr|weight_decay)|kl_coef|kl_loss_coef|cliprange_value|critic_warmup)",
        "a number of 0 or more",
        lambda value: value >= 0,
    ),
]

# Keys with one value that works, and why.
_ONLY: dict[str, tuple[object, str]] = {
    "algorithm.use_pf_ppo": (False, "verl's V1 trainer would give the resampled advantages to other answers"),
    f"{ACTOR}.fsdp_config.forward_only": (False, "that model trains"),
    "critic.fsdp.forward_only": (False, "that model trains"),
    "data.prompt_key": ("prompt", "that is the prepared data's column"),
    "data.reward_fn_key": ("data_source", "that is the prepared data's column"),
    f"{ROLLOUT}.mode": ("async", "verl has no other mode"),
    f"{ROLLOUT}.pipeline_model_parallel_size": (1, "verl has no pipelines for rollouts"),
    f"{ROLLOUT}.checkpoint_engine.backend": ("naive", "verl's synchronous trainer uses no other"),
    f"{ROLLOUT}.agent.default_agent_loop": (AGENT_LOOP, "the record depends on that loop"),
}

# A key, a value of it, and the key that must then be set too.
_NEEDS = [
    (LOSS_MODE, "dro", f"{ACTOR}.policy_loss.dro_beta"),
    (f"{CORRECTION}.bypass_mode", True, f"{ROLLOUT}.calculate_log_probs"),
    ("reward.reward_model.enable", True, "reward.reward_model.model_path"),
    ("distillation.enabled", True, "distillation.nnodes"),
]
# With any of these, only running the module tells what it defines.
_MAKES_NAMES = re.compile(r"import \*|\b(global|globals|exec|setattr|__getattr__)\b")


def check_values(recipe: Recipe, config: Settings) -> None:
    """Checks the values of the recipe's `verl.` settings. `config` is verl's, flattened."""
    names = [key.removeprefix("+") for key in recipe.verl]
    given = {name: config[name] for name in names if name in config}
    for name, value in given.items():
        if handed_on_section(name) is None or ".mixed_precision." in name:
            _check_value(name, value)
    for name, value, needed in _NEEDS:
        if config[name] == value and not config[needed]:
            raise InputError(f"With verl.{name}={json.dumps(value)}, set verl.{needed} too.")
    if config[f"{CORRECTION}.rollout_rs"] and config[f"{CORRECTION}.rollout_rs_threshold"] is None:
        raise InputError(f"With verl.{CORRECTION}.rollout_rs, set rollout_rs_threshold too.")
    if not has_plug_ins(config):  # otherwise the trial of the plug-ins looks the names up
        _check_registered(recipe, config)
    for optim in (f"{ACTOR}.optim", "critic.optim"):
        if config.get(f"{optim}.optimizer_impl") == "torch.optim":
            _require_one_of(f"{optim}.optimizer", config[f"{optim}.optimizer"], verl_table().choices["torch_optimizer"])
    _check_estimator(config, "advantage" if recipe.advantage else f"verl.{ESTIMATOR}")
    _check_code(config, given)
    if recipe.kl.placement == "none":
        _check_no_kl_term(config)


def check_algorithm(recipe: Recipe, config: Settings) -> None:
    """Checks the recipe's `advantage`, `loss` and `parameters`, as far as that takes no run of the user's code."""
    table = verl_table()
    choices = [
        ("advantage", recipe.advantage, ESTIMATOR, list(table.estimators)),
        ("loss", recipe.loss, LOSS_MODE, list(table.losses)),
    ]
    for kind, reference, key, names in choices:
        if reference is None:
            continue
        if key in keys_set_by(recipe):
            raise InputError(f"verl.{key} would overrule the recipe's {kind}. Set only one of them.")
        if not has_plug_ins(config):
            find(kind, reference, dict.fromkeys(names))
    if recipe.parameters and not own_algorithm(recipe):
        raise InputError(
            f"No function names the parameter '{min(recipe.parameters)}': the arm has no advantage or loss of your "
            "own. Leave it out, or set parameters={}."
        )


def _check_value(name: str, value: object) -> None:
    if name in _ONLY:
        only, reason = _ONLY[name]
        if value != only:
            raise InputError(f"verl.{name} can only be {json.dumps(only)}: {reason}. Leave it out.")
    if value is None and name.endswith(_MAY_BE_NULL):
        return
    for pattern, wanted, is_within in _RANGES:
        if re.fullmatch(pattern, name) and not (_is_a_number(value) and is_within(value)):
            raise InputError(f"verl.{name} takes {wanted}, not {value!r}.")
    for kind, pattern in _CHOICES.items():
        if re.fullmatch(pattern, name):
            for choice in _chosen(kind, value):
                _require_one_of(name, choice, verl_table().choices[kind])


def _is_a_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _chosen(kind: str, value: object) -> list[object]:
    if kind == "rejection_sampling":  # verl takes several in one text, with commas between them
        return re.findall(r"[^,\s]+", str(value))
    return value if isinstance(value, list) else [value]


def _require_one_of(name: str, value: object, choices: Collection[str]) -> None:
    if str(value) not in choices:
        raise InputError(f"verl.{name} takes one of {', '.join(sorted(choices))}; not {value!r}.")


def external_libs(config: Settings) -> list[str]:
    """Lists the modules that verl imports for the actor and the critic."""
    modules = []
    for model in MODELS:
        named = config.get(f"{model}.external_lib") or []
        modules += named if isinstance(named, list) else [named]
    return list(dict.fromkeys(map(str, modules)))


def has_plug_ins(config: Settings) -> bool:
    """Tells whether other code is loaded into verl, which can add to its registries."""
    if os.environ.get("VERL_USE_EXTERNAL_MODULES") or external_libs(config):
        return True
    return bool(importlib.metadata.entry_points(group="verl.plugins"))


def _check_registered(recipe: Recipe, config: Settings) -> None:
    table = verl_table()
    if recipe.advantage is None:
        _require_one_of(ESTIMATOR, config[ESTIMATOR], table.estimators)
    if recipe.loss is None:
        _require_one_of(LOSS_MODE, config[LOSS_MODE], table.losses)
    backend = backend_of(recipe)
    rollouts = [backend.verl_name] if backend.plug_in else table.choices["rollout"]
    _require_one_of(f"{ROLLOUT}.name", config[f"{ROLLOUT}.name"], rollouts)
    strategies = table.choices["fsdp_strategy"]
    if recipe.engine == "megatron" or recipe.hardware.device == "cpu":
        strategies = [recipe.engine]
    for role in (ACTOR, REFERENCE, CRITIC):
        _require_one_of(f"{role}.strategy", config[f"{role}.strategy"], strategies)
    if config[f"{REWARD_MANAGER}.source"] == "register":
        _require_one_of(f"{REWARD_MANAGER}.name", config[f"{REWARD_MANAGER}.name"], table.choices["reward_manager"])


def _check_estimator(config: Settings, key: str) -> None:
    name = str(config[ESTIMATOR])
    estimators = verl_table().estimators
    if name not in estimators:  # it is the user's or a plug-in's
        return
    facts = estimators[name]
    if facts is None:
        usable = ", ".join(other for other in estimators if estimators[other])
        raise InputError(f"verl's V1 trainer does not compute the inputs of {name}. Set {key} to one of {usable}.")
    if facts.needs_group and config[f"{ROLLOUT}.n"] < 2:
        raise InputError(
            f"The estimator {name} compares the samples of a prompt, so it needs two or more. "
            f"Set algorithm=grpo and grpo.samples, and leave verl.{ROLLOUT}.n out."
        )
    if facts.needs_critic and not config["critic.enable"]:
        raise InputError(f"The estimator {name} needs a critic. Set algorithm=ppo, and leave verl.critic.enable out.")


def _check_code(config: Settings, given: Settings) -> None:
    """Refuses a path and a name, of a function or a class for verl, that lead to nothing."""
    sections = (REWARD_FUNCTION, "data.custom_cls", "trainer.v1.sampler.custom_sampler")
    key_pairs = [(f"{section}.path", f"{section}.name") for section in sections]
    if config[f"{REWARD_MANAGER}.source"] == "importlib":
        key_pairs.append((f"{REWARD_MANAGER}.module.path", f"{REWARD_MANAGER}.name"))
    optional = ["data.custom_cls.path"]  # verl has a data set of its own
    if config["reward.reward_model.enable"]:  # that can stand in for the function
        optional.append(f"{REWARD_FUNCTION}.path")
    for path_key, name_key in key_pairs:
        location = config[path_key]
        is_ours = location and path_key not in given and name_key not in given
        is_left_out = not location and path_key in optional
        if not (is_ours or is_left_out):
            _check_defines(location, config[name_key], f"verl.{path_key}", f"verl.{name_key}")


def _check_defines(location: object, name: object, location_key: str, name_key: str) -> None:
    """Looks for the name without running the code.

    `location` is as verl takes it: a file, with or without file://, or pkg:// and a module.
    """
    is_module = str(location).startswith("pkg://")
    text = str(location).removeprefix("pkg://").removeprefix("file://")
    file = _file_of(text.replace("/", ".")) if is_module else Path(text)
    if not location or file is None or not os.path.isfile(file):  # noqa: PTH113 (Path raises on a very long name)
        raise InputError(f"{location_key}: there is no {location!r}. Give a Python file's path, or pkg://MODULE.")
    if file.suffix != ".py":
        if is_module or file.suffix in all_suffixes():  # compiled, so there is no telling what it defines
            return
        raise InputError(f"{location_key}: verl loads only a file whose name ends in .py, and not {location!r}.")
    try:
        source = importlib.util.decode_source(file.read_bytes())
        module = symtable.symtable(source, str(file), "exec")
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{location_key}: {location} cannot be loaded ({brief(error)}).") from None
    names = module.get_identifiers()
    if str(name) not in names and not _MAKES_NAMES.search(source):
        functions = [child.get_name() for child in module.get_children() if child.get_name() in names]
        advice = f"Set {name_key} to one of: {', '.join(functions)}." if functions else "It defines no function."
        raise InputError(f"{location} does not define {name!r}. {advice}")


def _file_of(module: str) -> Path | None:
    """Finds a module's file. importlib.util.find_spec would import the packages around it."""
    top, *inner = module.split(".")
    if not top:
        return None
    spec = importlib.util.find_spec(top) or PathFinder.find_spec(top, [str(folder) for folder in module_folders()])
    for part in inner:
        if spec is None:
            return None
        spec = PathFinder.find_spec(part, list(spec.submodule_search_locations or []))
    return Path(spec.origin) if spec and spec.origin else None


def _check_no_kl_term(config: Settings) -> None:
    terms = {
        f"{ACTOR}.use_kl_loss": config[f"{ACTOR}.use_kl_loss"] and config[f"{ACTOR}.kl_loss_coef"],
        LOSS_MODE: config[LOSS_MODE] == "kl_cov" and config[f"{ACTOR}.policy_loss.ppo_kl_coef"] != 0,
        "distillation.enabled": config["distillation.enabled"],
    }
    for name, adds_one in terms.items():
        if adds_one:
            raise InputError(
                f"verl.{name} would give a KL term to an arm with kl.placement=none, such as no_kl. "
                "Leave that arm out with arms=, or set kl.placement and kl.coef instead."
            )
