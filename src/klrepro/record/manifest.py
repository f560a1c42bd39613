"""What a run was, and how it ended."""

from typing import Any, Literal

from pydantic import BaseModel

from klrepro.record import FORMAT


class Source(BaseModel):
    name: str
    revision: str


class Manifest(BaseModel):
    format: int = FORMAT
    study: str
    purpose: str
    arm: str
    seed: int
    status: Literal["complete", "stopped", "unfinished"]
    steps: int
    epochs: int
    problems: dict[str, int]
    """The size of each split."""
    model: Source
    dataset: Source
    config: dict[str, Any]
    """The recipe, and verl's resolved config."""
    config_hash: str
    changes: list[str]
    protocol_hash: str
    versions: dict[str, str]
    hardware: dict[str, Any]
    commit: str | None
    started: str
    seconds: float | None = None
    files: dict[str, str] = {}
    """SHA-256 of every other file of the record, once the run has ended."""
