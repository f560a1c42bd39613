"""A run's time where this machine has made none like it: scaled by tokens, parameters and the machine's speed.

The constants were fitted to the stages' times in `mini`, `pilot` and `smol`.
"""

import functools
import math
import os
import re
import subprocess
import sys
from dataclasses import dataclass, replace

from pydantic import BaseModel

from klrepro.machine.arithmetic import thread_limits
from klrepro.machine.hardware import Machine, has_bfloat16
from klrepro.models.shape import KNOWN_SHAPES, MIN_WIDTH, Shape, shape_of
from klrepro.run.plan.work import GSM8K_LENGTHS, Lengths, Passes, RunTime, UnknownTime, possible_lengths
from klrepro.spec.load import RECIPES, validate
from klrepro.util.terminal import duration
from klrepro.util.yaml_text import read_yaml
from klrepro.verl.config.backends import MAX_DECODER_CACHE_BYTES
from klrepro.verl.config.memory import Footprint
from klrepro.verl.config.run import Run
from klrepro.verl.config.speed import shares_prefixes

_SIZE = 512
_REFERENCE_SECONDS = 0.0013  # of the Python statement below, on an AMD Zen 5
_MEASURE = f"""
import time, timeit, numpy
matrix = numpy.ones(({_SIZE}, {_SIZE}), numpy.float32)
for work, number in (lambda: matrix @ matrix, 1), (lambda: sorted(map(str, range(1000))), 20):
    print(min(timeit.repeat(work, timer=time.thread_time, number=number, repeat=25)))
"""

# Shares of the measured speed of products.
_IN_A_PASS = 0.9
_IN_DECODING = 0.6
_BFLOAT16_SPEED_UP = 1.4
# All else goes with the speed of Python, and is given for a speed of 1.
_PORTABLE_FLOPS = 35e9
_BYTES_A_SECOND = 11e9  # from memory to one core
_SECONDS_AN_ACTIVATION = 5e-8  # on one core, for a hidden unit of a token in a layer: attention, norms and copies
_SECONDS_A_LAYER = 3e-3
_SECONDS_A_DECODED_LAYER = 4e-4
_SECONDS_A_STAGE = 0.1
_SECONDS_A_SAMPLE = 2e-3
_SECONDS_TO_START = 18
_SECONDS_TO_LOAD_A_PARAMETER = 3e-8
_MOST_CORES_FOR_MEMORY = 8

_MOST_SCALED = 2.2  # a model of another size uses a card quite differently
_WIDEST_RANGE = 2.5  # between the shortest and the longest answers, for which one figure is still given
_PUBLISHED_SEQUENCES = 1024


@dataclass(frozen=True)
class CoreSpeed:
    flops: float
    """The operations a second in matrix products, in float32."""
    python: float
    """The speed of Python's interpreter. An AMD Zen 5 has 1."""


class AssumedEvaluation(BaseModel):
    tokens_per_second: float
    start_seconds: float


class PublishedTime(BaseModel):
    """What a step and a save took for one model in somebody else's run, as timings.yaml has it."""

    ranks: int
    card: str | None = None
    ppo_seconds: float
    grpo_seconds: float
    save_gb_per_second: float
    evaluation: AssumedEvaluation | None = None
    source: str


class _Timings(BaseModel):
    models: dict[str, PublishedTime]
    teraflops: dict[str, float]


