"""Builds a recipe in layers: the base, the study, the arm, the user's settings, and a sweep's variant."""

import functools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from klrepro.spec.own_files import anchored, own_algorithm, with_checksums
from klrepro.spec.recipe import NAME, Recipe
from klrepro.spec.secrets import is_secret
from klrepro.spec.study import Cell, StudyFile, StudySpec, Variant, cells_of
from klrepro.util.errors import InputError, unknown_name
from klrepro.util.paths import WORKFLOW_ROOT, public_path, user_path
from klrepro.util.yaml_text import parse_yaml, read_yaml

RECIPES = WORKFLOW_ROOT / "recipes"
# No user's file can have these names. A study that is packaged later must leave a user's file of its name working.
RESERVED_NAMES = (
    "paper",
    "origin",
    "start",
    "pilot",
    "mini",
    "algorithms",
    "collapse",
    "controls",
    "estimators",
    "kl_target",
    "overlap",
    "throughput",
)

_STUDY_KEYS = ("arms", "seeds", "first_seed", "base")
_TEMPLATE_ARGUMENTS = "model.chat_template_arguments"
_PARAMETERS = "parameters"
# These may look like a number or a mapping.
_TEXT_KEYS = ("model.name", "model.revision", "data.prompt", "data.system", "label")
_SUFFIXES = (".yaml", ".yml")
_SEEDS_WITH_COMMAS = re.compile(r"\d+( ?, ?\d+)+,?|\d+,")
_UNION_MEMBER = re.compile(r"constrained-|function-|list\[|literal\[|bool$")  # pydantic names the one that it tried

_Schema = TypeVar("_Schema", bound=BaseModel)


@dataclass(frozen=True)
class _Layer:
    source: str
    """How an error names it."""
    settings: Mapping[str, Any]
    folder: Path
    """Where its relative paths start."""


def parse_settings(assignments: Sequence[str]) -> dict[str, Any]:
    """Parses each KEY=VALUE, with the value read as YAML."""
    settings = {}
    for assignment in assignments:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        key = re.sub(r"^\+\+", "+", key)  # Hydra's 'add or override', which one + is here too
        if not (key and equals):
            raise InputError(f"Expected KEY=VALUE, as in actor.lr=1e-6, and got '{assignment}'.")
        settings[key] = value if key in _TEXT_KEYS else parse_yaml(value, f"The value of {key}")
    if settings.get("label") == "null":
        settings["label"] = None
    return settings


def load_study(name: str, settings: Mapping[str, Any]) -> StudyFile:
    """Loads a packaged study by its name, or a user's own by its path, with the user's arms, seeds and base."""
    if is_yaml_path(name):
        path = _own_study(user_path(name))
        folder = path.absolute().parent
        file = public_path(path)
    else:
        path = _find_packaged("study", name, RECIPES / "studies")
        folder = Path()
        file = None
    written = validate(StudySpec, read_yaml(path), str(path))
    spec = _with_users_choices(name, written, settings)
    start = Path() if "arms" in settings else folder
    arms = list(dict.fromkeys(_name_of_arm(arm, start, folder) for arm in spec.arms))
    study = StudyFile.model_validate(dict(spec) | {"arms": arms, "name": path.stem, "folder": folder, "file": file})
    if not study.grid:
        return study
    return _with_cells(study, [_name_of_arm(arm, folder, folder) for arm in written.arms], settings)


def load_packaged_study(name: str) -> StudyFile:
    return load_study(_find_packaged("study", name, RECIPES / "studies").stem, {})


