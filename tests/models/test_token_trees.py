"""A model that reads a tree gives the numbers of the padded batch, in training and in generation."""

import os
import random
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tensordict import TensorDict
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForTokenClassification
from verl.utils import tensordict_utils

from klrepro.cpu.tree_passes import PolicyTreePasses, ValueTreePasses
from klrepro.machine.hardware import has_avx2
from klrepro.models.decoding import Sampling, decode
from klrepro.models.shape import MIN_WIDTH
from klrepro.models.token_tree import TokenTree, allow_trees, reads_trees

KINDS = ["llama", "qwen2", "qwen3"]


def model_of(kind, loader=AutoModelForCausalLM, **settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 12, "hidden_size": MIN_WIDTH, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    return loader.from_config(AutoConfig.for_model(kind, initializer_range=0.1, **sizes | heads | settings)).eval()


def as_tree_reader(model):
    allow_trees(model)
    assert reads_trees(model)
    return model


def sequences_of(seed):
    """Prompts and answers that share starts of any length, repeat, and are each other's starts."""
    rng = random.Random(seed)
    trunk = rng.choices(range(12), k=rng.choice([0, 1, 70]))
    prompts = [trunk + rng.choices(range(3), k=rng.randint(1, 30)) for _ in range(4)]
    prompts.append(prompts[0] + [1])
    pairs = [(prompt, rng.choices(range(2), k=rng.choice([1, 2, 3, 40]))) for prompt in prompts for _ in range(3)]
    rng.shuffle(pairs)
    return pairs


def nested(rows):
    return torch.nested.as_nested_tensor([torch.tensor(row) for row in rows], layout=torch.jagged)


def tree_pass(passes, model, pairs, **options):
    """Each output at the places that predict the answers' tokens, which are all that verl reads."""
    columns = {
        "input_ids": nested(prompt + answer for prompt, answer in pairs),
        "loss_mask": nested([1] * len(answer) for _, answer in pairs),
    }
    batch = TensorDict(columns, batch_size=[len(pairs)])
    tensordict_utils.assign_non_tensor(batch, **options)
    passes.module = model
    inputs, arguments = passes.prepare_model_inputs(batch)
    outputs = passes.prepare_model_outputs(model(**inputs, use_cache=False), arguments, batch, None)
    return {
        name: torch.cat([row[len(prompt) - 1 : -1] for row, (prompt, _) in zip(rows.unbind(), pairs, strict=True)])
        for name, rows in outputs.items()
    }


def plain_logits(model, pairs):
    return torch.cat(
        [model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1] for prompt, answer in pairs]
    )


def gradient_of(model, outputs):
    weights = torch.arange(len(outputs)).cos()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad((outputs * weights).sum(), trained)])


def assert_close(ours, theirs):
    assert (ours - theirs).norm() < 2e-5 * theirs.norm()


@pytest.mark.parametrize("seed", range(5))
def test_a_tree_has_one_node_for_each_distinct_start(seed):
    sequences = [prompt + answer for prompt, answer in sequences_of(seed)]
    tree = TokenTree(sequences)
    assert len(tree.tokens) == len({tuple(each[: end + 1]) for each in sequences for end in range(len(each))})
    assert [tree.tokens[path].tolist() for path in tree.paths] == sequences


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(KINDS * 2)))
def test_a_policys_pass_gives_the_log_probabilities_entropy_and_gradient_of_single_sequences(seed, kind):
    pairs = sequences_of(seed)
    plain = model_of(kind)
    log_probs = (plain_logits(plain, pairs) / 0.7).log_softmax(-1)
    chosen = log_probs[range(len(log_probs)), [token for _, answer in pairs for token in answer]]
    entropy = -(log_probs.exp() * log_probs).sum(-1)
    model = as_tree_reader(model_of(kind))
    options = {"temperature": 0.7, "calculate_entropy": True, "calculate_sum_pi_squared": True}
    ours = tree_pass(PolicyTreePasses(), model, pairs, **options)
    assert_close(ours["log_probs"], chosen)
    assert_close(ours["entropy"], entropy)
    assert_close(ours["sum_pi_squared"], log_probs.exp().square().sum(-1))
    assert_close(gradient_of(model, ours["log_probs"] + ours["entropy"]), gradient_of(plain, chosen + entropy))


def test_a_critic_with_an_adapter_and_gradient_checkpointing_gives_the_values_and_gradient_of_single_sequences():
    def critic():
        model = model_of("llama", AutoModelForTokenClassification, num_labels=1, classifier_dropout=0.0)
        config = LoraConfig(task_type="TOKEN_CLS", r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        return get_peft_model(model, config).train()

    pairs = sequences_of(0)
    plain = critic()
    expected = plain_logits(plain, pairs)[:, 0]
    model = critic()
    as_tree_reader(model.get_base_model()).gradient_checkpointing_enable({"use_reentrant": False})
    values = tree_pass(ValueTreePasses(), model, pairs, temperature=1.0)["values"]
    assert_close(values, expected)
    assert_close(gradient_of(model, values), gradient_of(plain, expected))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("mistral", {}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
        ("llama", {"attention_dropout": 0.1}),
        ("llama", {"hidden_size": MIN_WIDTH // 2}),
    ],
)
def test_any_other_model_keeps_its_own_attention(kind, settings):
    model = model_of(kind, **settings)
    allow_trees(model)
    assert not reads_trees(model)


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(KINDS * 2)))
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_tree_of_answers_is_what_a_padded_batch_generates(seed, kind, temperature):
    prompts = [prompt for prompt, _ in sequences_of(seed)]
    sampling = Sampling(12, [0, 1], temperature)
    expected = decode(model_of(kind), prompts, sampling)
    completions = decode(as_tree_reader(model_of(kind)), prompts, sampling)
    assert [each.token_ids for each in completions] == [each.token_ids for each in expected]
    for ours, theirs in zip(completions, expected, strict=True):
        assert ours.log_probs == pytest.approx(theirs.log_probs, abs=1e-4)


def test_samples_that_agree_so_far_are_computed_once():
    model = as_tree_reader(model_of("llama"))
    widths = []
    model.model.embed_tokens.register_forward_pre_hook(lambda layer, inputs: widths.append(inputs[0].numel()))
    decode(model, [[1, 2, 3]] * 5 + [[1, 2, 4]] * 5, Sampling(3, ()))
    assert widths == [4, 2, 2]


PRODUCTS = """
import numpy, torch
from klrepro.models.frozen import Float16Product
rng = numpy.random.default_rng(0)
multiply = Float16Product(torch.tensor(rng.standard_normal((70, 600), dtype="float32")))
rows = torch.tensor(rng.standard_normal((250, 600), dtype="float32"))
whole = multiply(rows)
assert all(torch.equal(multiply(rows[:count]), whole[:count]) for count in range(1, 250))
print(whole.numpy().tobytes().hex())
"""


@pytest.mark.skipif(not has_avx2(), reason="FBGEMM needs AVX2")
def test_a_frozen_layers_bits_depend_on_neither_the_instructions_nor_the_threads_nor_the_other_rows():
    def bits(**variables):
        return subprocess.check_output([sys.executable, "-c", PRODUCTS], env=os.environ | variables)

    assert bits(FBGEMM_ENABLE_INSTRUCTIONS="AVX2", OMP_NUM_THREADS="1") == bits(OMP_NUM_THREADS="2")
