"""Builds a recipe in layers: the base, the study, the arm, the user's settings, and a sweep's variant."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from klrepro.recipe.schema import Recipe, Study, Variant
from klrepro.util.errors import InputError, unknown_name
from klrepro.util.paths import WORKFLOW_ROOT
from klrepro.util.yaml_text import parse_yaml, read_yaml

RECIPES = WORKFLOW_ROOT / "recipes"
STUDY_KEYS = ("arms", "seeds", "first_seed", "base")

_TEXT_KEYS = ("model.name", "model.revision")  # a folder or a commit may look like a number

_Schema = TypeVar("_Schema", bound=BaseModel)


def parse_settings(assignments: Sequence[str]) -> dict[str, Any]:
    """KEY=VALUE, with the value read as YAML."""
    settings = {}
    for assignment in assignments:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if not (key and equals):
            raise InputError(f"Expected KEY=VALUE, as in actor.lr=1e-6, and got '{assignment}'.")
        settings[key] = value if key in _TEXT_KEYS else parse_yaml(value, f"The value of {key}")
    return settings


def load_study(name: str, settings: Mapping[str, Any]) -> Study:
    path = _find("study", name, RECIPES / "studies")
    written = validate(Study, read_yaml(path), str(path))
    if "base" in settings and bool(settings["base"]) != bool(written.base):
        raise InputError(
            f"The study '{name}' " + ("needs a base." if written.base else "is no sweep, so it has no base.")
        )
    values = written.model_dump() | {"arms": written.arms or list(written.variants)}
    values |= {key: settings[key] for key in STUDY_KEYS if key in settings}
    if isinstance(values["arms"], str):
        values["arms"] = [arm.strip() for arm in values["arms"].split(",") if arm.strip()]
    study = validate(Study, values, "your settings")
    if not study.arms:
        raise InputError(f"The study '{name}' needs at least one arm.")
    return study.model_copy(update={"arms": list(dict.fromkeys(study.arms))})


def load_recipe(study: Study, arm: str, settings: Mapping[str, Any]) -> Recipe:
    if study.variants and arm not in study.variants:
        raise InputError(unknown_name("arm", arm, study.variants))
    variant = study.variants.get(arm, Variant(arm=arm))
    base, arm_file = RECIPES / "base.yaml", _find("arm", variant.arm, RECIPES / "arms")
    yours = {key: value for key, value in settings.items() if key not in STUDY_KEYS}
    if swept := sorted(set(dict(flatten(yours))) & set(dict(flatten(variant.recipe)))):
        raise InputError(f"{swept[0]} is what the arm '{arm}' of this sweep varies, so it cannot be set.")
    layers = [
        *_study_layers(study),
        (str(arm_file), read_yaml(arm_file)),
        ("your settings", yours),
        (f"the variant {arm}", variant.recipe),
    ]
    recipe = validate(Recipe, read_yaml(base), str(base))
    # Validating after every layer lets an error name the layer that caused it.
    for source, layer in layers:
        recipe = _apply(recipe, layer, source)
    return _apply(recipe, _scaled(recipe, variant.scale, arm), f"the variant {arm}")


def _study_layers(study: Study) -> list[tuple[str, Mapping[str, Any]]]:
    if study.base is None:
        return [("the study's recipe", study.recipe)]
    base = load_study(study.base, {})
    if base.base:
        raise InputError(f"'{study.base}' is a sweep itself, so it cannot be a base.")
    return [
        ("the base study's recipe", base.recipe),
        ("the study's recipe", study.recipe),
        (f"the study's for_base.{study.base}", study.for_base.get(study.base, {})),
    ]


def _apply(recipe: Recipe, layer: Mapping[str, Any], source: str) -> Recipe:
    values, assignments = recipe.model_dump(), dict(flatten(layer))
    if assignments.get("model.name", recipe.model.name) != recipe.model.name:
        values["model"]["revision"] = "main"  # a pinned commit belongs to the model that it was pinned for
    for key, value in assignments.items():
        _assign(values, key, value, source)
    return validate(Recipe, values, source)


def _scaled(recipe: Recipe, factors: Mapping[str, float], arm: str) -> dict[str, float]:
    numbers = {key: value for key, value in flatten(recipe.model_dump()) if type(value) in (int, float)}
    scaled = {}
    for key, factor in factors.items():
        if key not in numbers:
            raise InputError(f"In the variant {arm}: {unknown_name('number', key, numbers)}")
        product = float(f"{numbers[key] * factor:.12g}")  # so that ten times 1e-6 is 1e-5
        scaled[key] = int(product) if isinstance(numbers[key], int) and product.is_integer() else product
    return scaled


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in nested.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def differing_keys(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    before, after = dict(flatten(old)), dict(flatten(new))
    return sorted(key for key in before | after if before.get(key, {}) != after.get(key, {}))


def _find(kind: str, name: str, folder: Path) -> Path:
    files = {path.stem: path for path in folder.glob("*.yaml")}
    if name not in files:
        raise InputError(unknown_name(kind, name, files))
    return files[name]


def _assign(values: dict[str, Any], key: str, value: Any, source: str) -> None:
    section, _, rest = key.removeprefix("+").partition(".")
    if section == "verl" and rest:
        values["verl"]["+" * key.startswith("+") + rest] = value
        return
    if value == {} and isinstance(values.get(key), dict):
        return  # a section with nothing in it
    known = [name for name, _ in flatten(values)]
    if key not in known:
        inside = [name for name in known if key in name.split(".")]
        if inside:
            raise InputError(f"In {source}: Unknown key '{key}'. Did you mean {' or '.join(map(repr, inside))}?")
        raise InputError(f"In {source}: {unknown_name('key', key, [*known, *STUDY_KEYS])}")
    if rest:
        values[section][rest] = value
    else:
        values[key] = value


def validate(schema: type[_Schema], values: Mapping[str, Any], source: str) -> _Schema:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        # A misspelt key also makes the right one missing, and the misspelling is the cause.
        problem = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        raise InputError(f"In {source}: {unknown_name('key', key, _keys_of(schema))}")
    given = "" if problem["type"] == "missing" else f", not {problem['input']!r}"
    raise InputError(f"In {source}: {key}: {problem['msg']}{given}.")


def _keys_of(schema: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in schema.model_fields.items():
        yield prefix + name
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from _keys_of(field.annotation, f"{prefix}{name}.")
