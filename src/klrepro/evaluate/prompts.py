"""Prompts with worked examples. With none, and a chat template, they are those of training."""

from collections.abc import Sequence
from typing import Any

from klrepro.data.problems import Problem

NEXT_QUESTION = "\nQuestion:"


def prompt_tokens(tokenizer: Any, problem: Problem, examples: Sequence[Problem]) -> list[int]:
    if not tokenizer.chat_template:
        shown = "".join(f"Question: {example.prompt}\nAnswer: {example.solution}\n\n" for example in examples)
        return tokenizer.encode(f"{shown}Question: {problem.prompt}\nAnswer:")
    turns = [turn for each in examples for turn in (*each.messages, {"role": "assistant", "content": each.solution})]
    return tokenizer.apply_chat_template([*turns, *problem.messages], add_generation_prompt=True, return_dict=False)
