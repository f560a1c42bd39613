"""Translates a recipe into verl's words: dotted settings, with a leading + on those that verl's YAML does not list."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

from klrepro.spec.lookup import own_function
from klrepro.spec.recipe import Recipe
from klrepro.spec.schedules import scaled_horizon
from klrepro.tasks.problems import EVALUATED_SPLITS, split_file
from klrepro.util.errors import InputError, unknown_name
from klrepro.verl.config.algorithms import ALGORITHMS
from klrepro.verl.config.backends import backend_of

ACTOR = "actor_rollout_ref.actor"
REFERENCE = "actor_rollout_ref.ref"
ROLLOUT = "actor_rollout_ref.rollout"
CRITIC = "critic"
ACTOR_MODEL = "actor_rollout_ref.model"
CRITIC_MODEL = "critic.model"
MODELS = (ACTOR_MODEL, CRITIC_MODEL)
REWARD_FUNCTION = "reward.custom_reward_function"
ULYSSES = "ulysses_sequence_parallel_size"
_AGENT_WORKERS = f"{ROLLOUT}.agent.num_workers"
_REWARD_WORKERS = "reward.num_workers"
_STORAGE_UNITS = "transfer_queue.backend.SimpleStorage.num_data_storage_units"
HELPER_COUNTS = (_AGENT_WORKERS, _REWARD_WORKERS, _STORAGE_UNITS)
MICRO_BATCH_KEYS = (
    f"{ACTOR}.ppo_micro_batch_size_per_gpu",
    f"{REFERENCE}.log_prob_micro_batch_size_per_gpu",
    f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu",
)
WEIGHT_BUCKET = f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes"

ESTIMATOR = "algorithm.adv_estimator"
LOSS_MODE = f"{ACTOR}.policy_loss.loss_mode"
# The names in verl's registries under which a user's functions stand.
OWN_ADVANTAGE = "own_advantage"
OWN_LOSS = "own_loss"

AGENT_LOOP = "klrepro"
OUR_REWARDS = "pkg://klrepro.verl.runtime.rewarder"
WRAPPED_MANAGERS = ("naive", "dapo", "rate_limited")
"""The reward managers under which we put a function of ours around the user's."""

_WHOLE_STATE = ["model", "optimizer", "extra"]
_ROLLOUT_SEED_SPACING = 1000  # each vLLM replica adds its rank, so neighbouring seeds must not meet

Settings = dict[str, Any]
"""Values by dotted key."""


class EngineSections(NamedTuple):
    """Where each role has its training engine's settings."""

    actor: str
    reference: str
    critic: str


def translate(recipe: Recipe, seed: int) -> Settings:
    return {
        **_batches(recipe),
        **_prompts(recipe),
        **_algorithm(recipe),
        **_engine(recipe),
        **_new_weights(recipe),
        **_profiling(recipe),
        **_plug_ins(),
        **_logging(recipe),
        **_reward(recipe),
        **_rollout(recipe),
        **_precision(recipe),
        **_helpers(recipe),
        **(_on_gpus(recipe) if recipe.hardware.device == "cuda" else _on_cpu(recipe)),
        **_seeds(recipe, seed),
    }


def keys_set_by(recipe: Recipe) -> set[str]:
    """Returns the keys of the recipe's `verl.` settings, without their +."""
    return {key.lstrip("+") for key in recipe.verl}


def rewards_in_loop(recipe: Recipe) -> bool:
    """Tells whether our agent loop computes the reward. A user's own reward settings go to verl's reward workers."""
    return not any(key.startswith("reward.") for key in keys_set_by(recipe))


def engines(recipe: Recipe) -> EngineSections:
    if recipe.engine == "megatron":
        return EngineSections(f"{ACTOR}.megatron", f"{REFERENCE}.megatron", "critic.megatron")
    return EngineSections(f"{ACTOR}.fsdp_config", f"{REFERENCE}.fsdp_config", "critic.fsdp")


