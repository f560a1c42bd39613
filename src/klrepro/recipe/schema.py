"""Every setting of a recipe. The values are in recipes/."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from klrepro.paths import user_path

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]

MINI_MODEL = "mini"


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class Model(Section):
    name: Annotated[str, Field(min_length=1)]
    """A hub name, a folder, or 'mini' for the tiny model that is trained on the spot."""
    revision: str
    """A hub branch or commit. The record holds the commit that it resolved to."""
    stop_tokens: list[str]
    """Tokens that end an answer, besides the model's own. Those that its vocabulary lacks are left out."""

    def local_folder(self) -> Path | None:
        """The model's folder, if its name is a path and not a hub name."""
        path = user_path(self.name)
        is_path = self.name != MINI_MODEL and (path.is_dir() or self.name.startswith(("/", ".", "~")))
        return path.resolve() if is_path else None

    def public_name(self) -> str:
        """The name for records and reports, which hold no path of the machine."""
        folder = self.local_folder()
        return "local/" + re.sub(r"[^\w.+-]", "_", folder.name) if folder else self.name


class Data(Section):
    name: Literal["gsm8k", "generated"]
    train: Count
    """How many problems to use, from the start of the split; likewise dev and test."""
    dev: Count
    test: Count
    max_prompt_tokens: Count
    """A longer prompt is an error: nothing is cut or dropped."""


class Actor(Section):
    lr: Positive
    mini_batch: Count
    """Prompts for each optimizer step."""
    entropy_bonus: NonNegative


class Critic(Section):
    lr: Positive
    mini_batch: Count
    """Prompts for each optimizer step. The post's "overlap" is the actor's mini-batch over this one."""
    max_tokens: Count
    """Tokens a rank takes in one pass. verl sizes the critic's micro-batches by this alone."""


class Grpo(Section):
    samples: Annotated[int, Field(ge=2)]
    """Answers drawn for each prompt. PPO always draws one."""


class Rollout(Section):
    max_response_tokens: Count
    tensor_parallel: Count
    """GPUs for each vLLM replica."""
    memory_share: Annotated[float, Field(gt=0, le=1)]
    """vLLM's share of each GPU's whole memory."""


class Kl(Section):
    placement: Literal["reward", "loss", "none"]
    """Where the penalty enters. KL to the reference is logged in the same way for all three."""
    estimator: Literal["low_var_kl", "kl", "abs", "mse"]
    coef: NonNegative
    """The starting coefficient."""
    schedule: Literal["phased", "fixed"]
    """'phased' is the post's: fixed during warm-up, then adaptive, then fixed and lower. It needs the reward."""
    target: Positive
    """The per-token KL that the adaptive phase steers towards."""
    horizon: Count
    """In sequences. A step changes the coefficient by at most 0.2 * sequences / horizon."""
    warmup_share: Share
    """Of all steps, rounded to the nearest; likewise acceleration_share."""
    acceleration_share: Share
    acceleration_scale: NonNegative
    """The last phase's coefficient, as a multiple of the starting one."""


class Hardware(Section):
    device: Literal["cuda", "cpu"]
    ranks: Count
    """Training processes: one for each GPU."""
    gpu_memory_gb: NonNegative
    """What each GPU must have, as sold (10^9 bytes); likewise host_memory_gb."""
    host_memory_gb: NonNegative


class Recipe(Section):
    """All that decides a run, but for its seed."""

    model: Model
    data: Data
    algorithm: Literal["ppo", "grpo"]
    epochs: Count
    batch_size: Count
    """Prompts a step."""
    micro_batch: Count
    """Sequences a rank takes in one pass of the actor or the reference. It changes memory, not the maths."""
    actor: Actor
    critic: Critic
    grpo: Grpo
    rollout: Rollout
    kl: Kl
    hardware: Hardware
    verl: dict[str, Any]
    """Any of verl's settings by dotted name, applied last. A leading + adds one that its YAML does not list."""


class Study(Section):
    purpose: str
    arms: Annotated[list[str], Field(min_length=1)]
    seeds: Count
    """How many. They count up from first_seed."""
    first_seed: Annotated[int, Field(ge=0, le=1_000_000)] = 1
    recipe: dict[str, Any] = {}
    """Differences from the base recipe, for every arm."""
