"""Reads each run of a log, with its surviving steps and validation scores, under today's metric names."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from klrepro.record.store import METRICS, RunRecord
from klrepro.record.study_folder import hides_test
from klrepro.util.errors import InputError
from klrepro.util.files import decode_text
from klrepro.util.tables import read_bytes
from klrepro.util.terminal import say
from klrepro.verl.config.translate import ROLLOUT, Settings
from klrepro.verl.logs.lines import SUPERVISED, Message, Metrics, Unread, clean_lines, read_lines
from klrepro.verl.metrics import (
    ENTROPY,
    ENTROPY_PER_TOKEN,
    EVALUATION_SECONDS,
    HIDES_TEST,
    KL_LOSS,
    REFERENCE_KL,
    RESPONSE_LENGTH,
    REWARD,
    SAVE_SECONDS,
    STEP_SECONDS,
    TOKENS,
    is_a_test_score,
)

SEED_KEY = "data.seed"

_MODEL_PATH = "actor_rollout_ref.model.path"
_FIRST_STEP = 1  # or 0, in the oldest versions
_CONSOLE_ROUNDING = 6e-4  # older versions print three decimals
_REFERENCE_KLS = (REFERENCE_KL, "critic/kl", KL_LOSS)
_REWARDS = (REWARD, "critic/rewards/mean")  # the second is after any KL penalty
_ENTROPIES = (ENTROPY_PER_TOKEN, ENTROPY, "actor/entropy_loss")  # older versions have only the last
_PAUSES = (EVALUATION_SECONDS, SAVE_SECONDS)

_SCORE = re.compile(r"val-core/(.+)/([^/]+)/mean@\d+")
_OLD_SCORE = re.compile(r"(?:val/)?test_score/(.+)")
_AUXILIARY_SCORE = re.compile(r"val-aux/(.+)/(?:reward|acc|score)/mean@\d+")  # where verl had it until April 2025
_MEAN = re.compile(r"val-(?:core|aux)/(.+)/[^/]+/mean@(\d+)")
_VERSION = re.compile(r"^(?:verl version:?|Name: verl\nVersion:) +v?(\d[\w.+]*)", re.MULTILINE)
_GPU = re.compile(r"^GPU \d+: (.+?)(?: \(UUID.*)?$", re.MULTILINE)


@dataclass
class Log:
    """One run of a log. The config, the version and the GPUs' names are empty where the log does not state them.

    Code outside `klrepro.verl` reads the properties, and names none of verl's keys.
    """

    steps: dict[int, Metrics] = field(default_factory=dict)
    scores: dict[tuple[int, str], float] = field(default_factory=dict)
    """The validation scores, by step and data source."""
    restarts: int = 0
    config: Settings = field(default_factory=dict)
    version: str = ""
    gpus: list[str] = field(default_factory=list)
    unread: list[Unread] = field(default_factory=list)
    """The lines of the whole file that could not be read."""
    has_repeated_prompts: bool = False

    def series(self, name: str) -> dict[int, float]:
        """One metric, by step."""
        return {step: metrics[name] for step, metrics in self.steps.items() if name in metrics}

    def curve(self, source: str) -> dict[int, float]:
        """The validation scores of one data source, by step."""
        return {step: score for (step, name), score in self.scores.items() if name == source}

    def trains_on(self, data_set: str) -> bool:
        """Tells whether the path of a training file names the data set, which is given in lower case."""
        return any(data_set in file.lower() for file in self.training_files)

    def integer_setting(self, key: str) -> int | None:
        value = self.config.get(key)
        return value if type(value) is int else None

    @property
    def seed(self) -> int | None:
        return self.integer_setting(SEED_KEY)

    @property
    def model_path(self) -> str | None:
        path = self.config.get(_MODEL_PATH)
        return str(path) if path else None

    @property
    def training_files(self) -> list[str]:
        files = self.config.get("data.train_files") or []
        if isinstance(files, list):
            return [str(file) for file in files]
        return [str(files)]

    @property
    def gpu_count(self) -> int | None:
        gpus_a_node = self.integer_setting("trainer.n_gpus_per_node")
        if gpus_a_node is None:
            return None
        return gpus_a_node * (self.integer_setting("trainer.nnodes") or 1)

    @property
    def is_configured_for_ppo(self) -> bool:
        return self.config.get("algorithm.adv_estimator") == "gae"

    @property
    def gsm8k_source(self) -> str | None:
        """The data source under which the log scores GSM8K."""
        for _, source in self.scores:
            if source.lower().rpartition("/")[2] == "gsm8k":
                return source
        return None

    @property
    def reference_kl_name(self) -> str | None:
        """The metric that holds the KL to the reference."""
        logged = [name for name in _REFERENCE_KLS if self.series(name)]
        for name in logged:
            if any(self.series(name).values()):  # old versions log a critic/kl of 0 when the term is in the loss
                return name
        return logged[0] if logged else None

    @property
    def reward_name(self) -> str | None:
        return self._first_logged(_REWARDS)

    @property
    def length_name(self) -> str | None:
        return self._first_logged([RESPONSE_LENGTH])

    @property
    def entropy_name(self) -> str | None:
        return self._first_logged(_ENTROPIES)

    @property
    def first_step_not_finite(self) -> int | None:
        """The first step at which a loss or the norm of a gradient is not finite."""
        for step, metrics in self.steps.items():
            for name, value in metrics.items():
                if name.endswith(("loss", "grad_norm")) and not math.isfinite(value):
                    return step
        return None

    @property
    def peak_memory_gb(self) -> float | None:
        peaks: list[float] = []
        for metrics in self.steps.values():
            peaks += [value for name, value in metrics.items() if name.endswith("memory_allocated_gb")]
        return max(filter(math.isfinite, peaks), default=None)

    @property
    def tokens_per_second(self) -> list[float]:
        """The speed of each timed step after the first.

        Versions differ in whether a step's time includes its validation and save, so such steps are left out. If
        that leaves none, all count.
        """
        steps = list(self.steps.values())
        plain_steps = [metrics for metrics in steps[1:] if metrics.keys().isdisjoint(_PAUSES)]
        speeds = []
        for metrics in plain_steps or steps:
            tokens = self._tokens(metrics)
            seconds = _seconds(metrics)
            if 0 < tokens < math.inf and 0 < seconds < math.inf:
                speeds.append(tokens / seconds)
        return speeds

    def _first_logged(self, names: Iterable[str]) -> str | None:
        return next((name for name in names if self.series(name)), None)

    def _tokens(self, metrics: Metrics) -> float:
        """Counts a step's prompts and responses, over all GPUs."""
        if TOKENS in metrics:
            return metrics[TOKENS]
        prompts = self.integer_setting("data.train_batch_size") or 0
        samples_a_prompt = self.integer_setting(f"{ROLLOUT}.n") or 1
        length = metrics.get("prompt_length/mean", math.nan) + metrics.get(RESPONSE_LENGTH, math.nan)
        return prompts * samples_a_prompt * length


