"""What a run was, and how it ended."""

from functools import cached_property
from typing import Any, Literal

from pydantic import BaseModel, RootModel

from klrepro.record import FORMAT
from klrepro.record.upgrade import STORED_ONLY_IF_SET, settings_to_go_on_with, upgrade_recipe, upgrade_verl_config
from klrepro.spec.load import validate
from klrepro.spec.recipe import Recipe
from klrepro.util.errors import InputError
from klrepro.util.files import JsonObject, digest_of_value


class Source(BaseModel):
    name: str
    revision: str


class GraderNote(BaseModel):
    name: str
    version: int | str
    """A packaged grader has a number, and a user's has the checksum of its files."""


class Departure(BaseModel):
    """A setting that has one value `there`, in the study that this one departs from, and another `here`."""

    key: str
    there: Any
    here: Any
    why: str


class ReportNotes(BaseModel):
    """What the study's file asks its report to show."""

    question: str | None = None
    sections: list[str] = []
    about_the_post: bool = False
    examples: int = 0
    departures_from: str | None = None
    departures: list[Departure] = []
    cell_of: str | None = None
    """The arm that this cell of a grid was made from."""
    cell: dict[str, Any] = {}
    """The settings that make this cell."""


class UsedGpu(BaseModel):
    name: str
    memory_gb: float


class UsedHardware(BaseModel):
    """The hardware that a run had.

    A cluster's nodes have one kind of card. The processor, the cores and the memory are the first node's.
    """

    device: Literal["cuda", "cpu"]
    ranks: int
    gpus: list[UsedGpu]
    processor: str
    cores: int
    memory_gb: float | None = None


class RunConfig(RootModel[JsonObject]):
    """Everything that decides a run, as it was stored. Its parts are read as today's."""

    @classmethod
    def of(cls, recipe: Recipe, verl: JsonObject) -> "RunConfig":
        unset = {key for key, usual in STORED_ONLY_IF_SET.items() if getattr(recipe, key) == usual}
        return cls({"recipe": recipe.model_dump(exclude=unset), "verl": verl})

    @cached_property
    def recipe(self) -> Recipe:
        return validate(Recipe, upgrade_recipe(self._part("recipe")), "a stored recipe")

    @cached_property
    def verl(self) -> JsonObject:
        """verl's resolved config. Read it through `VerlConfig`."""
        return upgrade_verl_config(self._part("verl"))

    @property
    def digest(self) -> str:
        return digest_of_value(self.root)

    @property
    def settings_to_go_on_with(self) -> dict[str, object]:
        return settings_to_go_on_with(self._part("recipe"))

    def _part(self, name: str) -> JsonObject:
        part = self.root.get(name)
        if not isinstance(part, dict):
            raise InputError(f"A run's manifest is damaged: its config has no {name}.")
        return part


class Manifest(BaseModel):
    format: int = FORMAT
    run_id: str
    """A random id, which ties the record to its checkpoints."""
    study: str
    base: str | None = None
    purpose: str
    arm: str
    seed: int
    status: Literal["complete", "stopped", "unfinished"]
    steps: int
    epochs: int
    problems: dict[str, int]
    """The size of each split."""
    skipped_each_epoch: int = 0
    model: Source
    dataset: Source
    prompt: str
    """What follows each question, or the whole template."""
    golds: dict[str, dict[str, str]] = {}
    """The digests of a user's own golds, in the form that data/golds.json has for a packaged task."""
    config: RunConfig
    config_hash: str
    changes: list[str]
    settings: dict[str, Any] = {}
    """The values of `changes`, as they were given. Unlike `config`, they come before a sweep's scaling."""
    study_file: str | None = None
    """The file of a user's own study, as the command that repeats it must name it."""
    report: ReportNotes = ReportNotes()
    protocol_hash: str
    scorer_version: int
    """The scorer of the klrepro that began the run."""
    grader: GraderNote | None = None
    """None stands for `number`, whose version is the scorer's."""
    versions: dict[str, str]
    hardware: UsedHardware
    commit: str | None
    started: str
    seconds: float | None = None
    files: dict[str, str] = {}
    """SHA-256 of every other file of the record, once the run has ended."""

    @property
    def recipe(self) -> Recipe:
        return self.config.recipe

    @property
    def start_id(self) -> str:
        """An id that is the same for all runs that start from one model on one set of problems."""
        return digest_of_value([self.model.revision, self.dataset.revision])[:12]
