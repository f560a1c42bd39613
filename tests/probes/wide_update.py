"""Prints the digest of a wide model's samples and of an update on them. It makes the model if the folder is empty."""

import hashlib
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from transformers import AutoModelForCausalLM, LlamaConfig

from klrepro.cpu.frozen_layers import map_frozen_weights
from klrepro.models.decoding import Sampling, decode
from klrepro.models.frozen import load_adapter_weights, load_frozen
from klrepro.models.token_tree import TokenTree, allow_trees, model_inputs

folder = Path(sys.argv[1])
if not (folder / "config.json").exists():
    sizes = {"vocab_size": 2048, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 1}
    config = LlamaConfig(num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True, **sizes)
    AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)

torch.manual_seed(0)
adapter = LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear", init_lora_weights=False)
actor = get_peft_model(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), adapter)
allow_trees(actor.get_base_model())
map_frozen_weights(actor.get_base_model(), folder, in_float32=True, with_output_layer=True)
sampler = load_frozen(folder, "float32", adapter.to_dict())
load_adapter_weights(sampler, get_peft_model_state_dict(actor))

prompts = [[*range(40), *range(start, start + 15)] for start in (100, 200, 300) for _ in range(3)]
completions = decode(sampler, prompts, Sampling(4, (), temperature=1.0))
tree = TokenTree([prompt + each.token_ids for prompt, each in zip(prompts, completions, strict=True)])
logits = actor(**model_inputs(tree.tokens, tree.positions, tree), use_cache=False).logits
logits.log_softmax(-1)[..., 0].sum().backward()
trained = [parameter for parameter in actor.parameters() if parameter.requires_grad]
torch.optim.AdamW(trained, fused=True).step()

digest = hashlib.sha256(repr(completions).encode())
for parameter in trained:
    digest.update(parameter.grad.numpy().tobytes() + parameter.detach().numpy().tobytes())
print(digest.hexdigest())
