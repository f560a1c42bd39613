"""The protocol in eval/, which fixes in advance how the claims are judged. Each key is described there.

A key has a default here only if a released protocol lacks it. The default is then what that protocol did.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Annotated, Any

from pydantic import Field

from klrepro.record.manifest import UsedHardware
from klrepro.spec.load import validate
from klrepro.spec.recipe import SettingsModel
from klrepro.util.errors import InputError
from klrepro.util.files import digest_of_value, read_json, write_json
from klrepro.util.paths import WORKFLOW_ROOT
from klrepro.util.yaml_text import read_yaml

PROTOCOL_FILE = WORKFLOW_ROOT / "eval/protocol.yaml"
RELEASED_PROTOCOLS = WORKFLOW_ROOT / "eval/protocols"

Range = Annotated[list[float], Field(min_length=2, max_length=2)]
Probability = Annotated[float, Field(gt=0, lt=1)]


class Scope(SettingsModel):
    """The runs that a claim is about."""

    study: str
    base: str | None = None
    model: str
    dataset: str
    gpus: int
    arms: dict[str, dict[str, Any]]
    """The arms, each with its differences from the protocol's recipe."""
    min_seeds: int = 1
    any_gpus: bool = False
    """Whether another number of GPUs tests the claim too."""


class Accuracy(SettingsModel):
    scope: Scope
    start: float | None = None
    end: float
    tolerance: float

    def tolerance_around(self, claimed: float) -> tuple[float, float]:
        return claimed - self.tolerance, claimed + self.tolerance


class CollapseRule(SettingsModel):
    share_of_best: float
    min_drop: float


class Collapse(SettingsModel):
    scope: Scope
    ratio: float
    assumed_rate: float
    within: Range | None = None
    """A protocol that has this range holds the ratio to it, as it holds the other measures to theirs."""


class OverlapIdle(SettingsModel):
    scope: Scope
    within: Range


class OverlapVariance(SettingsModel):
    scope: Scope
    at_least: float


class TimedCard(SettingsModel):
    name: str
    memory_gb: float

    def matches(self, hardware: UsedHardware) -> bool:
        gpus = hardware.gpus
        return bool(gpus) and all(self.name in gpu.name and gpu.memory_gb >= self.memory_gb for gpu in gpus)


class Health(SettingsModel):
    scope: Scope
    reference_kl: float
    warmup_ppo_kl: float
    update_seconds: float
    timed_on: TimedCard

    def limits_on(self, hardware: UsedHardware) -> dict[str, float]:
        """Gives the limits for a healthy run. The one on time holds only on the post's own kind of GPU."""
        limits = {"reference_kl": self.reference_kl, "warmup_ppo_kl": self.warmup_ppo_kl}
        if self.timed_on.matches(hardware):
            limits["update_seconds"] = self.update_seconds
        return limits

    def alert_limits(self, model: str, hardware: UsedHardware) -> dict[str, float]:
        """Gives the limits at which a run raises alerts. The post says nothing of a healthy run of another model."""
        return self.limits_on(hardware) if model == self.scope.model else {}


class Speed(SettingsModel):
    baseline_version: str
    model: str
    dataset: str
    gpus: int
    within: Range


class Assumption(SettingsModel):
    if_true: float
    if_false: float
    spread: float = 0.0
    text: str


class Protocol(SettingsModel):
    confidence: Probability
    power: Probability
    claims: dict[str, str]
    recipe: dict[str, Any]
    harmless_changes: list[str]
    collapse_rule: CollapseRule
    accuracy: Accuracy
    origin_accuracy: Accuracy
    collapse: Collapse
    overlap_idle: OverlapIdle
    overlap_variance: OverlapVariance
    health: Health
    speed: Speed
    kl_thresholds: list[float]
    verdict_confidence: Probability | None = None
    prompt: str | None = None
    problems: str | None = None
    assumptions: dict[str, Assumption] = Field(default_factory=dict)
    start: Scope | None = None

    @property
    def confidence_of_verdicts(self) -> float:
        return self.verdict_confidence or self.confidence

    def scope_of(self, claim: str, study: str) -> Scope:
        if claim == "accuracy" and self.start and self.start.study == study:
            return self.start
        return getattr(self, claim).scope

    def arms_with_a_claim(self, study: str, base: str | None) -> set[str]:
        arms: set[str] = set()
        for claim in self.assumptions:
            scope = self.scope_of(claim, study)
            if scope.study == study and scope.base == base:
                arms.update(scope.arms)
        return arms


def load_protocol() -> Protocol:
    return validate(Protocol, read_yaml(PROTOCOL_FILE), str(PROTOCOL_FILE))


def protocol_hash() -> str:
    return digest_of_value(read_yaml(PROTOCOL_FILE))


def keep_protocol() -> None:
    """Adds today's protocol to the released ones. docs/development.md says when."""
    write_json(RELEASED_PROTOCOLS / f"{protocol_hash()}.json", read_yaml(PROTOCOL_FILE))


def find_protocol(hash: str) -> Protocol | None:
    """Finds the protocol with this hash among the released ones and today's."""
    released = {path.stem: path for path in RELEASED_PROTOCOLS.glob("*.json")}
    if hash not in released:
        return load_protocol() if hash == protocol_hash() else None
    path = released[hash]
    rules = read_json(path)
    if digest_of_value(rules) != hash:
        raise InputError(f"{path} was changed: it no longer has the hash that is its name. Restore it.")
    return validate(Protocol, rules, str(path))


def has_fallen(scores: Sequence[float], rule: CollapseRule) -> bool:
    """Says whether a curve ever falls as far below its best so far as the rule calls a collapse."""
    for score, best in zip(scores, accumulate(scores, max), strict=True):
        if score < rule.share_of_best * best and best - score >= rule.min_drop - 1e-12:
            return True
    return False