def read_logs(path: Path, show_test: bool = False) -> list[Log]:
    """Reads the file's runs, of which there is at least one."""
    # A console log mixes the output of many programs, and a stray byte in one must not hide the rest.
    lines = clean_lines(decode_text(read_bytes(path), path, errors="replace"))
    messages = []
    unread = []
    for reading in read_lines(lines):
        if isinstance(reading, Unread):
            unread.append(reading)
        else:
            messages.append(reading)
    logs = [log for log in map(_follow, _split_runs(messages)) if log.steps or log.scores]
    if not logs:
        raise InputError(_why_no_run(path, unread))

    text = "\n".join(line.text for line in lines)
    if not show_test and _hides_test(path, text):
        say(f"note: {path} is of a run that hides its test scores. --show-test shows them.")
        logs = [_without_test(log) for log in logs]
    gpus = sorted(set(_GPU.findall(text)))
    versions = _VERSION.findall(text)
    version = versions[-1] if versions else ""
    return [replace(log, gpus=gpus, version=version, unread=unread) for log in logs]


def _why_no_run(path: Path, unread: list[Unread]) -> str:
    if any(line.why == SUPERVISED for line in unread):
        return f"{path} is a log of supervised training (SFT), not of RL: it has a loss and no reward."
    reason = (
        f"{path} has no step of verl's. Expected lines such as 'step:1 - actor/ppo_kl:0.001 - ...' from its "
        "console logger, or the JSON lines of its file logger."
    )
    if unread:
        reason += f" Line {unread[0].line} was not read: {unread[0].why}."
    return reason


