"""The protocol in eval/, which fixes in advance how the claims are judged."""

from klrepro.files import digest_of_value, read_yaml
from klrepro.paths import WORKFLOW_ROOT
from klrepro.recipe.schema import Section

_FILE = WORKFLOW_ROOT / "eval/protocol.yaml"


class Accuracy(Section):
    study: str
    arm: str
    model: str
    dataset: str
    epochs: int
    test_problems: int
    start: float
    end: float
    tolerance: float


class Protocol(Section):
    confidence: float
    claims: dict[str, str]
    accuracy: Accuracy
    not_tested: dict[str, str]


def load_protocol() -> Protocol:
    return Protocol.model_validate(read_yaml(_FILE))


def protocol_hash() -> str:
    return digest_of_value(read_yaml(_FILE))