def load_recipe(study: StudySpec, arm: str, settings: Mapping[str, Any], left_out: Collection[str] = ()) -> Recipe:
    """Builds an arm's recipe. `left_out` are keys that no layer may set, without their +."""
    folder = study.folder if isinstance(study, StudyFile) else Path()
    if study.variants and arm not in study.variants and not _own_arms(arm, folder):
        raise InputError(unknown_name("arm", arm, study.variants))
    variant = study.variants.get(arm, Variant(arm=arm))
    arm_file = _find_arm(_name_of_arm(variant.arm, folder, folder), folder)
    users = {key: value for key, value in settings.items() if key not in _STUDY_KEYS}
    swept = dict(flatten(users)).keys() & dict(flatten(variant.recipe)).keys()
    if swept:
        raise InputError(f"{min(swept)} is what the arm '{arm}' of this sweep varies, so it cannot be set.")
    arm_layer = _Layer(str(arm_file), read_yaml(arm_file), arm_file.parent)
    layers = [
        *_study_layers(study, folder),
        arm_layer,
        _Layer("your settings", users, Path()),
        _Layer(f"the variant {arm}", variant.recipe, folder),
    ]
    recipe = base_recipe()
    # Validating after every layer lets an error name the layer that caused it.
    for layer in layers:
        kept = {key: value for key, value in flatten(layer.settings) if key.replace("+", "") not in left_out}
        recipe = _apply(recipe, anchored(kept, layer.folder), layer.source)
    recipe = _apply(recipe, _scaled(recipe, variant.scale, arm), f"the variant {arm}")
    if not own_algorithm(recipe) and not parameters_among(arm_layer.settings):
        # They are meant for the study's other arms, and must not make another recipe of this one.
        recipe = recipe.model_copy(update={"parameters": {}})
    return with_checksums(recipe)


def parameters_among(settings: Mapping[str, Any]) -> list[str]:
    """The names of the `parameters` that these settings give."""
    keys = [key.lstrip("+") for key, _ in flatten(settings)]
    return [key.removeprefix(f"{_PARAMETERS}.") for key in keys if key.startswith(f"{_PARAMETERS}.")]


@functools.cache
def base_recipe() -> Recipe:
    """Loads the first layer of every recipe, which gives each key its usual value."""
    path = RECIPES / "base.yaml"
    return validate(Recipe, read_yaml(path), str(path))


