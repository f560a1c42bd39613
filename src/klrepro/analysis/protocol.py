"""The protocol in eval/, which fixes in advance how the claims are judged. Each key is described there."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from klrepro.files import digest_of_value, read_yaml
from klrepro.paths import WORKFLOW_ROOT
from klrepro.recipe.load import validate
from klrepro.recipe.schema import Section

PROTOCOL_FILE = WORKFLOW_ROOT / "eval/protocol.yaml"

Range = Annotated[list[float], Field(min_length=2, max_length=2)]


class Scope(Section):
    """The runs that a claim is about."""

    study: str
    base: str | None = None
    model: str
    dataset: str
    gpus: int
    arms: dict[str, dict[str, Any]]
    """Each with its differences from the protocol's recipe."""


class Accuracy(Section):
    scope: Scope
    start: float | None = None
    end: float
    tolerance: float


class CollapseRule(Section):
    share_of_best: float
    min_drop: float


class Collapse(Section):
    scope: Scope
    ratio: float
    within: Range
    assumed_rate: float


class OverlapIdle(Section):
    scope: Scope
    within: Range


class OverlapVariance(Section):
    scope: Scope
    at_least: float


class Cards(Section):
    name: str
    memory_gb: float

    def matches(self, hardware: Mapping[str, Any]) -> bool:
        """`hardware` is a manifest's."""
        gpus = hardware["gpus"]
        return bool(gpus) and all(self.name in gpu["name"] and gpu["memory_gb"] >= self.memory_gb for gpu in gpus)


class Health(Section):
    scope: Scope
    reference_kl: float
    warmup_ppo_kl: float
    update_seconds: float
    timed_on: Cards


class Speed(Section):
    baseline_version: str
    model: str
    dataset: str
    gpus: int
    within: Range


class Protocol(Section):
    confidence: Annotated[float, Field(gt=0, lt=1)]
    power: Annotated[float, Field(gt=0, lt=1)]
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


def load_protocol() -> Protocol:
    return validate(Protocol, read_yaml(PROTOCOL_FILE), str(PROTOCOL_FILE))


def protocol_hash() -> str:
    return digest_of_value(read_yaml(PROTOCOL_FILE))
