"""The checks that need the model's files or the machine that will train, made before any worker starts."""

from pathlib import Path

from klrepro.data.models import PreparedModel, check_prompt_lengths, load_tokenizer, stop_token_ids
from klrepro.data.problems import Splits
from klrepro.errors import InputError
from klrepro.hardware import Machine, describe_needs
from klrepro.prerequisites import require_software, require_triton_toolchain
from klrepro.recipe.checks import check_against_model
from klrepro.recipe.footprint import Footprint
from klrepro.recipe.model_shape import read_shape
from klrepro.recipe.plan import Run
from klrepro.room import check_disk, check_memory


def check_start(run: Run, model: PreparedModel, splits: Splits, machine: Machine, scratch: Path) -> list[int]:
    """Returns the stop tokens. `scratch` is the run's own."""
    if not machine.fits(run.recipe.hardware):
        raise InputError(
            f"The run needs {describe_needs(run.recipe.hardware)}, and was given {machine.describe()}. "
            "Ask the scheduler for other nodes, or change hardware.ranks or hardware.gpu_memory_gb."
        )
    require_software(run.recipe)
    if run.recipe.hardware.device == "cuda":
        require_triton_toolchain()
    if shape := read_shape(model.folder):
        check_against_model(run.recipe, run.verl, shape)
        footprint = Footprint(run.recipe, run.verl, shape)
        check_memory(footprint, machine)
        check_disk(scratch, footprint.checkpoints + footprint.export, [scratch])
    tokenizer = load_tokenizer(model.folder)
    check_prompt_lengths(tokenizer, splits, run.verl["data"]["max_prompt_length"])
    return stop_token_ids(model.folder, tokenizer, run.recipe.model.stop_tokens)
