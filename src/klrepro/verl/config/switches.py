"""Knows the keys that verl obeys only while other keys let it."""

import json
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from klrepro.verl.config.keys import verl_table
from klrepro.verl.config.translate import ACTOR, ESTIMATOR, LOSS_MODE, OWN_ADVANTAGE, OWN_LOSS, ROLLOUT, Settings

CORRECTION = "algorithm.rollout_correction"
_CLIP_RATIO = f"{ACTOR}.clip_ratio"


class _Switch(NamedTuple):
    """Some keys, and the key that must be on for verl to obey them."""

    keys: str
    """A pattern, whose groups `switch` and `advice` can use."""
    switch: str
    advice: str = "Turn that on"
    is_on: Callable[[object], bool] = bool


def _is(*wanted: object) -> Callable[[object], bool]:
    return lambda value: value in wanted


def _is_not(*unwanted: object) -> Callable[[object], bool]:
    return lambda value: value not in unwanted


_is_unset = _is(None, False)

_SWITCHES = [
    _Switch(rf"{ACTOR}\.kl_loss_(coef|type)", f"{ACTOR}.use_kl_loss", "Set kl.coef, kl.estimator or kl.placement"),
    _Switch(r"algorithm\.kl_ctrl\..*", "algorithm.kl_ctrl.kl_coef", "Set kl.placement=reward and a kl.coef above 0"),
    _Switch(r"(.*\.kl_ctrl)\.(target_kl|horizon)", r"\1.type", "Set kl.schedule=phased", _is("adaptive")),
    # What only fits the critic to a machine may stay, so that a machine's settings serve any choice of arms.
    _Switch(r"critic\.(?!enable$|.*(offload|checkpointing|fused)).*", "critic.enable", "Plan a PPO arm"),
    _Switch(r"(critic\.use_dynamic_bsz)", r"\1", "The critic's passes always follow critic.max_tokens: set that"),
    _Switch(r".*\.router_config_path", "trainer.device", "CPU runs have their own router: use GPUs", _is("cuda")),
    _Switch(r"(.*\.val_kwargs)\.top_[pk]", r"\1.temperature", "Raise that"),
    _Switch(rf"({ROLLOUT})\.(ignore_eos|quantization|logprobs_mode)", r"\1.name", "Set rollout.engine", _is("vllm")),
    _Switch(
        rf"({ACTOR})\.ppo_micro_batch_size_per_gpu",
        r"\1.use_dynamic_bsz",
        r"Set verl.\1.ppo_max_token_len_per_gpu",
        _is_unset,
    ),
    _Switch(r"(.*_prob)_micro_batch_.*", r"\1_use_dynamic_bsz", r"Set verl.\1_max_token_len_per_gpu", _is_unset),
    _Switch(rf"({ACTOR})\.ppo_max_token_len_per_gpu", r"\1.use_dynamic_bsz"),
    _Switch(r"(.*_prob)_max_token_len_per_gpu", r"\1_use_dynamic_bsz", f"Set verl.{ACTOR}.use_dynamic_bsz=true"),
    _Switch(r"(.*)\.loss_scale_factor", r"\1.loss_agg_mode", "Use the -norm mode", _is("seq-mean-token-sum-norm")),
    _Switch(r"(.*)\.data_loader_seed", r"\1.shuffle"),
    _Switch(r"data\.seed", "data.shuffle"),
    _Switch(r"(.*)\.entropy_from_logits_chunk_size", r"\1.entropy_from_logits_with_chunking"),
    _Switch(r"(.*\.optim)\.(min_lr_ratio|num_cycles)", r"\1.lr_scheduler_type", "Set that to cosine", _is("cosine")),
    _Switch(r"(.*\.optim)\.lr_scheduler_type", r"\1.warmup_style", "Drop that", _is_unset),
    _Switch(r"(.*\.optim)\.lr_warmup_steps_ratio", r"\1.lr_warmup_steps", "Drop that", _is(-1, 0)),
    _Switch(r"(.*\.model)\.(lora_alpha|(target|exclude)_modules)", r"\1.lora_rank", "Raise that"),
    _Switch(r"(.*\.model)\.lora\.(?!merge).*", f"{ACTOR}.strategy", r"Set verl.\1.lora_rank", _is("megatron")),
    _Switch(r"(.*\.model)\.fused_kernel_options\..*", r"\1.use_fused_kernels"),
    _Switch(r"(.*)\.fsdp_config\.(ulysses_sequence_parallel_size)", r"\1.\2", "Drop that", _is(1)),
    _Switch(rf"({CORRECTION})\.rollout_[ir]s.*", r"\1.bypass_mode", "Turn that off", _is_unset),
    _Switch(rf"{CORRECTION}\.rollout_[ir]s.*", f"{ROLLOUT}.calculate_log_probs"),
    _Switch(rf"({CORRECTION}\.rollout_[ir]s)_.*", r"\1", "Set that too"),
    _Switch(r"algorithm\.pf_ppo\..*", "algorithm.use_pf_ppo"),
    _Switch(r"(reward\.reward_manager)\.module\.path", r"\1.source", "Set that to importlib", _is("importlib")),
    _Switch(r"reward\.sandbox_fusion\..*", "reward.custom_reward_function.path", "Call it from there", _is_unset),
    _Switch(
        r"reward\.(reward_kwargs.*|max_\w+|timeout|estimated_tokens_per_request)",
        "reward.reward_manager.name",
        "Choose a manager that reads it",
        _is_not("naive"),
    ),
    _Switch(rf"({ROLLOUT}\.trace)\.(?!backend).*", r"\1.backend", "Set that too"),
    _Switch(rf"({ROLLOUT}\.quantization)_config_file", r"\1", "Set that too"),
    _Switch(r"(.*\.backend)\.MooncakeStore\..*", r"\1.storage_backend", "Change that", _is("MooncakeStore")),
    _Switch(r"global_profiler\.(?!steps).*", "global_profiler.steps", "Set running.profile_steps"),
]