def offload(recipe: Recipe, what: Literal["optimizer", "param"]) -> Settings:
    """Offloads that part of the actor and the critic. verl always offloads the reference."""
    sections = engines(recipe)
    return {f"{engine}.{what}_offload": True for engine in (sections.actor, sections.critic)}


def micro_batches(size: int) -> Settings:
    return dict.fromkeys(MICRO_BATCH_KEYS, size)


def sdpa() -> Settings:
    return {f"+{model}.override_config.attn_implementation": "sdpa" for model in MODELS}


def with_actor_lr(rate: float) -> Settings:
    return {f"{ACTOR}.optim.lr": rate}


def cut_short(steps: int) -> Settings:
    """Ends a run after so many steps, and saves each of them."""
    return {"trainer.total_training_steps": steps, "trainer.save_freq": 1}


def chosen_functions(recipe: Recipe) -> Settings:
    """Returns the settings for the recipe's `advantage` and `loss`, as far as it has them."""
    settings = {}
    if recipe.advantage is not None:
        settings[ESTIMATOR] = OWN_ADVANTAGE if own_function(recipe.advantage) else recipe.advantage
    if recipe.loss is not None:
        settings[LOSS_MODE] = OWN_LOSS if own_function(recipe.loss) else recipe.loss
    return settings


def may_fall_back_to_grpo(recipe: Recipe) -> bool:
    return recipe.algorithm == "ppo" and recipe.guard.last_resort == "grpo"


def grpo_fallback(recipe: Recipe) -> Settings:
    """Turns a PPO run into GRPO, as the arm grpo has it. A run without a KL term stays without one."""
    placement = "none" if recipe.kl.placement == "none" else "loss"
    kl = recipe.kl.model_copy(update={"placement": placement, "schedule": "fixed"})
    as_ppo = _algorithm(recipe)
    loss = "vanilla" if recipe.loss else None
    as_grpo = _algorithm(recipe.model_copy(update={"algorithm": "grpo", "advantage": None, "loss": loss, "kl": kl}))
    changed = {key: value for key, value in as_grpo.items() if value != as_ppo[key]}
    return changed | {"algorithm.kl_ctrl.kl_coef": 0.0}


def length_dependent(recipe: Recipe, steps_per_epoch: int, steps: int, sequences: int) -> Settings:
    """Returns what follows from the run's length, which `verl.` settings can change."""
    return {
        "trainer.save_freq": recipe.save_every or steps_per_epoch,
        "algorithm.kl_ctrl.horizon": recipe.kl.horizon or scaled_horizon(steps, sequences, recipe.kl),
    }


def locations(model: str, data: Path) -> Settings:
    """Says where the model and the problems are.

    These are set twice: by name in the plan and the record, and to this machine's folders when a run starts.
    """
    return {
        **{f"{section}.path": model for section in MODELS},
        "data.train_files": [str(split_file(data, "train"))],
        "data.val_files": [str(split_file(data, split)) for split in EVALUATED_SPLITS],
    }


def guarantees(recipe: Recipe, steps_per_epoch: int) -> Settings:
    """Returns what a complete record rests on. These are the only settings that `verl.` cannot change."""
    return {
        "trainer.val_before_train": True,
        "trainer.val_only": False,
        "trainer.test_freq": steps_per_epoch,
        f"{ROLLOUT}.val_kwargs.n": 1,
        "data.filter_overlong_prompts": False,
        "data.train_max_samples": -1,
        "data.val_max_samples": -1,
        "trainer.device": recipe.hardware.device,
        "trainer.n_gpus_per_node": recipe.actor_ranks // recipe.hardware.nodes,
        "trainer.nnodes": recipe.hardware.nodes,
        "trainer.v1.trainer_mode": "sync",
        # Each launch names its checkpoint. verl's rotation can delete the only good one.
        "trainer.resume_mode": "disable",
        "trainer.max_actor_ckpt_to_keep": None,
        "trainer.max_critic_ckpt_to_keep": None,
        "trainer.remove_previous_ckpt_in_save": False,
        "trainer.del_local_ckpt_after_load": False,
        **_whole_checkpoints(ACTOR),
        **_whole_checkpoints(CRITIC),
        # verl loads the reference only for a KL term. With this one on in every arm, at a coefficient of 0 if
        # need be, all arms log KL from the same line of verl.
        "algorithm.use_kl_in_reward": True,
    }


