"""`klrepro evaluate`."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from klrepro.evaluate.answering import Evaluation, answer_problems, context_length
from klrepro.machine.hardware import HOW_TO_STAY_ON_THE_CPU, detect_machine
from klrepro.machine.leases import lease_any
from klrepro.machine.prerequisites import require_training, require_triton_toolchain, require_vllm
from klrepro.models.prepare import prepare_model
from klrepro.protocol.intervals import wilson_interval
from klrepro.protocol.rules import load_protocol
from klrepro.recipe.load import RECIPES
from klrepro.recipe.schema import MINI_MODEL, Hardware, Model, RolloutEngine
from klrepro.record.scores import SCORES, Scored
from klrepro.tasks.prepare import load_splits
from klrepro.util.errors import InputError
from klrepro.util.numbers import percent
from klrepro.util.terminal import say
from klrepro.util.yaml_text import read_yaml

_ONE_GPU = Hardware(device="cuda", ranks=1, nodes=1, gpu_memory_gb=0, host_memory_gb=0)


def evaluate_model(
    name: str,
    *,
    revision: str = "main",
    data: str | None = None,
    gsm8k: Path | None = None,
    split: str = "test",
    limit: int | None = None,
    shots: int = 0,
    max_tokens: int | None = None,
    out: Path | None = None,
    engine: RolloutEngine | None = None,
) -> dict[str, Any]:
    require_training()
    if not name:
        raise InputError("Name a model: a hub name or a folder.")
    base = read_yaml(RECIPES / "base.yaml")
    model = Model(name=name, revision=revision, stop_tokens=base["model"]["stop_tokens"])
    data = data or ("generated" if name == MINI_MODEL else "gsm8k")
    splits, machine = load_splits(data, gsm8k), detect_machine()
    gpus = [] if engine == "torch" else machine.able_gpus(_ONE_GPU)
    if machine.gpu_fault and not gpus and engine != "torch":
        raise InputError(f"{machine.gpu_fault} {HOW_TO_STAY_ON_THE_CPU}")
    if shots > len(splits["train"]):
        raise InputError(f"--shots can be at most {len(splits['train']):,}, the size of the training split.")
    if gpus or engine == "vllm":
        require_vllm()
    if gpus:
        require_triton_toolchain()
    prepared = prepare_model(model, say)
    evaluation = Evaluation(
        model=prepared,
        problems=splits[split][:limit],
        examples=splits["train"][:shots],
        max_tokens=max_tokens or min(base["rollout"]["max_response_tokens"], context_length(prepared) // 2),
        stop_tokens=model.stop_tokens,
        gpu=None,
        vllm_on_cpu=engine == "vllm" and not gpus,
    )
    label = re.sub(r"[^\w.-]", "-", model.public_name()) + "-" + evaluation.model.revision.removeprefix("sha256:")[:8]
    stem = f"{data}-{split}-{shots}-shot-{evaluation.max_tokens}" + (f"-{engine}" if engine else "")
    out = out or Path("results/evaluate", label, f"{stem}.jsonl")
    with lease_any(gpus, say) as gpu:
        evaluation = replace(evaluation, gpu=gpu)
        scored, confidence = Scored.of(answer_problems(evaluation, out, say)), load_protocol().confidence
    intervals = {
        f"{score}_interval": wilson_interval(getattr(scored, score).sum(), len(scored.strict), confidence)
        for score in SCORES
    }
    about = {"model": model.public_name(), "dataset": data, "split": split, "shots": shots, "engine": evaluation.engine}
    return about | scored.shares() | intervals | {"file": str(out)}


def describe_evaluation(found: dict[str, Any]) -> str:
    scores = ", ".join(f"{score} {percent(found[score], found[f'{score}_interval'])}" for score in SCORES)
    return (
        f"{found['model']} on {found['n']:,} {found['dataset']} {found['split']} problems, "
        f"{found['shots']}-shot: {scores}\n"
        f"In format {found['format_rate']:.1%}, truncated {found['truncated']:.1%}. The answers are in {found['file']}"
    )