def _hides_test(path: Path, text: str) -> bool:
    """`path` may be a record's metrics, or the log of one of our runs."""
    record = RunRecord(path.resolve().parent)
    if path.name == METRICS and record.exists():
        return hides_test(record.folder.parent.parent, [record.read_manifest().recipe])
    return HIDES_TEST in text


def _without_test(log: Log) -> Log:
    scores = {(step, source): score for (step, source), score in log.scores.items() if source != "test"}
    steps = {}
    for step, metrics in log.steps.items():
        steps[step] = {name: value for name, value in metrics.items() if not is_a_test_score(name)}
    return replace(log, scores=scores, steps=steps)


def _split_runs(messages: Iterable[Message]) -> list[list[Message]]:
    """Groups the messages by run. A run is one launch of verl, with the later ones that resume it."""
    runs: list[list[Message]] = []
    for launch in _split_launches(messages):
        if all(message.kind == "config" for message in launch):
            continue  # it failed as it started
        if runs and _resumes(launch, runs[-1]):
            runs[-1] += launch
        else:
            runs.append(launch)
    return runs


def _split_launches(messages: Iterable[Message]) -> Iterator[list[Message]]:
    launch: list[Message] = []
    last_trained = None
    for message in messages:
        start = _start_of_a_new_launch(launch, last_trained, message)
        if start is not None:
            yield launch[:start]
            launch = launch[start:]
            last_trained = None
        if message.training_metrics:
            last_trained = len(launch)
        launch.append(message)
    yield launch


def _start_of_a_new_launch(launch: list[Message], last_trained: int | None, message: Message) -> int | None:
    """Returns the place in `launch` at which a new one began, if `message` shows that one did.

    A launch begins where verl prints its config, or where the steps begin again. `last_trained` is the place of the
    last training step.
    """
    if message.kind == "config":
        return len(launch)
    if last_trained is None or not message.training_metrics:
        return None
    if message.step > min(_FIRST_STEP, launch[last_trained].step):
        return None
    is_printed_twice = last_trained == len(launch) - 1 and repr(message) == repr(launch[last_trained])
    if is_printed_twice:
        return None
    for place in range(last_trained + 1, len(launch)):
        if _validates_the_start(launch[place]):
            return place
    return len(launch)


def _validates_the_start(message: Message) -> bool:
    return message.kind == "initial" or (message.kind == "step" and message.step == 0)


def _resumes(launch: list[Message], run: list[Message]) -> bool:
    """A launch resumes a run if it begins after the start and names no other model."""
    first = next((message for message in launch if message.kind == "step"), None)
    if first is None:
        return False
    start = _FIRST_STEP if first.training_metrics else 0
    models = {str(message.config.get(_MODEL_PATH)) for message in run + launch if message.config}
    return first.step > start and len(models) <= 1


