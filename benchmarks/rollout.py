"""The CPU rollout's decoding against one batched call of transformers' `generate`, both greedy and in float32."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.measuring import Figure, timed
from klrepro.data.models import load_tokenizer, prepare_model, prompt_token_ids, stop_token_ids
from klrepro.data.prepare import load_splits
from klrepro.evaluate.engines import Tokens, TransformersEngine
from klrepro.recipe.plan import make_plan

_PROMPTS = 64


def against_generate(gsm8k: Path) -> Iterator[Figure]:
    recipe = make_plan("pilot").recipe
    folder, limit = prepare_model(recipe.model, print).folder, recipe.rollout.max_response_tokens
    tokenizer = load_tokenizer(folder)
    prompts = prompt_token_ids(tokenizer, load_splits("gsm8k", gsm8k)["dev"][:_PROMPTS])
    stop_ids = stop_token_ids(folder, tokenizer, recipe.model.stop_tokens)
    engine = TransformersEngine(folder, limit, stop_ids)  # the model and the call of the rollout server
    our_seconds, ours = timed(lambda: engine.generate(prompts))
    their_seconds, theirs = _generate(folder, tokenizer, prompts, limit, stop_ids)

    our_rate, their_rate = sum(map(len, ours)) / our_seconds, sum(map(len, theirs)) / their_seconds
    lengths = f"answers of {min(map(len, ours))} to {max(map(len, ours))} tokens"
    detail = f"{our_rate:.0f} against {their_rate:.0f} tokens a second; {lengths}."
    yield Figure("CPU rollout against generate", our_rate / their_rate, "times as fast", at_least=1.5, detail=detail)
    same = sum(mine == other for mine, other in zip(ours, theirs, strict=True))
    yield Figure("answers that are the same", same, f"of {_PROMPTS}", at_least=_PROMPTS - 2)  # rounding can flip a tie


def _generate(
    folder: Path, tokenizer: Any, prompts: list[Tokens], limit: int, stop_ids: list[int]
) -> tuple[float, list[Tokens]]:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    batch = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
    seconds, rows = timed(lambda: model.generate(**batch, max_new_tokens=limit, do_sample=False, eos_token_id=stop_ids))
    answers = rows[:, batch["input_ids"].shape[1] :].tolist()
    ends = [next((place + 1 for place, token in enumerate(row) if token in stop_ids), limit) for row in answers]
    return seconds, [row[:end] for row, end in zip(answers, ends, strict=True)]
