"""A recipe in verl's words: dotted settings, with a leading + on those that verl's YAML does not list."""

from pathlib import Path
from typing import Any

from klrepro.data.problems import EVALUATED_SPLITS, split_file
from klrepro.recipe.schema import Recipe

ACTOR = "actor_rollout_ref.actor"
REFERENCE = "actor_rollout_ref.ref"
ROLLOUT = "actor_rollout_ref.rollout"
MODELS = ("actor_rollout_ref.model", "critic.model")
ENGINES = (f"{ACTOR}.fsdp_config", f"{REFERENCE}.fsdp_config", "critic.fsdp")

AGENT_LOOP = "klrepro"
CPU_ROLLOUT = "klrepro_cpu"

_ROLLOUT_SEED_SPACING = 1000  # each vLLM replica adds its rank, so neighbouring seeds must not meet

Settings = dict[str, Any]


def translate(recipe: Recipe, seed: int) -> Settings:
    device = _on_gpus(recipe) if recipe.hardware.device == "cuda" else _on_cpu(recipe)
    return _batches(recipe) | _algorithm(recipe) | _seeds(seed) | _plug_ins() | device


def locations(model: str, data: Path) -> Settings:
    """Set twice: by name in the plan and the record, and to this machine's folders when a run starts."""
    return {
        **{f"{section}.path": model for section in MODELS},
        "data.train_files": [str(split_file(data, "train"))],
        "data.val_files": [str(split_file(data, split)) for split in EVALUATED_SPLITS],
    }


def guarantees(recipe: Recipe, steps_per_epoch: int) -> Settings:
    """What a complete record rests on. These are the only settings that `verl.` cannot change."""
    return {
        "trainer.val_before_train": True,
        "trainer.val_only": False,
        "trainer.test_freq": steps_per_epoch,
        f"{ROLLOUT}.val_kwargs.n": 1,
        "data.filter_overlong_prompts": False,
        "data.train_max_samples": -1,
        "data.val_max_samples": -1,
        "trainer.device": recipe.hardware.device,
        "trainer.n_gpus_per_node": recipe.hardware.ranks,
        "trainer.nnodes": 1,
        "trainer.v1.trainer_mode": "sync",
        "trainer.resume_mode": "disable",
        # verl loads the reference only for a KL term. With this one on in every arm, at a coefficient of 0 if
        # need be, all arms log KL from the same line of verl.
        "algorithm.use_kl_in_reward": True,
    }


def _batches(recipe: Recipe) -> Settings:
    return {
        "trainer.total_epochs": recipe.epochs,
        "data.train_batch_size": recipe.batch_size,
        "data.max_prompt_length": recipe.data.max_prompt_tokens,
        "data.max_response_length": recipe.rollout.max_response_tokens,
        "data.dataloader_num_workers": 0,  # rows are plain text until the agent loop
        f"{ACTOR}.ppo_mini_batch_size": recipe.actor.mini_batch,
        f"{ACTOR}.ppo_micro_batch_size_per_gpu": recipe.micro_batch,
        f"{REFERENCE}.log_prob_micro_batch_size_per_gpu": recipe.micro_batch,
        f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu": recipe.micro_batch,
        f"{ROLLOUT}.tensor_model_parallel_size": recipe.rollout.tensor_parallel,
        "critic.ppo_mini_batch_size": recipe.critic.mini_batch,
        "critic.ppo_micro_batch_size_per_gpu": recipe.micro_batch,  # required, though only the next line is read
        "+critic.ppo_infer_max_token_len_per_gpu": recipe.critic.max_tokens,
    }


def _algorithm(recipe: Recipe) -> Settings:
    is_ppo, kl = recipe.algorithm == "ppo", recipe.kl
    return {
        "algorithm.adv_estimator": "gae" if is_ppo else "grpo",
        "critic.enable": is_ppo,
        f"{ROLLOUT}.n": 1 if is_ppo else recipe.grpo.samples,
        f"{ACTOR}.strategy": "fsdp2",
        f"{ACTOR}.optim.lr": recipe.actor.lr,
        f"{ACTOR}.entropy_coeff": recipe.actor.entropy_bonus,
        "critic.strategy": "fsdp2",
        "critic.optim.lr": recipe.critic.lr,
        "algorithm.kl_penalty": kl.estimator,
        "algorithm.kl_ctrl.type": "adaptive" if kl.schedule == "phased" else "fixed",
        "algorithm.kl_ctrl.kl_coef": kl.coef,
        "algorithm.kl_ctrl.target_kl": kl.target,
        "algorithm.kl_ctrl.horizon": kl.horizon,
        f"{ACTOR}.use_kl_loss": kl.placement == "loss",
        f"{ACTOR}.kl_loss_coef": kl.coef if kl.placement == "loss" else 0.0,
        f"{ACTOR}.kl_loss_type": kl.estimator,
    }


def _seeds(seed: int) -> Settings:
    return {
        "data.seed": seed,
        f"{ROLLOUT}.seed": seed * _ROLLOUT_SEED_SPACING,
        f"{ACTOR}.data_loader_seed": seed,
        "critic.data_loader_seed": seed,
        **{f"{engine}.seed": seed for engine in ENGINES},  # the critic's seeds its new head
    }


def _plug_ins() -> Settings:
    return {
        "reward.custom_reward_function.path": "pkg://klrepro.train.reward",
        "reward.custom_reward_function.name": "strict_reward",
        f"{ROLLOUT}.agent.default_agent_loop": AGENT_LOOP,
        "trainer.v1.sampler.custom_sampler.path": "pkg://klrepro.train.replay",
        "trainer.v1.sampler.custom_sampler.name": "WholeBatchBuffer",
        "trainer.logger": ["console"],  # verl's default includes wandb
        "trainer.project_name": "klrepro",
    }


def _on_gpus(recipe: Recipe) -> Settings:
    return {
        f"{ROLLOUT}.name": "vllm",
        f"{ROLLOUT}.gpu_memory_utilization": recipe.rollout.memory_share,
        # These four change memory and not the maths. Without them vLLM's share and Adam's moments overfill a card.
        f"{ROLLOUT}.max_model_len": "${klrepro.sum:${data.max_prompt_length},${data.max_response_length}}",
        f"{ACTOR}.fsdp_config.optimizer_offload": True,
        "critic.fsdp.optimizer_offload": True,
        f"{ACTOR}.entropy_from_logits_with_chunking": True,
        **{f"{model}.use_remove_padding": True for model in MODELS},
    }


def _on_cpu(recipe: Recipe) -> Settings:
    return {
        f"{ROLLOUT}.name": CPU_ROLLOUT,
        f"{ROLLOUT}.dtype": "float32",
        f"{ACTOR}.use_torch_compile": False,
        **{f"{engine}.use_torch_compile": False for engine in ENGINES},
        **{f"+{engine}.mixed_precision": {"param_dtype": "fp32"} for engine in ENGINES},
        **{f"+{model}.override_config.attn_implementation": "sdpa" for model in MODELS},
        **{f"{model}.use_remove_padding": False for model in MODELS},  # packing needs flash-attn
        **{f"{model}.enable_gradient_checkpointing": False for model in MODELS},
        # Each of these is a process that imports torch; verl starts eight of each.
        f"{ROLLOUT}.agent.num_workers": 1,
        "reward.num_workers": 1,
        "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
    }
