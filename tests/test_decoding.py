import asyncio
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from klrepro.decoding import Sampling, decode

PROMPTS = [[5, 6, 7, 8, 9, 10], [11], [12, 13, 14]]


def test_greedy_answers_are_those_of_transformers(untrained_model):
    endless = decode(untrained_model, PROMPTS, Sampling(12, ()))
    stop = endless[1].token_ids[3]  # makes a row leave the batch early
    for prompt, completion in zip(PROMPTS, decode(untrained_model, PROMPTS, Sampling(12, [stop])), strict=True):
        alone = untrained_model.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False, eos_token_id=stop)
        assert completion.token_ids == alone[0, len(prompt) :].tolist()


def test_log_probabilities_are_those_of_a_plain_forward_pass(untrained_model):
    completion = decode(untrained_model, PROMPTS, Sampling(8, (), temperature=0.7))[1]
    logits = untrained_model(torch.tensor([PROMPTS[1] + completion.token_ids])).logits[0, :-1]
    expected = (logits / 0.7).log_softmax(-1)[range(8), completion.token_ids]
    assert completion.log_probs == pytest.approx(expected.tolist(), abs=1e-4)


def test_samples_follow_the_models_distribution(untrained_model):
    top = untrained_model(torch.tensor([PROMPTS[1]])).logits[0, -1].topk(3)
    drawn = Counter(c.token_ids[0] for c in decode(untrained_model, [PROMPTS[1]] * 4000, Sampling(1, (), 0.5, top_k=3)))
    assert set(drawn) == set(top.indices.tolist())
    shares = [drawn[token] / 4000 for token in top.indices.tolist()]
    assert shares == pytest.approx((top.values / 0.5).softmax(-1).tolist(), abs=0.025)


def rollouts(model_folder, prompts, seed, batch=256):
    from klrepro.cpu.server import GenerationServer

    server = GenerationServer(model_folder, SimpleNamespace(seed=seed, response_length=6, max_num_seqs=batch))
    sampling = {"temperature": 1.0, "top_k": -1, "top_p": 1.0, "stop_token_ids": []}

    async def ask():
        return await asyncio.gather(*(server.generate(prompt, sampling) for prompt in prompts))

    return {(*prompt, *output.token_ids) for prompt, output in zip(prompts, asyncio.run(ask()), strict=True)}


def test_the_seed_sets_the_rollouts_whatever_order_and_batches_they_come_in(model_folder):
    first = rollouts(model_folder, PROMPTS * 2, seed=1)
    assert len(first) == 6  # samples of one prompt differ
    assert rollouts(model_folder, PROMPTS[::-1] * 2, seed=1, batch=2) == first
    assert rollouts(model_folder, PROMPTS * 2, seed=2).isdisjoint(first)


def test_a_failure_in_decoding_reaches_the_caller(model_folder):
    with pytest.raises(IndexError):
        rollouts(model_folder, [[10**6]], seed=1)
