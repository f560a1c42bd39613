"""Keys that verl has and that no run here obeys, whatever else is set. Each pattern comes with what to set instead."""

import re
from typing import Any

from klrepro.plan.verl_config.translate import ACTOR, REFERENCE, ROLLOUT, Settings

_ROLE = rf"({ACTOR}|{REFERENCE}|critic)"
_ENGINE = rf"{_ROLE}\.(fsdp_config|fsdp|megatron)"

# The V1 trainer and its workers never look these names up. A test holds the list to verl's source, both ways.
NEVER_READ = {
    r".*\.(freeze_vision_tower|use_prefix_grouper|calculate_sum_pi_squared|use_rollout_log_probs)": "",
    r".*\.(over_sample_rate|multi_stage_wake_up|num_repeat_rollouts|layer_name_map|sglang_engine_mode)": "",
    r".*\.(tiled_mlp|custom_async_server)(\..*)?": "",
    r".*\.(nccl_timeout|hybrid_engine|checkpoint_manager_class|standalone_gpu_memory_utilization|ib_device)": "",
    r".*\.(dist_checkpointing_prefix|router_replay\.(record|replay)_file|torch_memory\.(context|stacks|kw_args))": "",
    r".*\.(mtp\.speculative_\w+|model\.generation_config|(rollout|inference)\.server)": "",
    r"model_engine": "engine",
    r".*\.ppo_infer_micro_batch_size_per_gpu": "micro_batch or critic.max_tokens",
    r"data\.return_raw_input_ids": "",
    r"trainer\.(balance_batch|esi_redundant_time|ray_wait_register_center_timeout)": "",
    r"trainer\.v1\.(colocate|separate)_async\..*": "",
}

# These names are looked up, but in another section, by code that does not run here, or after being overwritten.
OVERRULED = {
    r"algorithm\.rollout_correction\.loss_type": "",
    rf"({ROLLOUT}(\.val_kwargs)?)\.do_sample": r"verl.\1.temperature",
    rf"{ROLLOUT}\.(repetition_penalty|skip_tokenizer_init|multi_turn\..*)": "",
    rf"{ROLLOUT}\.agent\.agent_loop_config_path": "",
    rf"{ROLLOUT}\.engine_kwargs\.(?!vllm\b)\w+.*": rf"+verl.{ROLLOUT}.engine_kwargs.vllm.NAME",
    rf"{ROLLOUT}\.log_prob_micro_batch_size": "micro_batch",
    rf"({ACTOR}\.ppo|{REFERENCE}\.log_prob)_micro_batch_size": "micro_batch",
    rf"{ACTOR}\.ppo_infer_max_token_len_per_gpu": f"verl.{ROLLOUT}.log_prob_max_token_len_per_gpu",
    rf"({ACTOR}|critic)\.grad_clip": r"verl.\1.optim.clip_grad",
    rf"({ACTOR}|{REFERENCE})\.use_torch_compile": r"verl.\1.fsdp_config.use_torch_compile",
    # The reference shares the actor's config class, but has no loss and no optimizer.
    rf"{REFERENCE}\.(ppo_.*|clip_.*|tau_.*|loss_.*|kl_.*|use_kl_loss|use_dynamic_bsz)": "",
    rf"{REFERENCE}\.(entropy_coeff|calculate_entropy|grad_clip|shuffle|data_loader_seed|optim\..*)": "",
    rf"{_ROLE}\.rollout_n": "grpo.samples",
    rf"{_ROLE}\.optim\.total_training_steps": "verl.trainer.total_training_steps",
    rf"({_ROLE}|{_ENGINE})\.use_remove_padding": "packing",
    rf"({_ROLE}|{_ENGINE})\.use_fused_kernels": "verl.actor_rollout_ref.model.use_fused_kernels",
    rf"{_ROLE}\.fsdp(_config)?\.strategy": "engine",
    rf"{_ROLE}\.fsdp(_config)?\.dtype": r"+verl.\1.fsdp\2.mixed_precision.param_dtype",
    rf"{_ENGINE}\.(infer_)?max_token_len_per_gpu": "",
    rf"({ACTOR}|{REFERENCE})\.\w+\.(use_dynamic_bsz|(infer_)?micro_batch_size_per_gpu)": "",
    rf"{ACTOR}\.qat\.(.*)": rf"verl.{ACTOR}.fsdp_config.qat.\1",
    r"skip\.(async_)?rollout\.(.*)": r"verl.skip.rollout_tq.\2",
    r".*\.turbo_config\..*": "",
    r"critic\.ulysses_sequence_parallel_size": "verl.critic.fsdp.ulysses_sequence_parallel_size",
    r"data\.truncation": "data.max_prompt_tokens",
    r"data\.trust_remote_code": "verl.actor_rollout_ref.model.trust_remote_code",
    r"data\.tokenizer": "verl.actor_rollout_ref.model.tokenizer_path",
    r"data\.(return_(raw_chat|full_prompt|multi_modal_inputs)|filter_overlong_prompts_workers|\w*tool_\w*path)": "",
    r"reward\.reward_manager\.module\.name": "verl.reward.reward_manager.name",
    r"trainer\.(use_v1|resume_from_path|v1\.sampler\.(max_off_policy_\w+|sync_refill_failed_groups))": "",
}


def why_ignored(name: str, config: Settings) -> str | None:
    """None also if the key that counts says the same. `config` is verl's, flattened."""
    for pattern, template in (NEVER_READ | OVERRULED).items():
        if match := re.fullmatch(pattern, name):
            right = match.expand(template)
            if (counts := right.removeprefix("verl.")) in config and config.get(name) == _as_for(name, config[counts]):
                return None
            advice = f"Set {right} instead." if right else "Leave it out."
            return f"verl's V1 trainer, as klrepro runs it, ignores that key. {advice}"
    return None


def _as_for(name: str, value: Any) -> Any:
    """Any temperature above 0 samples."""
    return bool(value) if name.endswith("do_sample") else value