def validate(schema: type[_Schema], values: Mapping[str, Any], source: str) -> _Schema:
    """Builds the model, or refuses the values with one sentence that names `source` and the key."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        problems = error.errors()
    # A misspelt key also makes the right one missing, and the misspelling is the cause.
    unknown_keys = [problem for problem in problems if problem["type"] == "extra_forbidden"]
    problem = (unknown_keys or problems)[0]
    key = ".".join(str(part) for part in problem["loc"] if not _UNION_MEMBER.match(str(part)))
    if unknown_keys:
        raise InputError(f"In {source}: {unknown_name('key', key, _keys_of(schema))}")
    given = "" if problem["type"] == "missing" else f", not {problem['input']!r}"
    raise InputError(f"In {source}: {key}: {problem['msg']}{given}.")


def is_yaml_path(name: str) -> bool:
    return name.endswith(_SUFFIXES)


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each value with its dotted key. An empty section counts as a value."""
    for key, value in nested.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def differing_keys(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Lists the dotted keys whose values differ. A missing key equals an empty section."""
    before = dict(flatten(old))
    after = dict(flatten(new))
    return sorted(key for key in before | after if before.get(key, {}) != after.get(key, {}))


def _with_users_choices(name: str, written: StudySpec, settings: Mapping[str, Any]) -> StudySpec:
    if "base" in settings:
        if written.base and not settings["base"]:
            raise InputError(f"The study '{name}' needs a base.")
        if settings["base"] and not written.base:
            raise InputError(f"The study '{name}' is no sweep, so it has no base.")
    values = written.model_dump() | {"arms": written.arms or list(written.variants)}
    values |= {key: settings[key] for key in _STUDY_KEYS if key in settings}
    if isinstance(values["arms"], str):
        values["arms"] = [arm.strip() for arm in values["arms"].split(",") if arm.strip()]
    values["seeds"] = _read_seeds(values["seeds"])
    study = validate(StudySpec, values, "your settings")
    if isinstance(study.seeds, list) and "first_seed" in settings:
        raise InputError("The seeds are a list, so first_seed would have no effect. Set seeds to a count or to a list.")
    if not study.arms:
        raise InputError(f"The study '{name}' needs at least one arm.")
    return study


def _read_seeds(given: object) -> object:
    """Turns seeds that came as text into numbers, and leaves anything else to the validation."""
    if isinstance(given, list):  # Snakemake reads a list's items as text
        return [int(seed) if isinstance(seed, str) and seed.isdecimal() else seed for seed in given]
    if isinstance(given, str) and _SEEDS_WITH_COMMAS.fullmatch(given):
        return [int(seed) for seed in re.findall(r"\d+", given)]
    return given


def _with_cells(study: StudyFile, written_arms: list[str], settings: Mapping[str, Any]) -> StudyFile:
    """Makes each cell of the grid a variant. `study.arms` names cells, or arms, which stand for all their cells."""
    grid = dict(flatten(study.grid))
    written_cells = cells_of(list(study.variants) or written_arms, grid)
    cells = written_cells | cells_of([name for name in study.arms if name not in written_cells], grid)
    cells = _without_idle_parameters(cells, study, settings)
    variants = {}
    for name, cell in cells.items():
        if study.variants and cell.arm not in study.variants:
            raise InputError(unknown_name("arm", cell.arm, [*study.variants, *written_cells]))
        start = study.variants.get(cell.arm, Variant(arm=cell.arm))
        variants[name] = start.model_copy(update={"recipe": dict(flatten(start.recipe)) | cell.values})
    arms = []
    for asked in study.arms:
        of_the_arm = [name for name, cell in cells.items() if asked in (name, cell.arm)]
        if not of_the_arm:
            raise InputError(unknown_name("arm", asked, cells))
        arms += of_the_arm
    in_the_grid = {name: cell for name, cell in cells.items() if cell.values}
    changed = {"arms": list(dict.fromkeys(arms)), "variants": variants, "cells": in_the_grid}
    return StudyFile.model_validate(dict(study) | changed)


def _without_idle_parameters(cells: dict[str, Cell], study: StudyFile, settings: Mapping[str, Any]) -> dict[str, Cell]:
    """Lets an arm with no function of the user's run once for all values of `parameters`, as the others' baseline."""
    grid = dict(flatten(study.grid))
    rest = {key: values for key, values in grid.items() if not key.startswith(f"{_PARAMETERS}.")}
    if rest == grid or "advantage" in grid or "loss" in grid:
        return cells
    cells_by_arm: dict[str, dict[str, Cell]] = {}
    for name, cell in cells.items():
        cells_by_arm.setdefault(cell.arm, {})[name] = cell
    # What was asked for may be no arm, but one of a baseline's cells.
    cells_of_baselines = cells_of(list(cells_by_arm), rest) if rest else {}
    arms = [arm for arm in cells_by_arm if arm not in cells_of_baselines]
    with_functions = [arm for arm in arms if own_algorithm(load_recipe(study, arm, settings))]
    if not with_functions:
        raise InputError("The grid varies parameters, and no arm has an advantage or a loss of your own to take them.")
    kept: dict[str, Cell] = {}
    for arm in arms:
        kept |= cells_by_arm[arm] if arm in with_functions else cells_of([arm], rest)
    return kept


def _study_layers(study: StudySpec, folder: Path) -> list[_Layer]:
    own_layer = _Layer("the study's recipe", study.recipe, folder)
    if study.base is None:
        return [own_layer]
    base = load_packaged_study(study.base)
    if base.base:
        raise InputError(f"'{study.base}' is a sweep itself, so it cannot be a base.")
    return [
        _Layer("the base study's recipe", base.recipe, folder),
        own_layer,
        _Layer(f"the study's for_base.{study.base}", study.for_base.get(study.base, {}), folder),
    ]


def _apply(recipe: Recipe, layer: Mapping[str, Any], source: str) -> Recipe:
    values = recipe.model_dump()
    assignments = dict(flatten(layer))
    if assignments.get("model.name", recipe.model.name) != recipe.model.name:
        values["model"]["revision"] = "main"  # a pinned commit belongs to the model that it was pinned for
    for key, value in assignments.items():
        _assign(values, key, value, source)
    return validate(Recipe, values, source)


def _assign(values: dict[str, Any], key: str, value: object, source: str) -> None:
    """Sets a dotted key in a dumped recipe."""
    section, _, rest = key.lstrip("+").partition(".")
    if section == "verl" and rest:
        is_added = key.startswith("+") or rest.startswith("+")
        name = f"+{rest.lstrip('+')}" if is_added else rest
        values["verl"][name] = value
        return
    if key.startswith(f"{_TEMPLATE_ARGUMENTS}."):
        values["model"]["chat_template_arguments"][key.removeprefix(f"{_TEMPLATE_ARGUMENTS}.")] = value
        return
    if section == _PARAMETERS and rest:
        if is_secret(rest, value):
            raise InputError(f"In {source}: {key} seems to hold a secret, which the record would keep. Use os.environ.")
        values[_PARAMETERS][rest] = value
        return
    if key == _PARAMETERS and value == {}:
        values[_PARAMETERS] = {}
        return
    if value == {} and isinstance(values.get(key), dict):
        return  # a section with nothing in it
    _require_known(key, [_TEMPLATE_ARGUMENTS, _PARAMETERS, *dict(flatten(values))], source)
    if rest:
        values[section][rest] = value
    else:
        values[key] = value


def _require_known(key: str, known: list[str], source: str) -> None:
    if key in known:
        return
    namesakes = [repr(name) for name in known if key in name.split(".")]
    if namesakes:
        raise InputError(f"In {source}: Unknown key '{key}'. Did you mean {' or '.join(namesakes)}?")
    raise InputError(f"In {source}: {unknown_name('key', key, [*known, *_STUDY_KEYS])}")


def _scaled(recipe: Recipe, factors: Mapping[str, float], arm: str) -> dict[str, float]:
    numbers = {key: value for key, value in flatten(recipe.model_dump()) if type(value) in (int, float)}
    scaled = {}
    for key, factor in factors.items():
        if key not in numbers:
            raise InputError(f"In the variant {arm}: {unknown_name('number', key, numbers)}")
        product = float(f"{numbers[key] * factor:.12g}")  # so that ten times 1e-6 is 1e-5
        scaled[key] = int(product) if isinstance(numbers[key], int) and product.is_integer() else product
    return scaled


def _find_packaged(kind: str, name: str, folder: Path) -> Path:
    files = {path.stem: path for path in folder.glob("*.yaml")}
    if name not in files:
        raise InputError(unknown_name(kind, name, files))
    return files[name]


def _own_study(path: Path) -> Path:
    if not path.is_file():
        raise InputError(f"There is no study file {path}.")
    if not re.match(NAME, path.stem) or path.stem in RESERVED_NAMES:
        raise InputError(
            f"Rename {path}. Its name becomes the results' folder, so it takes letters, digits, _ . and -, "
            "and cannot be that of a packaged study."
        )
    return path


def _own_arms(name: str, folder: Path) -> list[Path]:
    if not re.match(NAME, name):
        return []
    paths = []
    for place in (folder, folder / "arms"):
        paths += [place / f"{name}{suffix}" for suffix in _SUFFIXES]
    return [path for path in paths if path.is_file()]


def _name_of_arm(given: str, start: Path, folder: Path) -> str:
    """Returns the name of an arm that was given by its name, or by a path from `start`.

    A later command finds a finished run's arm by its name alone, so a file must lie where that is looked for.
    """
    if not is_yaml_path(given):
        return given
    path = start / user_path(given)
    if path.resolve() not in [arm_file.resolve() for arm_file in _own_arms(path.stem, folder)]:
        raise InputError(
            f"The arm {given} must be a file with a plain name in {folder.absolute()} or its arms/ folder."
        )
    return path.stem


def _find_arm(name: str, folder: Path) -> Path:
    paths = _own_arms(name, folder)
    packaged = RECIPES / f"arms/{name}.yaml"
    if re.match(NAME, name) and packaged.is_file():
        paths.append(packaged)
    by_target = {path.resolve(): path for path in paths}  # the user's folder may be the packaged one
    files = list(by_target.values())
    if len(files) > 1:
        raise InputError(f"The arm '{name}' could be {files[0]} or {files[1]}. Rename the first.")
    return files[0] if files else _find_packaged("arm", name, RECIPES / "arms")


def _keys_of(schema: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in schema.model_fields.items():
        yield prefix + name
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from _keys_of(field.annotation, f"{prefix}{name}.")
