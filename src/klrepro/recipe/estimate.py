"""A rough cost of a plan, from public timings of the same kind of run."""

from dataclasses import dataclass

from klrepro.recipe.plan import Plan, Run


@dataclass(frozen=True)
class Estimate:
    gpu_hours: float | None
    disk_gb: float | None
    basis: str


@dataclass(frozen=True)
class _Timing:
    gpus: int
    ppo_seconds: float
    """For 1,024 sequences; likewise grpo_seconds."""
    grpo_seconds: float
    source: str


_TIMINGS = {
    "Qwen/Qwen2.5-7B": _Timing(
        gpus=8,
        ppo_seconds=38,
        grpo_seconds=(145 + 180) / 2 / 5,
        source="public logs of 7B models on 8 GPUs (PPO 38 s a step; GRPO with 5 samples 145 to 180 s)",
    ),
    "Qwen/Qwen2.5-0.5B-Instruct": _Timing(
        gpus=1,
        ppo_seconds=4 * (17.8 + 5.4 + 5.7 + 16.5 + 20.8),
        grpo_seconds=4 * (17.8 + 5.4 + 20.8),
        source="the public log of this model on one GPU (66 s for 256 sequences; 44 s without the critic's stages)",
    ),
}
_PARAMETERS = {"Qwen/Qwen2.5-7B": 7.62e9, "Qwen/Qwen2.5-0.5B-Instruct": 0.494e9}
_PARAMETERS |= {"HuggingFaceTB/SmolLM2-135M-Instruct": 0.135e9, "mini": 0.26e6}
_DOWNLOAD_BYTES = 2  # bfloat16
_CHECKPOINT_BYTES = 12  # float32 weights and Adam's two moments
_CHECKPOINTS_AT_ONCE = 2  # the rollback target, and the one that is being written


def estimate_cost(plan: Plan) -> Estimate:
    name = plan.recipe.model.name
    disk_gb = None
    if name in _PARAMETERS:
        models = [_CHECKPOINTS_AT_ONCE * (1 + run.verl["critic"]["enable"]) for run in plan.runs]
        saved = sum(models) if plan.recipe.running.keep_checkpoints else max(models)
        each_parameter = _DOWNLOAD_BYTES * (1 + len(plan.runs)) + _CHECKPOINT_BYTES * saved
        disk_gb = round(_PARAMETERS[name] * each_parameter / 1e9, 2)
    disk_basis = "Disk is the model, each run's export and the checkpoints kept at once." if disk_gb is not None else ""

    if plan.recipe.hardware.device == "cpu":
        return Estimate(0.0, disk_gb, f"No GPU is used. {disk_basis}".strip())
    if name not in _TIMINGS:
        return Estimate(None, disk_gb, f"No public timing is known for this model. {disk_basis}".strip())
    timing = _TIMINGS[name]
    hours = sum(_gpu_seconds(run, timing) for run in plan.runs) / 3600
    basis = f"Not measured: scaled by sequences from {timing.source}, without start-up or evaluation. {disk_basis}"
    return Estimate(round(hours, 1), disk_gb, basis)


def _gpu_seconds(run: Run, timing: _Timing) -> float:
    sequences = run.steps * run.verl["data"]["train_batch_size"] * run.verl["actor_rollout_ref"]["rollout"]["n"]
    return (
        timing.gpus * sequences / 1024 * (timing.ppo_seconds if run.verl["critic"]["enable"] else timing.grpo_seconds)
    )
