"""Every setting of a recipe, and what a change of it affects. The values are in recipes/."""

import math
import re
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from klrepro.spec.tasks import TRANSFER_TASKS, usual_transfer_task
from klrepro.util.paths import user_path

Count = Annotated[int, Field(ge=1)]
Seed = Annotated[int, Field(ge=0, le=1_000_000)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]

RolloutEngine = Literal["vllm", "torch"]
Precision = Literal["bfloat16", "float32"]
Arithmetic = Literal["portable", "native"]
if TYPE_CHECKING:
    TransferTask = str
else:
    TransferTask = Literal[TRANSFER_TASKS]  # a type checker takes only literals that are written out

TINY_MODEL = "mini"
HUB = "hub:"
NAME = r"^\w[\w.-]*$"

# transformers reads these names itself, or gives them to the template.
_NO_TEMPLATE_ARGUMENTS = (
    "conversation",
    "messages",
    "tools",
    "documents",
    "chat_template",
    "add_generation_prompt",
    "continue_final_message",
    "tokenize",
    "padding",
    "truncation",
    "max_length",
    "tokenizer_kwargs",
    "return_tensors",
    "return_dict",
    "return_assistant_tokens_mask",
    "strftime_now",
    "raise_exception",
)


def hub_source(source: str) -> tuple[str, str | None, str | None]:
    """The name, config and revision in hub:NAME:CONFIG@REVISION. The last two may be left out, or swapped."""
    source = source.removeprefix(HUB)
    name = re.split("[:@]", source)[0]
    config = re.search(":([^:@]+)", source)
    revision = re.search("@([^:@]+)", source)
    return name, config[1] if config else None, revision[1] if revision else None


def _checked_template_arguments(arguments: dict[str, object]) -> dict[str, object]:
    for name, value in arguments.items():
        if not name.isidentifier() or name in _NO_TEMPLATE_ARGUMENTS:
            raise ValueError(f"'{name}' cannot be an argument of a chat template")
        if not isinstance(value, str | int | float | None) or "${" in str(value):  # verl's config would resolve that
            raise ValueError(f"{name} takes true, false, null, a number, or text in quotes without '${{'")
    return arguments


def _checked_parameters(parameters: dict[str, object]) -> dict[str, object]:
    for name, value in parameters.items():
        if not name.isidentifier():
            raise ValueError(f"'{name}' cannot be an argument of a function")
        for item in value if isinstance(value, list) else [value]:
            if not isinstance(item, str | int | float | None) or (isinstance(item, float) and not math.isfinite(item)):
                raise ValueError(f"{name} takes true, false, null, a finite number, text, or a list of those")
    return parameters


def _checked_label(label: str) -> str:
    if not label.strip() or not label.isprintable():
        raise ValueError("a label is one line of text")
    return label


class Effect(IntEnum):
    """The most that a change of a setting can affect. A field without such a tag changes the maths."""

    SPEED = 1
    """Only speed, or what is kept and shown. It is no departure from a study."""
    MEMORY = 2
    """What a run takes of its machine. It may change before a resume."""
    EXECUTION = 3
    """How the same maths is cut into ranks, passes and saves. Seeds may differ in it, but a begun run keeps it."""
    MATHS = 4
    """What is learnt."""


