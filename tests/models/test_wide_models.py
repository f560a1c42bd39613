"""What is there for the speed of a real model on the CPU gives plain transformers' numbers."""

import asyncio
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from transformers import AutoModelForCausalLM, Qwen2Config, Qwen2ForCausalLM

from klrepro.cpu.frozen_layers import map_frozen_weights
from klrepro.models.decoding import Sampling, decode
from klrepro.models.frozen import PrearrangedLinear, load_adapter_weights, load_frozen
from klrepro.models.shape import MIN_WIDTH
from klrepro.models.shared_prefixes import share_prefixes

SEQUENCES = [[1, 2, 3, 4, 5, 6], [1, 2, 3, 7], [1, 2, 3, 7, 5], [8, 2, 3]]
DISTINCT = 6 + 1 + 1 + 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": MIN_WIDTH, "intermediate_size": 64, "num_hidden_layers": 2}
    config = Qwen2Config(num_attention_heads=4, num_key_value_heads=2, initializer_range=0.1, **sizes)
    model = Qwen2ForCausalLM(config)
    torch.nn.init.normal_(model.model.layers[0].self_attn.q_proj.bias)
    model.bfloat16().save_pretrained(folder := tmp_path_factory.mktemp("wide"))
    return folder


def with_adapter(folder):
    torch.manual_seed(0)
    config = LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear", init_lora_weights=False)
    return get_peft_model(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), config)


def batch(layout):
    if layout == "packed":
        tokens, positions = ([each for row in rows for each in row] for rows in (SEQUENCES, map(range, [6, 4, 5, 3])))
        return {"input_ids": torch.tensor([tokens]), "position_ids": torch.tensor([positions])}
    rows = [torch.tensor(sequence) for sequence in SEQUENCES]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=layout)
    mask = (tokens > 0).long()
    return {"input_ids": tokens, "attention_mask": mask, "position_ids": (mask.cumsum(-1) - 1) * mask}


def logits_and_gradients(model, inputs):
    logits = model(**inputs, use_cache=False).logits[inputs["input_ids"] > 0]
    (logits.float().log_softmax(-1)[:, 0] * torch.arange(len(logits))).sum().backward()
    return logits, torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])


def tuned(folder, in_float32=True):
    model = with_adapter(folder).train()
    map_frozen_weights(model.get_base_model(), folder, in_float32=in_float32, with_output_layer=True)
    share_prefixes(model.get_base_model())
    return model


@pytest.mark.parametrize("layout", ["right", "left", "packed"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_training_pass_computes_each_distinct_token_once_and_gives_the_same_gradients(folder, layout, checkpointing):
    model = tuned(folder)
    rows = []
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model.get_base_model().model.layers[1].mlp.up_proj.register_forward_pre_hook(
        lambda layer, inputs: rows.append(inputs[0].shape[:2])
    )
    plain = logits_and_gradients(with_adapter(folder), batch(layout))
    for ours, theirs in zip(logits_and_gradients(model, batch(layout)), plain, strict=True):
        assert (ours - theirs).norm() < 1e-5 * theirs.norm()
    assert set(rows) == {(1, DISTINCT)}
    assert [name for name in model.state_dict() if name.endswith("base_layer.weight")] == []


def test_in_bfloat16_it_differs_only_by_rounding(folder):
    exact = logits_and_gradients(with_adapter(folder), batch("right"))
    with torch.autocast("cpu", torch.bfloat16):
        rounded = logits_and_gradients(tuned(folder, in_float32=False), batch("right"))
    for ours, theirs in zip(rounded, exact, strict=True):
        assert 1e-4 < (ours - theirs).norm() / theirs.norm() < 0.1


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.2)])
def test_the_decoder_samples_from_the_adapted_model(folder, dtype, tolerance):
    trained = with_adapter(folder)
    model = load_frozen(folder, dtype, trained.peft_config["default"].to_dict())
    load_adapter_weights(model, get_peft_model_state_dict(trained))
    assert sum(isinstance(layer, PrearrangedLinear) for layer in model.modules()) == 2 * 7 + 1
    prompts = [prompt for prompt in SEQUENCES for _ in range(3)]
    completions = decode(model, prompts, Sampling(10, range(8), temperature=1.0))
    assert len({len(each.token_ids) for each in completions}) > 3  # rows leave the batch, and others take their place
    for prompt, completion in zip(prompts, completions, strict=True):
        logits = trained(torch.tensor([prompt + completion.token_ids])).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(logits)), completion.token_ids]
        assert completion.log_probs == pytest.approx(expected.tolist(), abs=tolerance)


@pytest.mark.parametrize(("stored", "scale"), [(torch.float32, 1), (torch.bfloat16, 1), (torch.bfloat16, 1e9)])
def test_packing_rounds_no_weight(stored, scale):
    torch.manual_seed(0)
    layer = torch.nn.Linear(64, 32, bias=False)
    rows = torch.randn(2, 3, 64)
    layer.weight.data = (layer.weight.data * scale).to(stored)
    expected = rows @ layer.weight.float().T
    assert (PrearrangedLinear(layer, torch.float32)(rows) - expected).norm() < 1e-6 * expected.norm()


def test_the_server_takes_no_more_rows_than_its_kv_cache_may_hold(folder, monkeypatch):
    from klrepro.cpu import decoder as server

    sizes = []
    a_row = 2 * 2 * (MIN_WIDTH // 2) * 4 * (6 + 4)
    monkeypatch.setattr(server, "MAX_DECODER_CACHE_BYTES", 3 * a_row)
    monkeypatch.setattr(server, "decode", lambda *given: sizes.append(list(map(len, given[1]))) or decode(*given))
    serving = server.GenerationServer(folder, SimpleNamespace(seed=1, response_length=4, max_num_seqs=100))
    sampling = {"temperature": 0.0, "top_k": -1, "top_p": 1.0}
    asyncio.run(serving.generate_batch([{"prompt_ids": each, "sampling_params": sampling} for each in SEQUENCES]))
    assert sizes == [[3, 4, 5], [6]]


def test_an_earlier_hook_such_as_fsdps_sees_the_output_of_the_whole_batch(folder):
    """Ranks that share and ranks that do not must gather their weights in the same order."""
    model = with_adapter(folder).get_base_model()
    shapes = []
    model.lm_head.register_forward_hook(lambda layer, inputs, output: shapes.append(output.shape[:2]))
    share_prefixes(model)
    model(**batch("right"), use_cache=False)
    assert shapes == [(4, 6)]