def why_switched_off(name: str, config: Settings) -> str | None:
    """Says why a run would not obey the key, or returns None if it would. `config` is verl's, flattened."""
    if name == f"{ACTOR}.use_kl_loss" and config[name] and not config[f"{ACTOR}.kl_loss_coef"]:
        return "the loss's coefficient is 0. Set kl.placement=loss and kl.schedule=fixed instead."
    section = name.rpartition(".")[0]
    if style := config.get(f"{section}.warmup_style"):  # the old name of the schedule's type
        config = config | {f"{section}.lr_scheduler_type": style}
    for rule in (*_SWITCHES, *_switches_of_sections(name), *_switches_of_choices(name, config)):
        match = re.fullmatch(rule.keys, name)
        if not match:
            continue
        switch = match.expand(rule.switch)
        if switch in config and not rule.is_on(config[switch]):
            return f"verl.{switch} is {json.dumps(config[switch])}. {match.expand(rule.advice)}, or leave this key out."
    if name == _CLIP_RATIO and _is_clip_ratio_overruled(config):
        return f"verl.{_CLIP_RATIO}_low and clip_ratio_high win over it. Set those instead."
    return None


def _is_clip_ratio_overruled(config: Settings) -> bool:
    """Tells whether both ends are set, and to something else. An end that is null falls back to clip_ratio."""
    ends = {config[f"{_CLIP_RATIO}_low"], config[f"{_CLIP_RATIO}_high"]}
    return None not in ends and ends != {config[_CLIP_RATIO]}


def _switches_of_sections(name: str) -> Iterator[_Switch]:
    """Yields the switch that each section around the key may have. The run itself turns the queue on."""
    parts = name.split(".")
    for depth in range(1, len(parts)):
        section = ".".join(parts[:depth])
        for switch in (f"{section}.enable", f"{section}.enabled"):
            if switch not in (name, "transfer_queue.enable", "critic.enable"):
                yield _Switch(".*", switch)


def _switches_of_choices(name: str, config: Settings) -> Iterator[_Switch]:
    """Yields a switch if the key is a parameter of some estimators or losses, since the others turn it off."""
    table = verl_table()
    estimators = {choice: facts.reads for choice, facts in table.estimators.items() if facts}
    estimators[OWN_ADVANTAGE] = estimators["gae"] if config.get("critic.enable") else []  # for the critic's returns
    losses = table.losses | {OWN_LOSS: []}
    for switch, section, keys_by_choice in ((ESTIMATOR, "algorithm", estimators), (LOSS_MODE, ACTOR, losses)):
        parameter = name.removeprefix(f"{section}.")
        readers = [choice for choice, keys in keys_by_choice.items() if parameter in keys]
        if readers:
            others = [choice for choice in keys_by_choice if choice not in readers]
            named = [choice for choice in readers if choice != OWN_ADVANTAGE]
            yield _Switch(".*", switch, f"Choose {' or '.join(named)}", _is_not(*others))
