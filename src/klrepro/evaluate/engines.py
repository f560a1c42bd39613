"""Greedy generation: vLLM on a GPU, batched transformers otherwise. Both return tokens, with the stop token last."""

import os
from collections.abc import Sequence
from pathlib import Path

from klrepro.errors import InputError, brief

Tokens = list[int]

_VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",  # standard output is for --json
    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
}


class TransformersEngine:
    name = "transformers"
    batch_size = 32

    def __init__(self, folder: Path, max_tokens: int, stop_ids: Sequence[int]) -> None:
        import torch
        import transformers

        from klrepro.decoding import Sampling
        from klrepro.kv_cache import GROUPED_ATTENTION

        transformers.logging.disable_progress_bar()
        try:
            self._model = transformers.AutoModelForCausalLM.from_pretrained(
                folder, dtype=torch.float32, attn_implementation=GROUPED_ATTENTION
            ).eval()
        except Exception as error:  # transformers raises whatever its parsers do
            raise InputError(f"Could not load the model in {folder} ({brief(error)})") from error
        self._sampling = Sampling(max_tokens, stop_ids)

    def generate(self, prompts: Sequence[Tokens]) -> list[Tokens]:
        from klrepro.decoding import decode

        return [completion.token_ids for completion in decode(self._model, prompts, self._sampling)]


class VllmEngine:
    name = "vllm"
    batch_size = 512

    def __init__(self, folder: Path, max_tokens: int, stop_ids: Sequence[int], longest_prompt: int, gpu: str) -> None:
        os.environ.update(_VLLM_ENVIRONMENT, CUDA_VISIBLE_DEVICES=gpu)
        import vllm

        # Not the model's own generation config: a repetition penalty there would change greedy answers.
        self._model = vllm.LLM(str(folder), max_model_len=longest_prompt + max_tokens, generation_config="vllm")
        self._sampling = vllm.SamplingParams(temperature=0, max_tokens=max_tokens, stop_token_ids=list(stop_ids))

    def generate(self, prompts: Sequence[Tokens]) -> list[Tokens]:
        requests = self._model.generate([{"prompt_token_ids": ids} for ids in prompts], self._sampling, use_tqdm=False)
        return [list(request.outputs[0].token_ids) for request in requests]