class SettingsModel(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class _Section(SettingsModel):
    """A part of the recipe. The docstring below each field is what `klrepro list keys` shows."""

    model_config = ConfigDict(use_attribute_docstrings=True)


class Model(_Section):
    name: Annotated[str, Field(min_length=1)]
    """A hub name, a folder, or 'mini' for the tiny model that is trained on the spot."""
    revision: str
    """A hub branch or commit. The record holds the commit that it resolved to."""
    stop_tokens: list[str]
    """Tokens that end an answer, besides the model's own. Those that its vocabulary lacks are left out."""
    chat_template_arguments: Annotated[dict[str, Any], AfterValidator(_checked_template_arguments)]
    """For the model's chat template, in training and in every evaluation, as in {enable_thinking: false}."""

    def local_folder(self) -> Path | None:
        """The model's folder, if its name is a path and not a hub name."""
        path = user_path(self.name)
        is_path = self.name != TINY_MODEL and (path.is_dir() or self.name.startswith(("/", ".", "~")))
        return path.resolve() if is_path else None

    def public_name(self) -> str:
        """The name for records and reports, which hold no path of the machine."""
        folder = self.local_folder()
        return "local/" + re.sub(r"[^\w.+-]", "_", folder.name) if folder else self.name


class Data(_Section):
    name: Annotated[str, Field(pattern=NAME)]
    """gsm8k, mbpp, smallest or generated. With a source it is yours to choose, and by default the file's."""
    train: Count
    """How many training problems to use, from the start of the split."""
    dev: Count
    """Problems that are held out from training, for every decision."""
    test: Count
    """Problems on which results are reported."""
    max_prompt_tokens: Annotated[Count, Effect.EXECUTION]
    """A longer prompt is an error: nothing is cut or dropped."""
    skip_remainder: bool
    """Allow a batch size that does not divide train. Each epoch then skips the rest of its shuffle."""
    shots: Annotated[int, Field(ge=0)]
    """Worked examples before every question: the first training problems, which are then not trained on."""
    prompt: str
    """verl, which adds the grader's instruction; boxed; or a template with {question} and any other {COLUMN}."""
    system: str | None
    """A system message before every prompt. It replaces a row's own."""
    grader: str
    """number, math, choice, text, code, or FILE.py:FUNCTION. A packaged task brings its own."""
    grader_sha256: str | None = None
    """Of your own grader's files. It is filled in."""
    skip_faulty: bool
    """Leave out, and name, the rows of a source that would otherwise refuse it whole."""
    source: str | None
    """Your own problems: a JSONL, JSON, CSV or parquet file, or hub:NAME, with :CONFIG and @REVISION if need be."""
    test_source: str | None
    """Likewise, for the test split. By default it is a hub data set's own, or else the end of the source."""
    question_column: str
    """Text, or a list of chat messages. A name with dots reaches into an object."""
    answer_column: str
    """The gold, or a worked solution that ends in '#### ' and the gold."""
    solution_column: str | None
    """The working, for when a problem is an example."""
    sha256: str | None = None
    """Of the sources' files. It is filled in."""


class Actor(_Section):
    lr: Positive
    """The actor's learning rate."""
    mini_batch: Count
    """Prompts for each optimizer step."""
    entropy_bonus: NonNegative
    """The coefficient of the policy's entropy in the loss."""


class Critic(_Section):
    lr: Positive
    """The critic's learning rate."""
    mini_batch: Count
    """Prompts for each optimizer step. The post's "overlap" is the actor's mini-batch over this one."""
    max_tokens: Annotated[Count, Effect.EXECUTION]
    """Tokens a rank takes in one pass. verl sizes the critic's micro-batches by this alone."""
    device_share: Annotated[float, Field(ge=0, lt=1)]
    """The share of the ranks that the critic has to itself. At 0 it sits beside the actor on all of them."""
    head_std: Positive | None
    """The standard deviation of the new value head's weights. null is the model's own initializer_range."""


class Lora(_Section):
    """Adapters on every linear layer of the actor and the critic. The reference is the actor without its adapter."""

    rank: Annotated[int, Field(ge=0, le=512)]
    """0 trains all the weights. vLLM takes at most 512."""
    alpha: Count
    """An adapter's output is multiplied by alpha / rank."""


class Grpo(_Section):
    samples: Annotated[int, Field(ge=2)]
    """Answers drawn for each prompt, by every algorithm that compares them. PPO and REINFORCE++ draw one."""


class Rollout(_Section):
    max_response_tokens: Count
    """An answer is cut off there."""
    tensor_parallel: Annotated[Count, Effect.EXECUTION]
    """Ranks for each vLLM replica."""
    memory_share: Annotated[float, Field(gt=0, le=1), Effect.MEMORY]
    """vLLM's share of each GPU's whole memory; on the CPU, of a rank's part of hardware.host_memory_gb."""
    engine: RolloutEngine | Literal["auto"]
    """What generates. 'torch' is our own decoder. 'auto' is that on the CPU, and vLLM on GPUs."""


class Kl(_Section):
    placement: Literal["reward", "loss", "none"]
    """Where the penalty enters. KL to the reference is logged in the same way for all three."""
    estimator: Literal["low_var_kl", "k3", "k3+", "kl", "k1", "mse", "k2", "abs"]
    """low_var_kl is k3, kl is k1 and mse is k2. k3+ has k3's value and k2's gradient, so it is for the loss."""
    coef: NonNegative
    """The starting coefficient."""
    schedule: Literal["phased", "fixed"]
    """'phased' is the post's: fixed during warm-up, then adaptive, then fixed and lower. It needs the reward."""
    target: Positive
    """The per-token KL that the adaptive phase steers towards."""
    horizon: Count | None
    """In sequences. A step changes the coefficient by at most 0.2 * sequences / horizon.

    null scales it to the run, so that the coefficient can rise as far as in the study 'paper'.
    """
    warmup_share: Share
    """Of all steps, at the start, rounded to the nearest."""
    acceleration_share: Share
    """Of all steps, at the end."""
    acceleration_scale: NonNegative
    """The last phase's coefficient, as a multiple of the starting one."""


class Guard(_Section):
    mode: Literal["enforce", "observe"]
    """'observe' raises an alert on a breach and changes nothing."""
    watch: Literal["ppo_kl", "reference_kl"]
    """The old policy against the new, or the policy against the reference. Non-finite values always breach."""
    limit: Positive
    """A step whose watched KL is above it is a breach."""
    lr_scale: Annotated[float, Field(gt=0, le=1)]
    """The actor's learning rate after a rollback, as a multiple of the recipe's. It does not compound."""
    max_rollbacks: Annotated[int, Field(ge=0)]
    """How often a run may go back to a checkpoint after a breach."""
    last_resort: Literal["stop", "grpo"]
    """What a breach does once the rollbacks are used up."""


class Running(_Section):
    """How a run is carried out. It may change before a resume, and moves only rounding and where a rollback lands."""

    keep_checkpoints: bool
    """Keep the last checkpoints of a finished run, so that it can be extended by more epochs."""
    tensorboard: bool
    """Write TensorBoard's files under scratch."""
    profile_steps: list[Count]
    """Steps to profile with Nsight Systems."""
    start_minutes: Positive
    """The watchdog's limit for loading the models."""
    stall_minutes: Positive
    """Its limit for a step, an evaluation, or a save that has stopped growing. Both double after each stall."""
    max_restarts: Annotated[int, Field(ge=0)]
    """Automatic restarts after failures or stalls, counted since the last new checkpoint."""
    max_save_share: Annotated[float, Field(gt=0, le=1)]
    """The share of a run's time that checkpoints may take, when save_every is null. 1 saves after every epoch."""
    baseline_shots: Annotated[int, Field(ge=0)]
    """Worked examples for the study's few-shot baseline, or as many as fit the context. 0 leaves the baseline out."""
    samples: Annotated[int, Field(ge=0, le=1024)]
    """Answers to each test problem at temperature 1, before and after training, for pass@k. 0 leaves that out."""
    transfer: bool | TransferTask
    """A second test set, of which as many problems as data.test are asked. true is the task's usual one."""
    export_problems: Count | None
    """How many test problems, from the first, each export answers again. null is all."""
    hide_test: bool
    """Keep test scores off the terminal and out of the report, until `klrepro report --show-test`."""
    threads: Count | None
    """For each rank on the CPU; runs go side by side on the other cores. null takes all. It decides the last bits."""
    dynamic_batches: Literal[True, False, "auto"]
    """Fill a pass by tokens: those of micro_batch sequences at half their limit. 'auto' is for packed FSDP on GPUs."""
    offload_optimizers: Literal[True, False, "auto"]
    """Keep Adam's moments in the host's memory between updates. 'auto' does unless they fit the GPUs by arithmetic."""
    fused_kernels: Literal["torch", "triton"] | None
    """Which of verl's kernels computes log-probabilities without holding all the logits."""
    attention: Literal["auto", "varlen"]
    """Of the actor and the critic. 'varlen' is torch's kernel for packed passes. 'auto' is flash-attn, or else SDPA."""
    gradient_checkpointing: Literal[True, False, "auto"]
    """Compute activations again in the backward pass, in place of keeping them. 'auto' does on GPUs."""
    shared_prefixes: Literal[True, False, "auto"]
    """Compute the tokens with which sequences begin once for all of them in a pass. 'auto' does on the CPU."""
    concurrent_answers: Count | None
    """How many answers a rollout replica generates at a time. null is verl's max_num_seqs."""
    vllm_runner: Literal["auto", "v2"]
    """vLLM's model runner in training. 'v2' draws seeded samples in one kernel, on GPUs. 'auto' is vLLM's choice."""
    fork_workers: bool
    """Start Ray's workers as forks of a process that has imported torch. On a Ray cluster they never are."""


class Hardware(_Section):
    device: Literal["cuda", "cpu"]
    """cuda or cpu."""
    ranks: Annotated[Count, Effect.EXECUTION]
    """Training processes: one for each GPU."""
    nodes: Annotated[Count, Effect.EXECUTION]
    """Machines that share the ranks evenly. More than one takes a Ray cluster."""
    gpu_memory_gb: Annotated[NonNegative, Effect.MEMORY]
    """What each GPU must have, as sold (10^9 bytes). 0 takes any card."""
    host_memory_gb: Annotated[NonNegative, Effect.MEMORY]
    """What each node must have."""

    @property
    def ranks_per_node(self) -> int:
        return self.ranks // self.nodes


class Recipe(_Section):
    """All that decides a run, but for its seed."""

    model: Model
    data: Data
    label: Annotated[Annotated[str, Field(max_length=100), AfterValidator(_checked_label)] | None, Effect.SPEED]
    """What reports call the arm's method."""
    algorithm: str
    """ppo, grpo, dr_grpo, rloo, reinforce_pp or dapo."""
    advantage: str | None
    """One of verl's estimators, or FILE.py:FUNCTION. null is the algorithm's own."""
    advantage_sha256: str | None = None
    """Of your own advantage's files. It is filled in."""
    loss: str | None
    """One of verl's policy losses, or FILE.py:FUNCTION. null is the algorithm's own."""
    loss_sha256: str | None = None
    """Of your own loss's files. It is filled in."""
    parameters: Annotated[dict[str, Any], AfterValidator(_checked_parameters)]
    """Further arguments for your own advantage and loss, as in {tau: 0.2}. Each gets those that it names."""
    epochs: Count
    """Passes over the training problems."""
    batch_size: Count
    """Prompts a step."""
    micro_batch: Annotated[Count, Effect.EXECUTION]
    """Sequences a rank takes in one pass of the actor or the reference. It changes memory, not the maths."""
    engine: Literal["fsdp2", "fsdp", "megatron"]
    """Megatron takes its tensor parallel size from rollout.tensor_parallel."""
    packing: Annotated[bool, Effect.EXECUTION]
    """Pack sequences and drop their padding."""
    save_every: Annotated[Count | None, Effect.EXECUTION]
    """Steps between checkpoints. null is after every epoch that running.max_save_share allows."""
    eval_every: Annotated[Count | None, Effect.EXECUTION]
    """Steps between evaluations, besides the one after each epoch."""
    precision: Precision | Literal["auto", "fastest"]
    """Of the passes, the rollouts and the export. Trained weights and Adam stay float32.

    'auto' is bfloat16 on GPUs only. 'fastest' is bfloat16 also on a processor that has it; a plan fills in which.
    """
    arithmetic: Annotated[Arithmetic | Literal["auto"], Effect.EXECUTION]
    """'portable' gives the same bits on every x86-64 processor with AVX2. 'native' takes this one's fastest kernels.

    'auto' is portable for the tiny model on such a processor; a plan fills in which.
    """
    format_score: Annotated[float, Field(ge=0, lt=1)]
    """What the reward 'strict' gives a wrong answer in the right format, as in verl. No reported score includes it."""
    reward: str
    """strict, lenient, format, random, FILE.py:FUNCTION, or a weighted sum such as 'strict + 0.1*format'."""
    reward_sha256: str | None = None
    """Of the reward's files. It is filled in."""
    eval_only: bool
    """Evaluate the starting model and train nothing. verl is not started."""
    actor: Actor
    critic: Critic
    lora: Lora
    grpo: Grpo
    rollout: Rollout
    kl: Kl
    guard: Guard
    running: Annotated[Running, Effect.SPEED]
    hardware: Hardware
    verl: dict[str, Any]
    """Any of verl's settings by dotted name, applied last. A leading + adds one that its YAML does not list."""
    verl_sha256: str | None = None
    """Of your own code that verl loads, such as an external_lib. It is filled in."""

    @property
    def rollout_engine(self) -> RolloutEngine:
        usual: RolloutEngine = "vllm" if self.hardware.device == "cuda" else "torch"
        return usual if self.rollout.engine == "auto" else self.rollout.engine

    @property
    def dtype(self) -> Precision:
        usual: Precision = "bfloat16" if self.hardware.device == "cuda" else "float32"
        return self.precision if self.precision in ("bfloat16", "float32") else usual

    @property
    def device_memory_gb(self) -> float:
        """The memory of which rollout.memory_share is a share."""
        hardware = self.hardware
        if hardware.device == "cuda":
            return hardware.gpu_memory_gb
        return hardware.host_memory_gb / hardware.ranks_per_node

    @property
    def transfer_task(self) -> str | None:
        if isinstance(self.running.transfer, str):
            return self.running.transfer
        is_packaged = not self.data.source  # a user's file may have the name of a packaged task
        return usual_transfer_task(self.data.name) if self.running.transfer and is_packaged else None

    @property
    def critic_ranks(self) -> int:
        """The number of ranks that only the critic uses."""
        return round(self.hardware.ranks * self.critic.device_share) if self.algorithm == "ppo" else 0

    @property
    def actor_ranks(self) -> int:
        return self.hardware.ranks - self.critic_ranks


def effect_of(key: str) -> Effect:
    """The tag of a dotted key's field, or else of its section."""
    section: type[BaseModel] = Recipe
    for name in key.split("."):
        field = section.model_fields[name]
        for tag in field.metadata:
            if isinstance(tag, Effect):
                return tag
        if not (isinstance(field.annotation, type) and issubclass(field.annotation, SettingsModel)):
            break
        section = field.annotation
    return Effect.MATHS
