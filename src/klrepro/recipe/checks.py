"""Refuses recipes that verl would pad, cut short or misread without a word.

Sizes are read from the resolved config, so that `verl.` settings are checked too.
"""

from klrepro.data import generated, gsm8k
from klrepro.errors import InputError
from klrepro.recipe.compose import VerlConfig
from klrepro.recipe.schema import Recipe

_SPLIT_SIZES = {"gsm8k": gsm8k.SPLIT_SIZES, "generated": generated.SPLIT_SIZES}
_MAX_KL_ERROR = 0.2  # verl's adaptive controller clips its relative error to this


def check_recipe(recipe: Recipe, verl: VerlConfig) -> None:
    for split, available in _SPLIT_SIZES[recipe.data.name].items():
        if getattr(recipe.data, split) > available:
            raise InputError(f"data.{split} can be at most {available}, the size of that split of {recipe.data.name}.")
    for section, key in (("trainer", "save_freq"), ("critic", "enable")):
        if verl[section][key] is None:
            raise InputError(f"verl.{section}.{key} needs a value.")
    _check_sizes(recipe, verl)
    _check_kl(recipe, verl)


def _check_sizes(recipe: Recipe, verl: VerlConfig) -> None:
    actor, rollout = verl["actor_rollout_ref"]["actor"], verl["actor_rollout_ref"]["rollout"]
    batch, ranks = verl["data"]["train_batch_size"], recipe.hardware.ranks
    _require_count("epochs", verl["trainer"]["total_epochs"])
    _require_count("verl.actor_rollout_ref.rollout.n", rollout["n"])
    if verl["trainer"]["total_training_steps"] is not None:
        _require_count("verl.trainer.total_training_steps", verl["trainer"]["total_training_steps"])
    _require_divides("batch_size", batch, "data.train", recipe.data.train, "every epoch would skip problems")

    for role, section in {"actor": actor, "critic": verl["critic"]}.items():
        if section.get("enable", True):
            name, size = f"{role}.mini_batch", section["ppo_mini_batch_size"]
            _require_divides(name, size, "batch_size", batch, "verl would pad the batch")
            _require_divides("hardware.ranks", ranks, f"the sequences in {name}", size * rollout["n"])
    if not actor["use_dynamic_bsz"]:
        share = actor["ppo_mini_batch_size"] * rollout["n"] // ranks
        _require_divides("micro_batch", actor["ppo_micro_batch_size_per_gpu"], "a rank's share of a mini-batch", share)

    tensor_parallel = rollout["tensor_model_parallel_size"]
    _require_divides("rollout.tensor_parallel", tensor_parallel, "hardware.ranks", ranks)
    if recipe.hardware.device == "cpu" and tensor_parallel != 1:
        raise InputError("On the CPU, rollout.tensor_parallel must be 1.")


def _check_kl(recipe: Recipe, verl: VerlConfig) -> None:
    kl, controller = recipe.kl, verl["algorithm"]["kl_ctrl"]
    if kl.warmup_share + kl.acceleration_share > 1:
        raise InputError("kl.warmup_share and kl.acceleration_share add up to more than 1.")
    if kl.placement == "loss" and kl.schedule == "phased":
        raise InputError("verl cannot adapt a KL term in the loss. With kl.placement=loss, set kl.schedule=fixed.")
    sequences = verl["data"]["train_batch_size"] * verl["actor_rollout_ref"]["rollout"]["n"]
    _require_count("kl.horizon", controller["horizon"])
    if controller["type"] == "adaptive" and controller["horizon"] <= _MAX_KL_ERROR * sequences:
        raise InputError(
            f"kl.horizon ({controller['horizon']}) must exceed {_MAX_KL_ERROR * sequences:g}, a fifth of a step's "
            "sequences, or one update could turn the coefficient negative."
        )


def _require_count(name: str, value: object) -> None:
    if not isinstance(value, int) or value < 1:
        raise InputError(f"{name} must be a whole number above 0, not {value!r}.")


def _require_divides(name: str, value: int, whole_name: str, whole: int, otherwise: str = "") -> None:
    _require_count(name, value)
    if whole % value:
        consequence = f", or {otherwise}" if otherwise else ""
        raise InputError(f"{name} ({value}) must divide {whole_name} ({whole}){consequence}.")
