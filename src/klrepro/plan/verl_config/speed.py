"""verl's settings for speed. They leave the update the same, and give way to a user's own `verl.` settings."""

import re

from klrepro.models.shape import shape_of
from klrepro.plan.footprint import Footprint
from klrepro.plan.verl_config.translate import ACTOR, Settings, longest_sequence, offload
from klrepro.recipe.schema import Recipe

SPEED_KEYS = re.compile(r".*(use_dynamic_bsz|max_token_len_per_gpu|optimizer_offload|fused_kernel|use_torch_compile).*")

_OWN_PASSES = re.compile(r"actor_rollout_ref\..*(use_dynamic_bsz|micro_batch_size)")
_MODEL = "actor_rollout_ref.model"


def pass_settings(recipe: Recipe, lengths: Settings) -> Settings:
    """A dynamic pass takes the tokens of a micro-batch whose sequences are half as long as they may be."""
    running, settings = recipe.running, dict[str, object]()
    suits = recipe.hardware.device == "cuda" and recipe.packing and recipe.engine != "megatron"
    is_dynamic = suits if running.dynamic_batches == "auto" else running.dynamic_batches
    if is_dynamic and not any(_OWN_PASSES.search(key) for key in recipe.verl):
        tokens = longest_sequence(lengths) * max(2, recipe.micro_batch) // 2
        settings |= {f"{ACTOR}.use_dynamic_bsz": True, f"{ACTOR}.ppo_max_token_len_per_gpu": tokens}
    if running.fused_kernels:
        settings[f"{_MODEL}.use_fused_kernels"] = True
        settings[f"{_MODEL}.fused_kernel_options.impl_backend"] = running.fused_kernels
    return settings


def offload_settings(recipe: Recipe, flat: Settings) -> Settings:
    """For a run on GPUs. `flat` is verl's config, with the optimizers offloaded."""
    choice, kept = recipe.running.offload_optimizers, dict.fromkeys(offload(recipe, "optimizer"), False)
    if choice is True:
        return {}
    if choice == "auto":
        shape = recipe.engine != "megatron" and shape_of(recipe.model)
        if not shape or Footprint(recipe, flat | kept, shape).gpu_peak > recipe.hardware.gpu_memory_gb:
            return {}
    return dict(kept)
