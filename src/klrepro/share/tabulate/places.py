"""From the command's arguments to labelled studies."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from os.path import isdir, isfile  # unlike Path's, they take a label that is too long for a file's name
from pathlib import Path

from klrepro.record.archive import ARCHIVE_NOTE, is_packed
from klrepro.record.planned_runs import find_studies
from klrepro.record.store import MANIFEST, list_records
from klrepro.util.errors import InputError
from klrepro.util.paths import run_folder, user_path


@dataclass(frozen=True)
class Place:
    study: Path
    arm: str | None
    """None is all of them."""
    label: str
    names_one: bool = False
    """The user gave the label to this alone, so a single row needs no more of a name."""


def find_places(arguments: Sequence[str]) -> list[Place]:
    places = [place for argument in arguments for place in _places_in(*_split(argument))]
    # Such as results/mini and results/reference/mini.
    namesakes = Counter(label for label, _ in {(place.label, place.study.resolve()) for place in places})
    return [
        replace(place, label=str(place.study))
        if namesakes[place.label] > 1 and place.label == place.study.resolve().name and not place.names_one
        else place
        for place in places
    ]


def _split(argument: str) -> tuple[str | None, Path]:
    """A label and a folder may both hold '=', as in 'lr=1e-5=results/lr=1e-5'. The longest folder wins."""
    for start in (0, *(index + 1 for index, char in enumerate(argument) if char == "=")):
        if argument[start:] and _can_hold_runs(folder := user_path(argument[start:])):
            label = " ".join(argument[: start - 1].split()) if start else None
            if label == "":
                raise InputError(f"'{argument}' has an empty label. Write LABEL=DIR, or only DIR.")
            return label, folder
    raise InputError(f"'{argument}' names no folder. Write DIR or LABEL=DIR, such as 'PPO=results/mini/kl_ppo'.")


def _can_hold_runs(path: Path) -> bool:
    is_archive = path.suffix == ".zip" and isfile(path)  # noqa: PTH113
    return isdir(path) or is_archive or isfile(path.parent / ARCHIVE_NOTE)  # noqa: PTH112, PTH113


def _places_in(label: str | None, folder: Path) -> Iterator[Place]:
    if (folder / MANIFEST).exists():
        raise InputError(f"{folder} is a single run. Name its arm's folder or its study's: every seed counts.")
    if not folder.exists():  # an arm of a packed study
        yield Place(folder.parent, folder.name, label or folder.parent.resolve().name, names_one=bool(label))
    elif any(folder.glob(str(run_folder(".", "*") / MANIFEST))):
        arm = folder.resolve()
        study = folder.parent if folder.parent.resolve() == arm.parent else arm.parent  # as typed, unless a link or "."
        yield Place(study, arm.name, label or study.resolve().name, names_one=bool(label))
    elif is_packed(folder) or list_records(folder):
        yield Place(folder, None, label or folder.resolve().name, names_one=bool(label))
    else:
        for study in find_studies(folder):
            name = study.relative_to(folder).as_posix() if study != folder else folder.resolve().name
            yield Place(study, None, f"{label}/{name}" if label else name)
