"""Writes docs/reference.md from the schemas and reference.md.j2. Run: ./run python tests/reference_page.py"""

from dataclasses import is_dataclass
from pathlib import Path
from types import UnionType
from typing import Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

import typer
from jinja2 import Environment, StrictUndefined
from pydantic import BaseModel, RootModel

from klrepro.cli import app
from klrepro.record.evaluations import Note
from klrepro.record.events import EVENT_TYPES, Event
from klrepro.record.manifest import Manifest
from klrepro.results.analysis.arms import ArmEpoch, Gain
from klrepro.results.analysis.comparisons import Comparison
from klrepro.results.analysis.summary import RunSummary, Shares, StudySummary
from klrepro.results.analysis.training import Training
from klrepro.results.claims.evidence import PublishedFinding
from klrepro.results.verify.study import Verification
from klrepro.run.plan.describe import Prospect
from klrepro.run.plan.estimate import Estimate
from klrepro.spec.study import ReportOptions, ReportSection, StudySpec, Variant
from klrepro.tools.audit.arms import ArmsAudit
from klrepro.tools.audit.findings import FileAudit
from klrepro.tools.catalogue import catalogue
from klrepro.tools.clean import Leftover
from klrepro.tools.doctor.command import Diagnosis
from klrepro.tools.leaderboard.ranking import Leaderboard
from klrepro.tools.replicate import Replication
from klrepro.tools.share.publish import Publication
from klrepro.tools.status import RunStatus
from klrepro.tools.tabulate.output import Tabulation
from klrepro.util.yaml_text import read_yaml
from klrepro.verl.scripts.exporting import Exported
from klrepro.verl.scripts.importing import Imported

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/reference.md"
# These recur, so the page spells each out once and then gives its name.
SHARED = {"Gain": Gain, "Comparison": Comparison, "Shares": Shares, "ArmEpoch": ArmEpoch}
OTHERS = [
    *(ArmsAudit, Diagnosis, Estimate, Exported, FileAudit, Imported, Leaderboard, Leftover, Manifest, Note, Prospect),
    *(Publication, PublishedFinding, Replication, RunStatus, RunSummary, StudySummary, Tabulation, Training),
    *(Verification, ReportOptions, StudySpec, Variant),
]
TYPES = SHARED | {kind.__name__: kind for kind in OTHERS}


def fields_of(kind):
    """Gives each key's type, or None for a type that is no object with fixed keys."""
    if isinstance(kind, type) and issubclass(kind, BaseModel) and not issubclass(kind, RootModel):
        return {field.serialization_alias or name: field.annotation for name, field in kind.model_fields.items()}
    return get_type_hints(kind) if is_dataclass(kind) or is_typeddict(kind) else None


def keys_of(kind, without=()):
    """Gives a type's keys as in `a, b: {c}, d: [{e}], f: g|h`. An object that has been spelt out is not again."""
    first_key_of = {}

    def listed(fields):
        shapes = {key: shape_of(key, inner) for key, inner in fields.items()}
        return ", ".join(f"{key}: {shape}" if shape else key for key, shape in shapes.items())

    def shape_of(key, inner):
        origin = get_origin(inner)
        if origin in (Union, UnionType):
            return shape_of(key, get_args(inner)[0])
        if origin is Literal:
            return "|".join(get_args(inner))
        if origin is list:
            shape = shape_of(key, get_args(inner)[0])
            return shape and f"[{shape}]"
        if inner in SHARED.values():
            return inner.__name__
        if origin or not fields_of(inner):
            return ""
        if inner in first_key_of:
            return f"as {first_key_of[inner]}"
        first_key_of[inner] = key
        return f"{{{listed(fields_of(inner))}}}"

    return listed({key: inner for key, inner in fields_of(kind).items() if key not in without})


def events_by_keys():
    names = {}
    for name, kind in EVENT_TYPES.items():
        names.setdefault(keys_of(kind, without=Event.model_fields), []).append(name)
    return names


def meanings_of(name):
    return {key: " ".join((field.description or "").split()) for key, field in TYPES[name].model_fields.items()}


def usages():
    """Gives each command's summary by its usage."""
    found = {}
    for name, command in typer.main.get_command(app).commands.items():
        words = [
            each.opts[0] if each.param_type_name == "option" else each.metavar or each.name.upper()
            for each in command.params
        ]
        arguments_first = sorted(words, key=lambda word: word.startswith("--"))
        found[" ".join(dict.fromkeys([name, *arguments_first]))] = " ".join(command.help.split("\n\n")[0].split())
    return found


def page():
    template = (Path(__file__).parent / "reference.md.j2").read_text()
    environment = Environment(undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    return environment.from_string(template).render(
        config_keys=read_yaml(ROOT / "workflow/schemas/config.schema.yaml"),
        recipe_keys=catalogue()["keys"],
        commands=usages(),
        sections=get_args(ReportSection),
        events=events_by_keys(),
        shared=SHARED,
        keys=lambda name, without=(): keys_of(TYPES[name], without),
        meanings=meanings_of,
    )


if __name__ == "__main__":
    PAGE.write_text(page())