def _whole_checkpoints(role: str) -> Settings:
    return {
        f"{role}.checkpoint.save_contents": _WHOLE_STATE,
        f"{role}.checkpoint.load_contents": _WHOLE_STATE,
        f"{role}.checkpoint.async_save": False,
    }


def _batches(recipe: Recipe) -> Settings:
    return {
        "trainer.total_epochs": recipe.epochs,
        "data.train_batch_size": recipe.batch_size,
        "data.max_prompt_length": recipe.data.max_prompt_tokens,
        "data.max_response_length": recipe.rollout.max_response_tokens,
        "data.dataloader_num_workers": 0,  # rows are plain text until the agent loop
        f"{ACTOR}.ppo_mini_batch_size": recipe.actor.mini_batch,
        **micro_batches(recipe.micro_batch),
        f"{ROLLOUT}.tensor_model_parallel_size": recipe.rollout.tensor_parallel,
        "critic.ppo_mini_batch_size": recipe.critic.mini_batch,
        "critic.ppo_micro_batch_size_per_gpu": recipe.micro_batch,  # required, though only the next line is read
        "+critic.ppo_infer_max_token_len_per_gpu": recipe.critic.max_tokens,
    }


def _prompts(recipe: Recipe) -> Settings:
    arguments = recipe.model.chat_template_arguments
    return {f"+data.apply_chat_template_kwargs.{name}": value for name, value in arguments.items()}


def _algorithm(recipe: Recipe) -> Settings:
    if recipe.algorithm not in ALGORITHMS:
        raise InputError(unknown_name("algorithm", recipe.algorithm, ALGORITHMS))
    algorithm = ALGORITHMS[recipe.algorithm]
    kl = recipe.kl
    return {
        **algorithm.settings,
        ESTIMATOR: algorithm.estimator,
        **chosen_functions(recipe),
        "critic.enable": recipe.algorithm == "ppo",
        f"{ROLLOUT}.n": recipe.grpo.samples if algorithm.has_groups else 1,
        f"{ACTOR}.optim.lr": recipe.actor.lr,
        f"{ACTOR}.entropy_coeff": recipe.actor.entropy_bonus,
        "critic.optim.lr": recipe.critic.lr,
        "algorithm.kl_penalty": kl.estimator,
        "algorithm.kl_ctrl.type": "adaptive" if kl.schedule == "phased" else "fixed",
        "algorithm.kl_ctrl.kl_coef": kl.coef,
        "algorithm.kl_ctrl.target_kl": kl.target,
        f"{ACTOR}.use_kl_loss": kl.placement == "loss",
        f"{ACTOR}.kl_loss_coef": kl.coef if kl.placement == "loss" else 0.0,
        f"{ACTOR}.kl_loss_type": kl.estimator,
    }


def _engine(recipe: Recipe) -> Settings:
    settings: Settings = {f"{role}.strategy": recipe.engine for role in (ACTOR, CRITIC)}
    settings |= {f"{model}.use_remove_padding": recipe.packing for model in MODELS}
    if recipe.engine == "megatron":
        for engine in engines(recipe):
            settings[f"{engine}.tensor_model_parallel_size"] = recipe.rollout.tensor_parallel
            settings[f"{engine}.use_remove_padding"] = recipe.packing
    return settings


def _new_weights(recipe: Recipe) -> Settings:
    """Sets up the adapters and the value head."""
    settings: Settings = {}
    if recipe.lora.rank:
        for model in MODELS:
            settings |= {f"{model}.lora_rank": recipe.lora.rank, f"{model}.lora_alpha": recipe.lora.alpha}
    if recipe.critic.head_std:  # the head is all that transformers has to initialise
        settings["+critic.model.override_config.initializer_range"] = recipe.critic.head_std
    return settings