def _follow(messages: Iterable[Message]) -> Log:
    """Builds the log of one run.

    A validation between two training steps waits for the second, which shows whether the run went back.
    """
    log = Log()
    last_step = -1
    waiting: list[Message] = []
    for message in messages:
        if message.kind == "config":
            log.config = message.config or log.config
            continue
        metrics = message.training_metrics
        if not metrics:
            waiting.append(message)
            continue
        # By repr, since NaN is not equal to itself.
        is_printed_twice = message.step == last_step and not waiting and repr(metrics) == repr(log.steps[last_step])
        if is_printed_twice:
            continue
        if message.step <= last_step:
            _go_back(log, message.step)
            waiting = [earlier for earlier in waiting if earlier.kind != "final" and earlier.step <= message.step]
        _add_scores(log, waiting, last_step, resumed_at=max(0, message.step - 1))
        waiting = []
        last_step = message.step
        log.steps[last_step] = metrics
        _add_scores(log, [message], last_step, resumed_at=last_step)
    _add_scores(log, waiting, last_step, resumed_at=max(0, last_step))
    log.scores = dict(sorted(log.scores.items()))
    return log


def _go_back(log: Log, repeated_step: int) -> None:
    log.restarts += 1
    log.steps = {step: metrics for step, metrics in log.steps.items() if step < repeated_step}
    log.scores = {(step, source): score for (step, source), score in log.scores.items() if step < repeated_step}


def _add_scores(log: Log, messages: list[Message], last_step: int, resumed_at: int) -> None:
    """Adds the validation scores of the messages that follow the training step `last_step`.

    The initial and final scores name no step. They have all their digits, so they replace a rounded twin.
    """
    numbered = [message for message in messages if message.kind == "step"]
    unnumbered = [message for message in messages if message.kind != "step"]
    if any(_of_repeated_prompts(message.metrics) for message in messages):
        log.has_repeated_prompts = True
    for message in numbered:
        for source, score in _scores_by_source(message.metrics).items():
            log.scores[message.step, source] = score

    initial_step = numbered[-1].step if numbered and not log.steps else resumed_at
    final_step = max([0, last_step, *(message.step for message in numbered)])
    for message in unnumbered:
        for source, score in _scores_by_source(message.metrics).items():
            if message.kind == "initial":
                log.scores[initial_step, source] = score
            elif abs(log.scores.get((final_step, source), score) - score) <= _CONSOLE_ROUNDING:
                log.scores[final_step, source] = score
            else:  # it is no twin, so the model has been trained since
                log.scores[final_step + 1, source] = score


def _scores_by_source(metrics: Metrics) -> dict[str, float]:
    repeated = _of_repeated_prompts(metrics)
    usable = {name: value for name, value in metrics.items() if name not in repeated and math.isfinite(value)}
    return _scores_matching(usable, _AUXILIARY_SCORE) | _scores_matching(usable, _OLD_SCORE, _SCORE)


def _scores_matching(metrics: Metrics, *patterns: re.Pattern[str]) -> dict[str, float]:
    """Returns each source's accuracy, or else its first score."""
    scores = {}
    for name, value in metrics.items():
        for pattern in patterns:
            match = pattern.fullmatch(name)
            if match and (match[1] not in scores or "/acc/" in name):
                scores[match[1]] = value
    return scores


def _of_repeated_prompts(metrics: Metrics) -> set[str]:
    """Names the means that are only over prompts which occur more often than the others.

    verl groups answers by prompt. Where a few prompts occur twice, it calls their mean@2 the main score.
    """
    counts_by_source: dict[str, dict[str, int]] = defaultdict(dict)
    for name in metrics:
        if mean := _MEAN.fullmatch(name):
            counts_by_source[mean[1]][name] = int(mean[2])
    names: set[str] = set()
    for counts in counts_by_source.values():
        fewest = min(counts.values())
        names.update(name for name, count in counts.items() if count > fewest)
    return names


def _seconds(metrics: Metrics) -> float:
    """The time of a step. The oldest versions time only its stages."""
    if seconds := metrics.get(STEP_SECONDS) or metrics.get("perf/time_per_step"):
        return seconds
    return sum(seconds for name, seconds in metrics.items() if name.startswith("timing_s/") and name not in _PAUSES)
