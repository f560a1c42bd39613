"""Loads an export as a user would, and compares every weight with the trainer's last checkpoint."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from klrepro.train.runtime.checkpoint import Adapter
from klrepro.util.errors import KlreproError

Weights = Iterable[tuple[str, torch.Tensor]]

_MERGE_ROUNDING = {"rtol": 1e-6, "atol": 1e-8}  # two float32 products may sum in another order


def check_export(folder: Path, trained: Weights, dtype: str, stop_token_ids: list[int], is_merged: bool) -> bool:
    """Returns whether all the weights are finite. `dtype` is what the export rounds them to."""
    AutoTokenizer.from_pretrained(folder)
    model, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    faults = [name for kind in ("missing_keys", "unexpected_keys", "mismatched_keys") for name in loading[kind]]
    if faults or model.generation_config.eos_token_id != stop_token_ids:
        raise KlreproError(f"The export does not load as it was written: {faults[0] if faults else 'its stop tokens'}.")
    tolerance = _MERGE_ROUNDING if is_merged else {"rtol": 0.0, "atol": 0.0}
    unchecked = model.state_dict()
    for name, weight in trained:
        exported, expected = unchecked.pop(name, None), weight.to(getattr(torch, dtype)).float()
        if exported is None or exported.shape != expected.shape:
            raise KlreproError(f"The export is not the trained model: it lacks the checkpoint's {name}.")
        if not torch.allclose(exported.float(), expected, tolerance["rtol"], tolerance["atol"], equal_nan=True):
            raise KlreproError(f"The export is not the trained model: its {name} differs from the checkpoint's.")
    if unchecked:
        raise KlreproError(f"The export is not the trained model: the checkpoint has no {next(iter(unchecked))}.")
    return all(bool(parameter.isfinite().all()) for parameter in model.parameters())


def weights_in(folder: Path) -> Mapping[str, torch.Tensor]:
    """Of a Hugging Face folder."""
    return AutoModelForCausalLM.from_pretrained(folder).state_dict()


def adapted_weights(start: Path, adapter: Adapter) -> Iterator[tuple[str, torch.Tensor]]:
    """LoRA's own formula, without PEFT, which made the export."""
    weights = dict(weights_in(start))
    for layer in adapter.layers:
        yield f"{layer}.weight", weights.pop(f"{layer}.weight").float() + adapter.update_of(layer)
    yield from weights.items()