def _seeds(recipe: Recipe, seed: int) -> Settings:
    return {
        "data.seed": seed,
        f"{ROLLOUT}.seed": seed * _ROLLOUT_SEED_SPACING,
        f"{ACTOR}.data_loader_seed": seed,
        "critic.data_loader_seed": seed,
        **{f"{engine}.seed": seed for engine in engines(recipe)},  # these seed the adapters and the value head
    }


def _profiling(recipe: Recipe) -> Settings:
    if not recipe.running.profile_steps:
        return {}
    settings: Settings = {"global_profiler.tool": "nsys", "global_profiler.steps": recipe.running.profile_steps}
    for role in (ACTOR, REFERENCE, CRITIC):
        settings[f"{role}.profiler.enable"] = True
        settings[f"{role}.profiler.all_ranks"] = True
    return settings


def _plug_ins() -> Settings:
    return {
        "data.custom_cls.path": "pkg://klrepro.verl.runtime.dataset",
        "data.custom_cls.name": "LeanDataset",
        f"{ROLLOUT}.agent.default_agent_loop": AGENT_LOOP,
        "trainer.v1.sampler.custom_sampler.path": "pkg://klrepro.verl.runtime.replay",
        "trainer.v1.sampler.custom_sampler.name": "WholeBatchBuffer",
    }


def _logging(recipe: Recipe) -> Settings:
    loggers = ["console"]  # verl's default includes wandb
    if recipe.running.tensorboard:
        loggers.append("tensorboard")
    return {"trainer.logger": loggers, "trainer.project_name": "klrepro"}


def _reward(recipe: Recipe) -> Settings:
    settings: Settings = {f"{REWARD_FUNCTION}.path": OUR_REWARDS, f"{REWARD_FUNCTION}.name": "strict_reward"}
    if recipe.format_score:
        settings[f"{REWARD_FUNCTION}.name"] = "reward_with_format"
        settings[f"+{REWARD_FUNCTION}.reward_kwargs"] = {"format_score": recipe.format_score}
    return settings


def _rollout(recipe: Recipe) -> Settings:
    backend = backend_of(recipe)
    section = {"name": backend.verl_name, **backend.settings(recipe)}
    return {f"{ROLLOUT}.{key}": value for key, value in section.items()}


def _precision(recipe: Recipe) -> Settings:
    if recipe.dtype == "bfloat16":  # verl's default
        return {}
    passes = {f"+{engine}.mixed_precision": {"param_dtype": "fp32"} for engine in engines(recipe)}
    return {f"{ROLLOUT}.dtype": "float32", **passes}


def _helpers(recipe: Recipe) -> Settings:
    """Starts fewer helper processes. Each takes 0.6 GB, and verl starts eight of each kind whatever the machine."""
    ranks = recipe.hardware.ranks if recipe.hardware.device == "cuda" else 1
    return {
        _AGENT_WORKERS: min(8, 2 * ranks),
        _REWARD_WORKERS: 0 if rewards_in_loop(recipe) else min(8, ranks),
        _STORAGE_UNITS: min(8, ranks),
    }


def _on_gpus(recipe: Recipe) -> Settings:
    """Saves memory, and leaves the maths alone. Otherwise vLLM's share and Adam's moments overfill a card."""
    settings = {**offload(recipe, "optimizer"), f"{ACTOR}.entropy_from_logits_with_chunking": True}
    if recipe.engine != "megatron":  # verl compiles only the entropy, whose chunks recompile it for each length
        settings[f"{engines(recipe).actor}.use_torch_compile"] = False
    if recipe.dtype == "float32":  # flash-attn takes no float32
        settings |= sdpa()
    return settings


def _on_cpu(recipe: Recipe) -> Settings:
    settings: Settings = {}
    if recipe.arithmetic == "portable":
        # Plain AdamW takes its square root from MKL, whose last bit depends on the processor.
        settings |= {f"{role}.optim.override_optimizer_config": {"fused": True} for role in (ACTOR, CRITIC)}
    settings |= {f"{section}.use_torch_compile": False for section in (ACTOR, *engines(recipe))}
    settings |= sdpa()
    settings |= {f"{model}.enable_gradient_checkpointing": False for model in MODELS}
    return settings