@dataclass(frozen=True)
class CpuTime:
    """The seconds that the parts of a run take on a processor."""

    run: Run
    shape: Shape
    lengths: Lengths
    core: CoreSpeed
    cores: int

    @property
    def launch(self) -> float:
        """The start of a run, and its export."""
        return (_SECONDS_TO_START + _SECONDS_TO_LOAD_A_PARAMETER * self.shape.parameters) / self.core.python

    @property
    def step(self) -> float:
        prompts = self.run.verl.batch_size
        samples = self.run.verl.samples_a_prompt
        passes = Passes.of(self.run)
        training = passes.in_training * self._forward(prompts * samples)
        return self.answering(prompts, samples) + training + passes.stages * _SECONDS_A_STAGE / self.core.python

    def answering(self, prompts: int, samples: int = 1) -> float:
        shape = self.shape
        lengths = self.lengths
        answers = prompts * samples
        limit = self.run.verl.max_response_tokens
        cache_bytes_a_token = 2 * 4 * shape.layers * shape.kv_width
        at_once = max(1, MAX_DECODER_CACHE_BYTES // (cache_bytes_a_token * (lengths.prompt + limit)))
        rounds = math.ceil(answers / at_once) * min(limit, 3 * lengths.answer)  # each lasts until its longest answer
        tokens = answers * lengths.answer
        products = self._products(prompts * lengths.question) + self._products(tokens) * _IN_A_PASS / _IN_DECODING
        read = rounds * 2 * shape.parameters + tokens * cache_bytes_a_token * (lengths.prompt + lengths.answer / 2)
        reading = read / (_BYTES_A_SECOND * min(self.cores, _MOST_CORES_FOR_MEMORY))
        in_python = rounds * shape.layers * _SECONDS_A_DECODED_LAYER + answers * _SECONDS_A_SAMPLE
        prompt_tokens = prompts * (lengths.question if self._is_wide else lengths.prompt)
        return products + self._activations(prompt_tokens) + (reading + in_python) / self.core.python

    @property
    def _is_wide(self) -> bool:
        return self.shape.hidden >= MIN_WIDTH

    def _forward(self, sequences: int) -> float:
        lengths = self.lengths
        at_once = self.run.recipe.micro_batch
        distinct = lengths.sequence
        if shares_prefixes(self.run.recipe):
            # verl reorders a batch, so a small pass seldom holds two samples of one prompt.
            together = min(self.run.verl.samples_a_prompt, max(1, at_once // 2))
            distinct = lengths.shared / at_once + lengths.question / together + lengths.answer
        in_python = sequences / at_once * self.shape.layers * _SECONDS_A_LAYER / self.core.python
        is_a_tree = self._is_wide and not self.run.recipe.packing
        attended = distinct if is_a_tree else lengths.sequence
        return self._products(sequences * distinct) + self._activations(sequences * attended) + in_python

    def _products(self, tokens: float) -> float:
        recipe = self.run.recipe
        flops = _IN_A_PASS * self.core.flops
        if recipe.arithmetic == "portable" and not (self._is_wide and recipe.lora.rank):  # frozen layers lose no speed
            flops = _PORTABLE_FLOPS * self.core.python
        elif recipe.dtype == "bfloat16" and has_bfloat16():
            flops *= _BFLOAT16_SPEED_UP
        return 2 * self.shape.parameters * tokens / (flops * self.cores)

    def _activations(self, tokens: float) -> float:
        activations = tokens * self.shape.layers * self.shape.hidden
        return activations * _SECONDS_AN_ACTIVATION / (self.core.python * self.cores)


def scaled_time(run: Run, machine: Machine) -> RunTime | UnknownTime:
    shape = shape_of(run.recipe.model)
    lengths = possible_lengths(run)
    if not (shape and lengths):
        return UnknownTime()
    time_for = _on_gpus if run.recipe.hardware.device == "cuda" else _on_the_cpu
    least = time_for(run, shape, lengths[0], machine)
    most = time_for(run, shape, lengths[-1], machine)
    middle = replace(lengths[0], answer=math.sqrt(lengths[0].answer * lengths[-1].answer))
    time = time_for(run, shape, middle, machine)
    if not (least and most and time):
        return UnknownTime()
    if most.seconds > _WIDEST_RANGE * least.seconds:
        return UnknownTime(
            f"unknown, since the answers' length is: a run takes about {duration(least.seconds)} if they have "
            f"{lengths[0].answer:,.0f} tokens, and {duration(most.seconds)} if they have {lengths[-1].answer:,.0f}"
        )
    assumed = f"prompts of about {middle.prompt:,.0f} tokens and answers of {middle.answer:,.0f}"
    return replace(time, basis=f"not measured here, but {time.basis}. It assumes {assumed}")


@functools.cache
def measure_core() -> CoreSpeed:
    """Times one core, in a quarter of a second.

    That takes a new process, since NumPy fixes its number of threads when it is imported.
    """
    command = [sys.executable, "-P", "-c", _MEASURE]
    printed = subprocess.run(command, env=os.environ | thread_limits(1), capture_output=True, check=True).stdout
    product, statement = map(float, printed.split())
    return CoreSpeed(flops=2 * _SIZE**3 / product, python=_REFERENCE_SECONDS / statement)


def peak_flops(card: str) -> float | None:
    """A card's operations a second in bfloat16, as its maker gives them. `card` is NVML's name."""
    for name, teraflops in _timings().teraflops.items():
        if re.search(rf"\b{name}\b", card):
            return 1e12 * teraflops
    return None


def _on_the_cpu(run: Run, shape: Shape, lengths: Lengths, machine: Machine) -> RunTime | None:
    recipe = run.recipe
    if recipe.rollout_engine == "vllm":  # on the CPU it is there for tests, and nothing was fitted to it
        return None
    cores = min(machine.cores, (recipe.running.threads or machine.cores) * recipe.hardware.ranks)
    time = CpuTime(run, shape, lengths, measure_core(), cores)
    basis = "worked out from the model's size and the speed of this processor"
    if recipe.eval_only:
        seconds = time.launch + time.answering(_problems_of_a_start(run))
        return RunTime(run, launch=seconds, step=0.0, save=0.0, basis=basis)
    evaluation = time.answering(recipe.data.dev + recipe.data.test)
    return RunTime.with_evaluations(run, launch=time.launch, step=time.step, save=0, evaluation=evaluation, basis=basis)


def _on_gpus(run: Run, shape: Shape, lengths: Lengths, machine: Machine) -> RunTime | None:
    nearest = _nearest_published(shape)
    if nearest is None:
        return None
    published, size = nearest
    if run.recipe.eval_only:
        return _evaluation_on_a_gpu(run, lengths, size, published.evaluation) if published.evaluation else None
    passes = Passes.of(run)
    their_seconds = published.ppo_seconds if passes.has_critic else published.grpo_seconds
    sequences = run.verl.batch_size * run.verl.samples_a_prompt
    tokens = sequences * lengths.sequence / (_PUBLISHED_SEQUENCES * GSM8K_LENGTHS.sequence)
    work = size * tokens * passes.with_generation / Passes(passes.has_critic, recomputes=True).with_generation
    speed = run.recipe.hardware.ranks / published.ranks
    basis = f"scaled from {published.source}"
    cards = machine.gpus_for(run.recipe.hardware)
    theirs = peak_flops(published.card or "")
    ours = peak_flops(cards[0].name) if cards else None
    if theirs and ours:
        speed *= ours / theirs
        basis += f" to the {cards[0].name}"
    save = Footprint(run.recipe, run.verl, shape).checkpoint / published.save_gb_per_second
    basis += ", without start-up or evaluation"
    return RunTime(run, launch=0.0, step=their_seconds * work / speed, save=save, basis=basis)


def _evaluation_on_a_gpu(run: Run, lengths: Lengths, size: float, assumed: AssumedEvaluation) -> RunTime:
    starts = 2 if run.recipe.running.baseline_shots else 1
    rate = assumed.tokens_per_second / size
    seconds = _problems_of_a_start(run) * lengths.answer / rate + starts * assumed.start_seconds
    basis = f"based on {rate:,.0f} tokens a second, without the download"
    return RunTime(run, launch=seconds, step=0.0, save=0.0, basis=basis)


def _problems_of_a_start(run: Run) -> int:
    """The problems that a study answers if it only evaluates. Half of them are the few-shot baseline's."""
    data = run.recipe.data
    return data.dev + data.test * (2 if run.recipe.running.baseline_shots else 1)


def _nearest_published(shape: Shape) -> tuple[PublishedTime, float] | None:
    """The times of a model of about this size, and how many times its parameters this one has."""
    for name, time in _timings().models.items():
        ratio = shape.parameters / KNOWN_SHAPES[name].parameters
        if abs(math.log(ratio)) <= math.log(_MOST_SCALED):
            return time, ratio
    return None


@functools.cache
def _timings() -> _Timings:
    return validate(_Timings, read_yaml(RECIPES / "timings.yaml"), "timings.yaml")
