"""Generates answers outside training, by vLLM or by our own decoder. Both return tokens, with the stop token last."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from klrepro.machine.hardware import detect_machine
from klrepro.models.vllm_on_cpu import cpu_variables
from klrepro.util.errors import InputError, KlreproError, brief
from klrepro.util.paths import lasting_path

Tokens = list[int]

_VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",  # standard output is for --json
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # the warm-up would compile it, which takes the CUDA toolkit
    # In this process, a failure keeps its cause, and a kill leaves no engine behind.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
    "PYTHONSAFEPATH": "1",  # or the Pythons that vLLM starts import from the working directory
    "GLOO_SOCKET_IFNAME": "lo",
}
_NEW_TOKENS_IN_A_BATCH = 1024
_USUAL_SHARE = 0.9
_SPARE_SHARE = 0.02
_ON_THE_CPU = {"gpu_memory_utilization": 0.6, "max_num_seqs": 64, "max_num_batched_tokens": 2048}


class TransformersEngine:
    """Generates with our own decoder. `generate` is greedy, and `sample` takes one seed for each prompt."""

    name = "transformers"
    batch_size = 32

    def __init__(
        self, folder: Path, max_tokens: int, stop_ids: Sequence[int], dtype: str | None = None, device: str = "cpu"
    ) -> None:
        import transformers

        from klrepro.models.decoding import Sampling
        from klrepro.models.frozen import load_frozen
        from klrepro.models.token_tree import reads_trees

        transformers.logging.disable_progress_bar()
        try:
            self._model = load_frozen(folder, dtype or "float32", device=device)
        except Exception as error:  # transformers raises whatever its parsers do
            raise InputError(f"Could not load the model in {folder} ({brief(error)})") from error
        self._sampling = Sampling(max_tokens, stop_ids)
        if reads_trees(self._model):  # it reads the prompts' common start once a batch
            self.batch_size = max(self.batch_size, _NEW_TOKENS_IN_A_BATCH // max_tokens)

    def generate(self, prompts: Sequence[Tokens]) -> list[Tokens]:
        from klrepro.models.decoding import decode

        return [completion.token_ids for completion in decode(self._model, prompts, self._sampling)]

    def sample(self, prompts: Sequence[Tokens], seeds: Sequence[int], temperature: float, top_p: float) -> list[Tokens]:
        from klrepro.models.decoding import decode

        sampling = replace(self._sampling, temperature=temperature, top_p=top_p)
        completions = decode(self._model, prompts, sampling, [[seed] for seed in seeds])
        return [completion.token_ids for completion in completions]


class VllmEngine:
    """Generates with vLLM, on the card `gpu` or else on the CPU.

    Starting it cannot be undone: the process stays vLLM's.
    """

    name = "vllm"
    batch_size = 512

    def __init__(
        self,
        folder: Path,
        max_tokens: int,
        stop_ids: Sequence[int],
        longest_prompt: int,
        gpu: str | None,
        dtype: str | None = None,
        memory_share: float | None = None,
    ) -> None:
        set_vllm_environment(gpu)
        import vllm

        if not gpu:  # answers are saved and counted by the batch, and a large one can take an hour there
            self.batch_size = int(_ON_THE_CPU["max_num_seqs"])

        self._links = tempfile.TemporaryDirectory(prefix="klr-")
        link = Path(self._links.name, "model")
        link.symlink_to(folder.resolve())  # vLLM reads a path as a glob pattern
        default_dtype = "auto" if gpu else "float32"
        try:
            limits = {"gpu_memory_utilization": _share_of_the_card(memory_share)} if gpu else _ON_THE_CPU
            self._model = vllm.LLM(
                str(lasting_path(link)),
                dtype=dtype or default_dtype,
                max_model_len=longest_prompt + max_tokens,
                generation_config="vllm",  # a repetition penalty in the model's own would change greedy answers
                use_tqdm_on_load=False,
                **limits,
            )
        except Exception as error:  # vLLM raises whatever its loaders do
            cause = brief(error).replace(str(link), str(folder))
            raise KlreproError(f"vLLM could not start. {cause}") from error
        self._sampling = partial(vllm.SamplingParams, max_tokens=max_tokens, stop_token_ids=list(stop_ids))

    def generate(self, prompts: Sequence[Tokens]) -> list[Tokens]:
        return self._complete(prompts, self._sampling(temperature=0))

    def sample(self, prompts: Sequence[Tokens], seeds: Sequence[int], temperature: float, top_p: float) -> list[Tokens]:
        sampling = [self._sampling(temperature=temperature, top_p=top_p, seed=seed) for seed in seeds]
        return self._complete(prompts, sampling)

    def _complete(self, prompts: Sequence[Tokens], sampling: Any) -> list[Tokens]:
        requests = self._model.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False)
        return [list(request.outputs[0].token_ids) for request in requests]


def set_vllm_environment(gpu: str | None) -> None:
    """Sets this process up for vLLM. Call it early: CUDA reads its cards once, at the first call by any library."""
    os.environ.update(_VLLM_ENVIRONMENT, CUDA_VISIBLE_DEVICES=gpu or "-1")
    if not gpu:
        os.environ.update(cpu_variables(detect_machine().memory_gb))


def _share_of_the_card(wanted: float | None) -> float:
    """Limits the wanted share to what is free. vLLM refuses more, as on a card that also drives a desktop."""
    import torch

    free, whole = torch.cuda.mem_get_info()
    return min(wanted or _USUAL_SHARE, free / whole - _SPARE_SHARE)
